// argsort and topk along dense rows.
#include "../ranking.h"
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// An unsigned number that orders as the contract does: NaN is greatest, and -0 ties with 0.
template <class T>
TP_INLINE std::uint64_t ascending_key(T element) {
  if constexpr (kIsFloat<T>) {
    using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
    constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
    const Wide<T> value = cast<Wide<T>>(element);
    const Bits size = bits_as<Bits>(value) & ~kSign;
    return value != value ? ~Bits(0) : value < 0 ? kSign - size : kSign + size;
  } else {
    return std::uint64_t(element) - std::uint64_t(kLowest<T>);
  }
}

// Up to here, counting each entry's rank beats a sort, whose branches cannot be predicted.
constexpr Index kMostCounted = 4 * kVectorBytes;
// Up to here, a vector would wait longer for the keys just stored than the counting takes.
constexpr Index kFewEntries = 4;

// Sorts by key, and keeps the order of equal keys.
void sort_by_counting(Ranked* entries, Index count) {
  // Signed, which every instruction set compares directly.
  using Keys = Vec<std::int64_t>;
  constexpr int N = kLanes<std::int64_t>;
  Ranked unsorted[kMostCounted];
  alignas(64) std::int64_t keys[kMostCounted];
  for (Index i = 0; i < count; ++i) {
    unsorted[i] = entries[i];
    keys[i] = std::int64_t(entries[i].key ^ 1ull << 63);
  }
  for (Index first = 0; first < count; first += N) {
    const Index own = smaller<Index>(N, count - first);
    const Keys these = read<Keys>(keys + first, int(own));
    Keys rank = splat(first);
    for (Index j = 0; j < first; ++j) rank += these < keys[j];
    for (Index j = 0; j < own; ++j) {
      rank -= (these > keys[first + j]) | ((these == keys[first + j]) & (lane_numbers<Keys>() > j));
    }
    for (Index j = first + own; j < count; ++j) rank -= these > keys[j];
    for (Index i = 0; i < own; ++i) entries[rank[i]] = unsorted[first + i];
  }
}

// For entries in order of position, with as much space again behind them.
const Ranked* in_order(Ranked* entries, Index count) {
  if (count <= kFewEntries) {
    Ranked* const sorted = entries + count;
    for (Index i = 0; i < count; ++i) {
      Index rank = 0;
      TP_ROLLED for (Index j = 0; j < count; ++j) rank += entries[j].key < entries[i].key;
      TP_ROLLED for (Index j = 0; j < i; ++j) rank += entries[j].key == entries[i].key;
      sorted[rank] = entries[i];
    }
    return sorted;
  }
  if (count > kMostCounted) return sort_by_key(entries, entries + count, count);
  sort_by_counting(entries, count);
  return entries;
}

// data: input, dense int64 output.
template <class T>
struct Argsort : Kernel {
  const Loop rows;
  const Index length;
  const std::uint64_t flip;

  explicit Argsort(const Request& r)
      : rows(r.loop("rows")),
        length(r.integer("length")),
        flip(r.integer("descending") ? ~0ull : 0) {}

  void run(char* const* data) const override {
    parallel_ranges(rows.count, 64.0 * length, [&](Index begin, Index end) {
      const Block memory(2 * length * sizeof(Ranked));
      Ranked* entries = as<Ranked>(memory.data);
      Cursor<1> at(rows, begin);
      for (Index row = begin; row < end; ++row, at.advance()) {
        const T* x = as<T>(data[0]) + at[0];
        each_entry(length,
                   [&](Index i) TP_LAMBDA { entries[i] = {ascending_key(x[i]) ^ flip, i}; });
        const Ranked* sorted = in_order(entries, length);
        Index* const out = as<Index>(data[1]) + row * length;
        each_entry(length, [&](Index i) TP_LAMBDA { out[i] = sorted[i].position; });
      }
    });
  }
};

