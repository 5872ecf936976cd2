// Sums, means, variances, products and extremes, along rows and down columns.
#include <cfenv>

#include "../simd/extremes.h"
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// The sum of the squared distances from a centre.
template <class T>
struct Variance : Sum<T> {};

// `Extreme`, in fewer instructions for float64.
template <class T, bool Greatest>
struct QuickExtreme : Extreme<T, Greatest> {
  template <class V>
  TP_INLINE V operator()(V a, V b) const {
    return Greatest ? maximum(a, b) : minimum(a, b);
  }
};

// `load_as`. For narrower floats as float64, GCC would go through memory and convert by halves.
template <class A, class T, class Count = Full>
TP_INLINE Vec<A> load_terms(const T* from, Count count = {}) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<T> && sizeof(T) < 8 && sizeof(A) == 8) {
    const auto stored = read<Vec<Stored<T>, 8>>(from, count);
    if constexpr (std::is_same_v<T, Half>) {
      return _mm512_cvtps_pd(_mm256_cvtph_ps((__m128i)stored));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return _mm512_cvtps_pd((__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)stored), 16));
    } else {
      return _mm512_cvtps_pd(stored);
    }
  }
#endif
  return load_as<A>(from, count);
}

// Tells whether a result overflowed or underflowed, on any thread, from the flags that the
// processor keeps anyway. A partial product that comes back into range leaves no other trace.
template <bool IsOn>
struct RangeMonitor {
  static constexpr int kFlags = FE_OVERFLOW | FE_UNDERFLOW;
  bool is_out_of_range = false;

  template <class Body>
  void ranges(Index count, double cost, Body body) {
    parallel_ranges(count, cost, [&](Index begin, Index end) TP_LAMBDA {
      if constexpr (IsOn) {
        if (std::fetestexcept(kFlags)) std::feclearexcept(kFlags);
        [&]() TP_NOINLINE { body(begin, end); }();
        if (std::fetestexcept(kFlags)) __atomic_store_n(&is_out_of_range, true, __ATOMIC_RELAXED);
      } else {
        body(begin, end);
      }
    });
  }
};

// Products whose exponents are summed apart from their fractions, so that none leaves the range.
struct ScaledProducts {
  F64 fraction = splat(1.0), exponent{};

  // Moves the exponent of `x` here and gives the rest. Zero, inf and NaN stay as they are.
  TP_INLINE F64 absorb_exponent(F64 x) {
    const auto is_subnormal = magnitude(x) < 0x1p-1022;
    const F64 raised = is_subnormal ? x * 0x1p54 : x;
    const U64 field = (U64)raised & (U64)splat(kInfinity<double>);
    exponent += (F64)(field >> 52 | (U64)splat(0x1p52)) -
                (is_subnormal ? splat(0x1p52 + 1023 + 54) : splat(0x1p52 + 1023));
    const F64 rest = (F64)(((U64)raised ^ field) | (U64)splat(1.0));
    return x == 0 ? x : (magnitude(x) < kInfinity<double> ? rest : x);
  }

  // Multiplies by `factor(i)` for each i below `count`, which come from elements of type T.
  template <class T, class Factor>
  TP_INLINE void take(Index count, Factor factor) {
    // This many factors of at most 32 bits stay within float64's range. So do any 512 fractions.
    constexpr Index kRun = sizeof(T) < 8 ? 6 : 1, kBlock = 512 * kRun;
    for (Index block = 0; block < count; block += kBlock) {
      const Index end = smaller(block + kBlock, count);
      for (Index start = block; start < end; start += kRun) {
        F64 run = factor(start);
        TP_UNROLL for (Index i = 1; i < kRun; ++i) {
          if (start + i < end) run *= factor(start + i);
        }
        fraction *= absorb_exponent(run);
      }
      fraction = absorb_exponent(fraction);
    }
  }

  static double joined(double fraction, double exponent) {
    return __builtin_ldexp(fraction, int(larger(smaller(exponent, 4096.0), -4096.0)));
  }
};

// data: input, dense output, and for a variance each output's centre as A. `groups` indexes the
// input over the kept axes; in each group `length` entries, `step` apart and of `width` dense
// elements each, become one.
template <class T, class Fold, class Out>
struct Reduction : Kernel {
  using A = typename Fold::Value;
  using Partial = Total<Fold>;
  static constexpr int N = kLanes<A>;
  static constexpr Fold combine{};
  static constexpr bool kIsVariance = std::is_same_v<Fold, Variance<T>>;
  static constexpr bool kIsFloatProduct = kIsFloat<T> && std::is_same_v<Fold, Product<T>>;
  using Monitor = RangeMonitor<kIsFloatProduct>;

