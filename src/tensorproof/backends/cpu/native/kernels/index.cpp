// Gathering and scattering. Indices of every dtype are first cast to int64, so the kernels exist
// for one index type. `gather` checks them as it goes, and the others see only checked ones.
#include "common.h"

namespace tp::TP_ISA {
namespace {

// data: dense 64-bit indices. Throws for the first that is neither below `size` nor "ignored".
struct CheckIndices : Kernel {
  const Index length, size;
  const bool is_signed;
  const std::uint64_t ignored;

  explicit CheckIndices(const Request& r)
      : length(r.integer("length")),
        size(r.integer("size")),
        is_signed(r.integer("is_signed")),
        ignored(r.has("ignored") ? r.integer("ignored") : 0) {}

  // As unsigned, a negative index is a huge one. To ignore 0, which is in range, is to ignore none.
  TP_INLINE bool is_bad(std::uint64_t index) const {
    return (index >= std::uint64_t(size)) & (index != ignored);
  }

  void run(char* const* data) const override {
    const std::uint64_t* indices = as<std::uint64_t>(data[0]);
    bool found = false;
    parallel_ranges(length, 1, [&](Index begin, Index end) {
      Index bad = 0;
      for (Index i = begin; i < end; ++i) bad |= is_bad(indices[i]);
      if (bad) __atomic_store_n(&found, true, __ATOMIC_RELAXED);
    });
    for (Index i = 0; found && i < length; ++i) {
      if (is_bad(indices[i])) throw_out_of_range(indices[i], is_signed, size);
    }
  }
};

// data: source, 64-bit indices, dense output. The loops step through the first two, and the index
// moves the source by `shift` for each unit. Throws for the first that is not below `size`.
template <class T>
struct Gather : Kernel {
  const Loop rows;
  const Index width, source_step, index_step, shift;
  const std::uint64_t size;
  const bool is_signed;

  explicit Gather(const Request& r)
      : rows(r.loop("rows")),
        width(r.integer("width")),
        source_step(r.integer("source_step")),
        index_step(r.integer("index_step")),
        shift(r.integer("shift")),
        size(r.integer("size")),
        is_signed(r.integer("is_signed")) {}

  // Each index is read once, since another thread could change it between a check and its use.
  static TP_INLINE std::uint64_t read_once(const std::uint64_t* index) {
    return __atomic_load_n(index, __ATOMIC_RELAXED);
  }

  // Gives a bad index, or else 0.
  static TP_INLINE std::uint64_t pick(T* to, const T* from, const std::uint64_t* indices,
                                      Index count, std::uint64_t size, Index step, Index index_step,
                                      Index shift) {
    _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) {
      const std::uint64_t index = read_once(indices + i * index_step);
      if (__builtin_expect(index >= size, 0)) return index;
      to[i] = from[i * step + Index(index) * shift];
    }
    return 0;
  }

  TP_INLINE std::uint64_t piece(char* const* data, const Cursor<2>& at, Index row, Index column,
                                Index count) const {
    const T* from = as<T>(data[0]) + at[0] + column * source_step;
    const std::uint64_t* indices = as<std::uint64_t>(data[1]) + at[1] + column * index_step;
    T* to = as<T>(data[2]) + row * width + column;
    if (index_step == 0) {
      const std::uint64_t index = read_once(indices);
      if (index >= size) return index;
      copy_run(to, from + Index(index) * shift, source_step, count);
      return 0;
    }
    if (source_step == 0 && index_step == 1 && shift == 1)
      return pick(to, from, indices, count, size, 0, 1, 1);
    return pick(to, from, indices, count, size, source_step, index_step, shift);
  }

  void run(char* const* data) const override {
    const double cost = index_step == 0 && source_step == 1 ? 1 : 4;
    std::uint64_t found = 0;
    parallel_pieces<2>(rows, width, cost,
                       [&](const auto& at, Index row, Index column, Index count) TP_LAMBDA {
                         if (const std::uint64_t bad = piece(data, at, row, column, count))
                           __atomic_store_n(&found, bad, __ATOMIC_RELAXED);
                       });
    if (found == 0) return;
    // Which bad index the threads met last is chance, so the first is looked for.
    Cursor<1> at(rows, 0, 1);
    for (Index row = 0; row < rows.count; ++row, at.advance()) {
      for (Index i = 0; i < width; ++i) {
        const std::uint64_t index = read_once(as<std::uint64_t>(data[1]) + at[0] + i * index_step);
        if (index >= size) throw_out_of_range(index, is_signed, size);
      }
    }
    throw_out_of_range(found, is_signed, size);
  }
};

// data: dense source [outer, size, width], indices, dense output [outer, count, width]. Rows lie
// anywhere, which no hardware prefetcher can foresee.
struct GatherRows : Kernel {
  static constexpr Index kAheadBytes = 4096;
  const Index outer, count, bytes, outer_step, shift;
  const bool is_large;