// data: input, dense values, dense int64 positions. A threshold that at least k elements reach
// turns away whole vectors at one comparison, and only the few that pass are sorted.
template <class T>
struct TopK : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>;
  static constexpr A kLeast = extreme_value<A>(false);
  static constexpr Index kMostGroups = 1024;
  const Loop rows;
  const Index length, k, capacity, groups;

  explicit TopK(const Request& r)
      : rows(r.loop("rows")),
        length(r.integer("length")),
        k(r.integer("k")),
        capacity(smaller(length, 3 * k + 32)),
        groups(rounded_up(2 * k, N)) {}

  // Each of `groups` interleaved groups holds its own maximum, so k elements reach the k-th
  // greatest of those. With twice k groups, few more do.
  A first_threshold(const T* x) const {
    if (groups > smaller(kMostGroups, length / 2)) return kLeast;
    V maxima[kMostGroups / N];
    const Index vectors = groups / N;
    for (Index i = 0; i < vectors; ++i) maxima[i] = splat(kLeast);
    for (Index at = 0; at + groups <= length; at += groups) {
      for (Index i = 0; i < vectors; ++i) maxima[i] = larger(load(x + at + i * N), maxima[i]);
    }
    V threshold = splat(kLeast);
    for (Index i = 0; i < vectors; ++i) {
      Mask<V> reaching{};
      for (Index j = 0; j < groups; ++j)
        reaching -= maxima[i] <= reinterpret_cast<const A*>(maxima)[j];
      threshold = larger(threshold, reaching >= Element<Mask<V>>(k) ? maxima[i] : splat(kLeast));
    }
    return fold(threshold, [](V a, V b) TP_LAMBDA { return larger(a, b); });
  }

  // The candidates, in order of position. When they fill the buffer, the best k raise the
  // threshold, and from then on a tie with it comes too late.
  Index collect(Ranked* entries, const T* x) const {
    if (length <= k + N / 2) {
      each_entry(length, [&](Index i) TP_LAMBDA { entries[i] = {~ascending_key(x[i]), i}; });
      return length;
    }
    A threshold = first_threshold(x);
    bool ties_pass = true;
    Index count = 0;
    each_vector<A>(length, [&](Index at, auto n) TP_LAMBDA {
      const V v = load(x + at, n);
      unsigned passing = ~lane_bits(v < threshold) & lane_bits(padded(~Mask<V>{}, n, Mask<V>{}));
      if (passing == 0) return;
      if (!ties_pass) passing &= is_nan(threshold) ? 0 : ~lane_bits(v == threshold);
      for (; passing != 0; passing &= passing - 1) {
        const Index position = at + __builtin_ctz(passing);
        entries[count++] = {~ascending_key(x[position]), position};
        if (count % kEntriesAtOnce == 0) stop_if_asked();
      }
      if (count > capacity) {
        threshold = cast<A>(x[keep_first(entries, entries + count, count, k).position]);
        count = k;
        ties_pass = false;
      }
    });
    return count;
  }

  void run(char* const* data) const override {
    parallel_ranges(rows.count, length + 128.0 * k, [&](Index begin, Index end) {
      const Block memory(2 * (capacity + N) * sizeof(Ranked));
      Ranked* entries = as<Ranked>(memory.data);
      Cursor<1> at(rows, begin);
      for (Index row = begin; row < end; ++row, at.advance()) {
        const T* x = as<T>(data[0]) + at[0];
        const Ranked* sorted = in_order(entries, collect(entries, x));
        each_entry(k, [&](Index i) TP_LAMBDA {
          as<T>(data[1])[row * k + i] = x[sorted[i].position];
          as<Index>(data[2])[row * k + i] = sorted[i].position;
        });
      }
    });
  }
};

}  // namespace

extern const KernelEntry order_kernels[] = {
    {"argsort", for_numbers<Argsort>}, {"topk", for_numbers<TopK>}, {}};

}  // namespace tp::TP_ISA
