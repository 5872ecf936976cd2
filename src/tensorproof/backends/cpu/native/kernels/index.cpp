// Gathering and scattering. Indices of every dtype are first cast to int64 and checked, so the
// other kernels exist for one index type, and see only values that are in range.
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

// data: source, indices, dense output. The loops step through the first two, and the index moves
// the source by `shift` for each unit.
template <class T>
struct Gather : Kernel {
  const Loop rows;
  const Index width, source_step, index_step, shift;

  explicit Gather(const Request& r)
      : rows(r.loop("rows")),
        width(r.integer("width")),
        source_step(r.integer("source_step")),
        index_step(r.integer("index_step")),
        shift(r.integer("shift")) {}

  void run(char* const* data) const override {
    const double cost = index_step == 0 && source_step == 1 ? 1 : 4;
    const auto piece = [source = as<T>(data[0]), all_indices = as<Index>(data[1]),
                        out = as<T>(data[2]), width = width, step = source_step,
                        index_step = index_step, shift = shift](
                           const auto& at, Index row, Index column, Index count) TP_LAMBDA {
      const T* __restrict from = source + at[0] + column * step;
      const Index* __restrict indices = all_indices + at[1] + column * index_step;
      T* __restrict to = out + row * width + column;
      if (index_step == 0) {
        copy_run(to, from + *indices * shift, step, count);
      } else if (step == 0 && index_step == 1 && shift == 1) {
        _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) to[i] = from[indices[i]];
      } else {
        for (Index i = 0; i < count; ++i) to[i] = from[i * step + indices[i * index_step] * shift];
      }
    };
    parallel_pieces<2>(rows, width, cost, piece);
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

extern const KernelEntry index_kernels[] = {{"check_indices", plain<CheckIndices>},
                                            {"gather", for_sizes<Gather>},
                                            {"gather_rows", plain<GatherRows>},
                                            {"scatter_add", for_numbers<ScatterAdd>},
                                            {}};

}  // namespace tp::TP_ISA