  explicit GatherRows(const Request& r)
      : outer(r.integer("outer")),
        count(r.integer("count")),
        bytes(r.integer("bytes")),
        outer_step(r.integer("outer_step")),
        shift(r.integer("shift")),
        is_large(r.integer("is_large")) {}

  using Byte = std::uint8_t;

  template <bool Prefetches>
  static void gather(Byte* to, const Byte* table, const Index* indices, Index count, Index bytes,
                     Index shift) {
    const Index ahead = smaller<Index>(blocks_of(bytes, kAheadBytes), 32);
    const Index fetched = smaller(bytes, kAheadBytes);
    for (Index i = 0; i < count; ++i, to += bytes) {
      if (Prefetches && i + ahead < count) {
        const Byte* later = table + indices[i + ahead] * shift;
        for (Index at = 0; at < fetched; at += 64) prefetch(later, at);
        prefetch(later, fetched - 1);
      }
      copy_run(to, table + indices[i] * shift, 1, bytes);
    }
  }

  void run(char* const* data) const override {
    const auto copy = is_large ? gather<true> : gather<false>;
    parallel_ranges(outer * count, bytes / 4.0 + 16, [&](Index begin, Index end) {
      for (Index row = begin; row < end;) {
        const Index first = row % count, together = smaller(count - first, end - row);
        copy(as<Byte>(data[2]) + row * bytes, as<Byte>(data[0]) + row / count * outer_step,
             as<Index>(data[1]) + first, together, bytes, shift);
        row += together;
      }
    });
  }
};

// data: indices, dense output [rows, classes].
template <class T>
struct OneHot : Kernel {
  const Index rows, classes;

  explicit OneHot(const Request& r) : rows(r.integer("rows")), classes(r.integer("classes")) {}

  void run(char* const* data) const override {
    const Index* indices = as<Index>(data[0]);
    T* const out = as<T>(data[1]);
    parallel_ranges(rows * classes, 1, [&](Index begin, Index end) {
      const Stored<T> zero = 0;
      copy_run(as<Stored<T>>(data[1]) + begin, &zero, 0, end - begin);
      for (Index row = begin / classes; row * classes < end; ++row) {
        const Index place = row * classes + indices[row];
        if (place >= begin && place < end) out[place] = cast<T>(1.0f);
      }
    });
  }
};

// data: dense values [outer, count, width], indices, and the dense totals [outer, size, width] that
// they add to, from zero if it `clears`. Each thread owns some entries and reads every index, so
// the order is fixed.
template <class T>
struct ScatterAdd : Kernel {
  using Total = std::conditional_t<kIsFloat<T>, Wide<T>, T>;
  const Index outer, size, count, width;
  const bool clears;

  explicit ScatterAdd(const Request& r)
      : outer(r.integer("outer")),
        size(r.integer("size")),
        count(r.integer("count")),
        width(r.integer("width")),
        clears(r.integer("clears")) {}

  static TP_INLINE Total plus(Total total, T value) {
    return Total(Accumulator<T>(total) + cast<Accumulator<T>>(value));
  }

  void add(Total* totals, const T* values, const Index* indices, Index first, Index last) const {
    if (clears && first < last) {
      std::memset(totals + first * width, 0, (last - first) * width * sizeof(Total));
    }
    for (Index i = 0; i < count; ++i) {
      if (indices[i] < first || indices[i] >= last) continue;
      Total* __restrict to = totals + indices[i] * width;
      const T* from = values + i * width;
      if (width == 1) {
        *to = plus(*to, *from);
      } else if constexpr (kIsFloat<T>) {
        each_vector<Total>(width, [&](Index at, auto n) TP_LAMBDA {
          store(to + at, load(to + at, n) + load(from + at, n), n);
        });
      } else {
        for (Index at = 0; at < width; ++at) to[at] = plus(to[at], from[at]);
      }
    }
  }

  void run(char* const* data) const override {
    const Index parts = width < 32 ? 1 : smaller(size, blocks_of(outer, thread_count()));
    const Index part_size = blocks_of(parts, size);
    parallel_ranges(outer * parts, 2.0 * count * (width + 4) / parts, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index batch = i / parts, first = i % parts * part_size;
        add(as<Total>(data[2]) + batch * size * width, as<T>(data[0]) + batch * count * width,
            as<Index>(data[1]), first, smaller(first + part_size, size));
      }
    });
  }
};

}  // namespace

extern const KernelEntry index_kernels[] = {
    {"check_indices", plain<CheckIndices>},   {"gather", for_sizes<Gather>},
    {"gather_rows", plain<GatherRows>},       {"one_hot", for_numbers<OneHot>},
    {"scatter_add", for_numbers<ScatterAdd>}, {}};

}  // namespace tp::TP_ISA