  const Loop groups;
  const Index length, step, width;
  const bool divides;
  const Partial divisor;

  explicit Reduction(const Request& r)
      : groups(r.loop("groups")),
        length(r.integer("length")),
        step(r.integer("step")),
        width(r.integer("width")),
        divides(r.has("divisor")),
        divisor(divides ? Partial(r.real("divisor")) : 1) {}

  static const A* centres_from(char* const* data, Index output) {
    return kIsVariance ? as<A>(data[2]) + output : nullptr;
  }

  template <class Centre>
  static TP_INLINE Vec<A> squared_distance(Vec<A> x, Centre centre) {
    return (x - centre) * (x - centre);
  }

  TP_INLINE Partial finished(Partial total) const { return divides ? total / divisor : total; }

  virtual void reduce(char* const* data, Monitor& monitor) const = 0;

  void run(char* const* data) const override {
    Monitor monitor;
    reduce(data, monitor);
    if constexpr (kIsFloatProduct) {
      if (monitor.is_out_of_range) multiply_apart(as<T>(data[0]), as<Out>(data[1]));
    }
  }

  // For products that have left the range on the way.
  void multiply_apart(const T* x, Out* out) const {
    const Index strips = blocks_of(N, width);
    parallel_ranges(
        groups.count * strips, 2.0 * length * smaller<Index>(width, N) + 64,
        [&](Index begin, Index end) {
          for (Index i = begin; i < end; ++i) {
            const Index group = i / strips, column = i % strips * N;
            const T* from = x + Cursor<1>(groups, group)[0] + column;
            Out* to = out + group * width + column;
            ScaledProducts products;
            if (width == 1) {
              const Index whole = length / N;
              products.take<T>(whole,
                               [&](Index at) TP_LAMBDA { return load_terms<A>(from + at * N); });
              if (const int rest = int(length % N)) {
                products.take<T>(1, [&](Index) TP_LAMBDA {
                  return padded(load_terms<A>(from + whole * N, rest), rest, splat(1.0));
                });
              }
              *to = cast<Out>(products.joined(fold(products.fraction, combine),
                                              fold(products.exponent, Plus{})));
            } else {
              const int lanes = int(smaller<Index>(N, width - column));
              products.take<T>(length, [&](Index at) TP_LAMBDA {
                return load_terms<A>(from + at * step, lanes);
              });
              for (int lane = 0; lane < lanes; ++lane)
                to[lane] =
                    cast<Out>(products.joined(products.fraction[lane], products.exponent[lane]));
            }
          }
        });
  }

  // `partials` is [groups, segments, width].
  void join_segments(Out* out, Partial* partials, Index segments, Monitor& monitor) const {
    monitor.ranges(groups.count, 0, [&](Index begin, Index end) {
      for (Index group = begin; group < end; ++group) {
        Partial* totals = partials + group * segments * width;
        for (Index s = 1; s < segments; ++s) {
          for (Index i = 0; i < width; ++i) totals[i] = combine(totals[i], totals[s * width + i]);
        }
        finish(out + group * width, totals, width);
      }
    });
  }

  TP_NOINLINE void finish(Out* out, Partial* totals, Index count) const {
    if (divides) {
      for (Index i = 0; i < count; ++i) totals[i] = finished(totals[i]);
    }
    cast_run(out, totals, count);
  }
};

template <class T, class Fold, class Out>
struct Rows : Reduction<T, Fold, Out> {
  using Base = Reduction<T, Fold, Out>;
  using Base::Base, Base::groups, Base::length, Base::N, Base::kIsVariance, Base::centres_from;
  using typename Base::A, typename Base::Partial, typename Base::Monitor;

  static TP_NOINLINE Partial long_row(const T* x, Index count, const A* centre) {
    if constexpr (kIsVariance) {
      return fold_terms<Fold>(count, [x, centre = *centre](Index at, auto n) TP_LAMBDA {
        return Base::squared_distance(load(x + at, n), centre);
      });
    } else if constexpr (Base::kIsFloatProduct) {
      return fold_terms<Fold>(count, [x](Index at, auto n) TP_LAMBDA {
        prefetch<false, 3>(x + at, 2048);
        return load_terms<A>(x + at, n);
      });
    } else {
      return fold_row<Fold>(x, count);
    }
  }

