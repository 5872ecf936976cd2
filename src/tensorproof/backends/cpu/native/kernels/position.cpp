// argmax and argmin: the first NaN wins, and otherwise the first tie.
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// data: input, dense int64 output. The parameters are those of a reduction.
template <class T, bool Greatest>
struct Search : Kernel {
  using A = Wide<T>;
  static constexpr int N = kLanes<A>;

  const Loop groups;
  const Index length, step, width;

  explicit Search(const Request& r)
      : groups(r.loop("groups")),
        length(r.integer("length")),
        step(r.integer("step")),
        width(r.integer("width")) {}

  template <class V>
  static TP_INLINE auto beats(V later, V best) {
    return (Greatest ? later > best : later < best) | ((later != later) & (best == best));
  }
};

template <class T, bool Greatest>
struct AlongRows : Search<T, Greatest> {
  using Base = Search<T, Greatest>;
  using Base::Base, Base::groups, Base::length, Base::N;
  using typename Base::A;
  static constexpr Index kBlock = 64 * N;

  struct Found {
    A value;
    Index position;
  };

  // Tracking positions would slow the pass, so only the winning block is read again for its own.
  static TP_NOINLINE Found search(const T* row, Index begin, Index end) {
    Found best{};
    for (Index at = begin; at < end; at += kBlock) {
      const A value = A(fold_row<Extreme<T, Greatest>>(row + at, smaller(kBlock, end - at)));
      if (at == begin || Base::beats(value, best.value)) best = {value, at};
    }
    using Lanes = Mask<Vec<A>>;
    const Index count = smaller(kBlock, end - best.position);
    const T* block = row + best.position;
    const Lanes last = splat(Element<Lanes>(count - 1));
    Lanes first = last;
    each_vector<A>(count, [&](Index at, auto n) TP_LAMBDA {
      const Vec<A> v = load(block + at, n);
      const Lanes here = lane_numbers<Lanes>() + Element<Lanes>(at);
      first = smaller(first, (v == best.value) | is_nan(v) ? here : last);
    });
    best.position += fold(first, [](Lanes a, Lanes b) TP_LAMBDA { return smaller(a, b); });
    return best;
  }

  void short_rows(const T* x, Index* out) const {
    const Index width = length;
    parallel_row_groups<N>(
        x, groups, 2.0 * width + 16, [=](const T* const* rows, Index first, int count) {
          const auto best = fold_together<Extreme<T, Greatest>>(
              count, width,
              [&](int row, Index at, auto n) TP_LAMBDA { return load(rows[row] + at, n); });
          for (int row = 0; row < count; ++row) {
            Index found = 0;
            // From the back, so that the first match is the one that stays, and no branch is
            // missed.
            for (Index at = (width - 1) / N * N; at >= 0; at -= N) {
              const Vec<A> v = load(rows[row] + at, int(smaller<Index>(N, width - at)));
              const unsigned matches = lane_bits(v == best[row]) | lane_bits(is_nan(v));
              found = matches != 0 ? at + __builtin_ctz(matches | 1u << N) : found;
            }
            out[first + row] = found;
          }
        });
  }

  void run(char* const* data) const override {
    const T* x = as<T>(data[0]);
    Index* out = as<Index>(data[1]);
    if (length <= kShortRow) return short_rows(x, out);
    const Index piece = segment_length(groups.count, length, 32768);
    const Index segments = blocks_of(piece, length);
    if (segments == 1) {
      return parallel_rows<1>(groups, length + 64.0, [&](const auto& at, Index row) {
        out[row] = search(x + at[0], 0, length).position;
      });
    }
    const Block memory(groups.count * segments * sizeof(Found));
    Found* found = as<Found>(memory.data);
    parallel_ranges(groups.count * segments, piece / 2.0, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index start = i % segments * piece;
        found[i] =
            search(x + Cursor<1>(groups, i / segments)[0], start, smaller(start + piece, length));
      }
    });
    for (Index row = 0; row < groups.count; ++row, found += segments) {
      Found best = found[0];
      for (Index s = 1; s < segments; ++s)
        best = Base::beats(found[s].value, best.value) ? found[s] : best;
      out[row] = best.position;
    }
  }
};

// For lengths below 2^31, since a position is as wide as its value.
template <class T, bool Greatest>
struct DownColumns : Search<T, Greatest> {
  using Base = Search<T, Greatest>;
  using Base::Base, Base::groups, Base::length, Base::step, Base::width, Base::N;
  using typename Base::A;
  using Lanes = Mask<Vec<A>>;
  static constexpr Index kStrip = 512;

  void strip(Index* out, const T* x, Index columns) const {
    Vec<A> best[kStrip / N];
    Lanes where[kStrip / N] = {};
    each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA { best[at / N] = load(x + at, n); });
    for (Index row = 1; row < length; ++row) {
      each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA {
        prefetch(x + row * step + at, 4 * step * Index(sizeof(T)));
        const Vec<A> v = load(x + row * step + at, n);
        const Lanes wins = Base::beats(v, best[at / N]);
        best[at / N] = wins ? v : best[at / N];
        where[at / N] = wins ? splat(Element<Lanes>(row)) : where[at / N];
      });
    }
    cast_run(out, reinterpret_cast<const Element<Lanes>*>(where), columns);
  }

  void run(char* const* data) const override {
    const Index strips = blocks_of(kStrip, width);
    parallel_ranges(groups.count * strips, double(length) * smaller(kStrip, width),
                    [&](Index begin, Index end) {
                      for (Index i = begin; i < end; ++i) {
                        const Index group = i / strips, column = i % strips * kStrip;
                        strip(as<Index>(data[1]) + group * width + column,
                              as<T>(data[0]) + Cursor<1>(groups, group)[0] + column,
                              smaller(kStrip, width - column));
                      }
                    });
  }
};

template <template <class, bool> class K>
Kernel* search(const Request& request) {
  return with_number(request.dtype("dtype"), [&](auto t) -> Kernel* {
    if (request.is("op", "argmax")) return new K<decltype(t), true>(request);
    if (!request.is("op", "argmin")) request.refuse();
    return new K<decltype(t), false>(request);
  });
}

}  // namespace

extern const KernelEntry position_kernels[] = {
    {"locate_rows", search<AlongRows>}, {"locate_columns", search<DownColumns>}, {}};

}  // namespace tp::TP_ISA