  void short_rows(const T* x, Out* out, const A* centres, Monitor& monitor) const {
    const auto finish = [&](Index first, int count, Vec<A> totals) TP_LAMBDA {
      if (this->divides) totals /= A(this->divisor);
      if constexpr (kIsFloat<T> && std::is_same_v<A, Wide<Out>>) {
        count == N ? store(out + first, totals) : store(out + first, totals, count);
      } else {
        A results[N];
        write(results, totals);
        cast_run(out + first, results, count);
      }
    };
    const auto term = [&](const T* from, Index row, auto n) TP_LAMBDA {
      const Vec<A> elements = load_terms<A>(from, n);
      return kIsVariance ? Base::squared_distance(elements, centres[row]) : elements;
    };
    monitor.ranges(blocks_of(N, groups.count), N * (length + 8.0), [&](Index begin, Index end) {
      // Evenly spaced rows of one vector are folded in registers, in the order of `fold_together`.
      if (kIsFloat<T> && length <= N && groups.rank == 1) {
        const Index stride = groups.stride[0][0], whole = smaller(end, groups.count / N);
        for (const int n = int(length); begin < whole; ++begin) {
          Vec<A> rows[N];
          TP_UNROLL for (int i = 0; i < N; ++i) {
            const Index row = begin * N + i;
            if (i % 4 == 0) prefetch<false, 3>(x + row * stride, 2048);
            rows[i] = padded(term(x + row * stride, row, n), n, splat(Fold::kIdentity));
          }
          finish(begin * N, N, fold_each(rows, Fold{}));
        }
      }
      each_row_group<N>(x, groups, begin, end, [&](const T* const* rows, Index first, int count) {
        finish(first, count,
               fold_together<Fold>(count, length, [&](int row, Index at, auto n) TP_LAMBDA {
                 return term(rows[row] + at, first + row, n);
               }));
      });
    });
  }

  void reduce(char* const* data, Monitor& monitor) const override {
    const T* x = as<T>(data[0]);
    Out* out = as<Out>(data[1]);
    if (length <= kShortRow) return short_rows(x, out, centres_from(data, 0), monitor);
    const Index piece = segment_length(groups.count, length, 16384);
    const Index segments = blocks_of(piece, length);
    if (segments == 1) {
      return monitor.ranges(groups.count, length / 2.0, [&](Index begin, Index end) {
        Cursor<1> at(groups, begin);
        for (Index row = begin; row < end; ++row, at.advance()) {
          const Partial total = long_row(x + at[0], length, centres_from(data, row));
          out[row] = cast<Out>(this->finished(total));
        }
      });
    }
    const Block memory(groups.count * segments * sizeof(Partial));
    Partial* partials = as<Partial>(memory.data);
    monitor.ranges(groups.count * segments, piece / 2.0, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index start = i % segments * piece;
        partials[i] = long_row(x + Cursor<1>(groups, i / segments)[0] + start,
                               smaller(piece, length - start), centres_from(data, i / segments));
      }
    });
    this->join_segments(out, partials, segments, monitor);
  }
};

template <class T, class Fold, class Out>
struct Columns : Reduction<T, Fold, Out> {
  using Base = Reduction<T, Fold, Out>;
  using Base::Base, Base::groups, Base::length, Base::step, Base::width, Base::N, Base::combine,
      Base::kIsVariance;
  using typename Base::A, typename Base::Partial, typename Base::Monitor;

  static constexpr Index kStrip = 2048;
  static constexpr Index kRowsPerBlock = 64;

  // Memory is read along its rows, four at a time, into totals that stay in the first cache.
  static TP_NOINLINE void fold_block(A* block, const T* x, Index rows, Index columns, Index step,
                                     const A* centres) {
    const auto term_at = [&](Index row, Index at, auto n) TP_LAMBDA {
      const Vec<A> term = load_terms<A>(x + row * step + at, n);
      return kIsVariance ? Base::squared_distance(term, read<Vec<A>>(centres + at, n)) : term;
    };
    for (Index at = 0; at < columns; at += N) write(block + at, splat(Fold::kIdentity));
    Index row = 0;
    for (; row + 4 <= rows; row += 4) {
      each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA {
        const auto term = [&](int i) TP_LAMBDA { return term_at(row + i, at, n); };
        const Vec<A> four = combine(combine(term(0), term(1)), combine(term(2), term(3)));
        write(block + at, combine(read<Vec<A>>(block + at), four));
      });
    }
    for (; row < rows; ++row) {
      each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA {
        write(block + at, combine(read<Vec<A>>(block + at), term_at(row, at, n)));
      });
    }
  }

  static TP_NOINLINE void fold_into(Partial* __restrict totals, const T* x, Index rows,
                                    Index columns, Index step, const A* centres) {
    alignas(64) A block[kStrip];
    for (Index row = 0; row < rows; row += kRowsPerBlock) {
      fold_block(block, x + row * step, smaller(kRowsPerBlock, rows - row), columns, step, centres);
      for (Index i = 0; i < columns; ++i) totals[i] = combine(totals[i], Partial(block[i]));
    }
  }

  TP_NOINLINE void fold_strip(Partial* totals, const T* x, Index rows, Index columns,
                              const A* centres) const {
    // Narrow rows that follow each other are taken N at a time as one, which fills every lane.
    const Index joined = step == columns && columns <= kStrip / 32 && rows >= 4 * N ? N : 1;
    const Index whole = rows / joined;
    for (Index i = 0; i < joined * columns; ++i) totals[i] = Fold::kIdentity;
    alignas(64) A repeated[kIsVariance ? kStrip : 1];
    for (Index i = 0; kIsVariance && i < joined; ++i)
      std::memcpy(repeated + i * columns, centres, columns * sizeof(A));
    fold_into(totals, x, whole, joined * columns, joined * step, repeated);
    for (Index i = joined * columns - 1; i >= columns; --i)
      totals[i - columns] = combine(totals[i - columns], totals[i]);
    if (rows % joined != 0)
      fold_into(totals, x + whole * joined * step, rows % joined, columns, step, centres);
  }

  // One block needs no wider totals.
  void fold_short_strip(Out* out, const T* x, Index columns, const A* centres) const {
    alignas(64) A block[kStrip];
    fold_block(block, x, length, columns, step, centres);
    if (this->divides) {
      for (Index i = 0; i < columns; ++i) block[i] /= A(this->divisor);
    }
    cast_run(out, block, columns);
  }

  void reduce(char* const* data, Monitor& monitor) const override {
    Out* out = as<Out>(data[1]);
    const Index strips = blocks_of(kStrip, width), strip = smaller(kStrip, width);
    const Index shortest = larger<Index>(2, 512 / strip) * kRowsPerBlock;
    const Index piece = segment_length(groups.count * strips, length, shortest);
    const Index segments = blocks_of(piece, length);
    const Block memory(segments > 1 ? groups.count * segments * width * sizeof(Partial) : 0);
    Partial* partials = as<Partial>(memory.data);
    const double cost = smaller(piece, length) * (strip / 2.0 + 4) + strip;
    monitor.ranges(groups.count * segments * strips, cost, [&](Index begin, Index end) {
      alignas(64) Partial whole[kStrip];
      for (Index i = begin; i < end; ++i) {
        const Index column = i % strips * kStrip, columns = smaller(kStrip, width - column);
        const Index part = i / strips, start = part % segments * piece;
        const T* x = as<T>(data[0]) + Cursor<1>(groups, part / segments)[0] + start * step + column;
        const A* centres = Base::centres_from(data, part / segments * width + column);
        if (length <= kRowsPerBlock) {
          fold_short_strip(out + part * width + column, x, columns, centres);
          continue;
        }
        fold_strip(whole, x, smaller(piece, length - start), columns, centres);
        if (segments == 1) {
          this->finish(out + part * width + column, whole, columns);
        } else {
          std::memcpy(partials + part * width + column, whole, columns * sizeof(Partial));
        }
      }
    });
    if (segments > 1) this->join_segments(out, partials, segments, monitor);
  }
};

template <template <class, class, class> class K>
Kernel* reduction(const Request& request) {
  return with_number(request.dtype("dtype"), [&](auto t) -> Kernel* {
    using T = decltype(t);
    using Grown = std::conditional_t<kIsFloat<T>, T, std::uint64_t>;
    if (request.is("op", "max")) return new K<T, QuickExtreme<T, true>, T>(request);
    if (request.is("op", "min")) return new K<T, QuickExtreme<T, false>, T>(request);
    if (request.is("op", "prod")) return new K<T, Product<T>, Grown>(request);
    if constexpr (kIsFloat<T>) {
      if (request.is("op", "var")) return new K<T, Variance<T>, T>(request);
      if (request.is("op", "unrounded_var")) return new K<T, Variance<T>, Wide<T>>(request);
      if (request.is("op", "unrounded_mean")) return new K<T, Sum<T>, Wide<T>>(request);
    }
    if (!request.is("op", "sum") && !request.is("op", "mean")) request.refuse();
    return new K<T, Sum<T>, Grown>(request);
  });
}

}  // namespace

extern const KernelEntry reduce_kernels[] = {
    {"reduce_rows", reduction<Rows>}, {"reduce_columns", reduction<Columns>}, {}};

}  // namespace tp::TP_ISA
