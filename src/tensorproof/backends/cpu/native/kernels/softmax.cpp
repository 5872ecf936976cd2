// softmax, log_softmax, logsumexp and cross_entropy: exponentials taken relative to their peak.
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// A row of -inf is not shifted, since -inf less itself is NaN.
template <class V>
TP_INLINE V shift_for(V peak) {
  return peak == -__builtin_inff() ? V{} : peak;
}

// The peak alone weighs 1, so only the total of a row of -inf is raised, and 0 / 1 is its answer.
template <class V>
TP_INLINE V at_least_one(V total) {
  return larger(V{} + 1, total);
}

struct Weights {
  double peak, total;  // the total of exp(x - peak)
};

// In blocks that stay in the first cache between their two passes, so memory is read once.
template <class T>
Weights weigh(const T* x, Index length) {
  using A = Wide<T>;
  constexpr Index kBlock = 2048;
  A peak = -kInfinity<A>;
  double total = 0;
  for (Index start = 0; start < length; start += kBlock) {
    const T* block = x + start;
    const Index count = smaller(kBlock, length - start);
    const A highest = A(fold_row<Peak<T>>(block, count));
    if (highest > peak) {
      if (start > 0) total *= __builtin_exp(double(peak) - double(highest));
      peak = highest;
    }
    const A shift = shift_for(peak);
    total += fold_terms<Sum<T>>(count, [&](Index at, auto n) TP_LAMBDA {
      prefetch(block + at, kBlock * sizeof(T));
      return exp_of_small(load(block + at, n) - shift);
    });
  }
  return {peak, total};
}

// Leaves exp(x - peak) in `kept` and gives the total, at least 1. It readies `out` for writing.
template <class T, class A>
TP_INLINE double weigh_keeping(const T* x, Index length, A* kept, T* out) {
  const A shift = shift_for(A(fold_row<Peak<T>>(x, length)));
  const double total = fold_terms<Sum<T>>(length, [&](Index at, auto n) TP_LAMBDA {
    prefetch(x + at, length * sizeof(T));
    const Vec<A> weight = exp_of_small(load(x + at, n) - shift);
    prefetch<true, 3>(out + at, 2048);
    write(kept + at, weight, n);
    return weight;
  });
  return at_least_one(total);
}

template <class A>
struct GroupWeights {
  Vec<A> shifts, totals;  // a lane for each row; a total is at least 1
};

// For a group of short rows. `keep(row, offset, shifted, weight)` sees each vector.
template <class T, class Keep>
TP_INLINE GroupWeights<Wide<T>> weigh_together(const T* const* x, int count, Index length,
                                               Keep keep) {
  const auto shifts =
      shift_for(fold_together<Peak<T>>(count, length, [&](int row, Index at, auto n) TP_LAMBDA {
        prefetch(x[row] + at, count * length * sizeof(T));
        return load(x[row] + at, n);
      }));
  const auto totals =
      fold_together<Sum<T>>(count, length, [&](int row, Index at, auto n) TP_LAMBDA {
        const auto shifted = load(x[row] + at, n) - shifts[row], weight = exp_of_small(shifted);
        keep(row, at, shifted, weight);
        return weight;
      });
  return {shifts, at_least_one(totals)};
}

// data: input with dense rows, dense output.
template <class T>
struct SoftmaxRows : Kernel {
  using A = Wide<T>;
  static constexpr int N = kLanes<A>;
  static constexpr Index kLongestKept = 1 << 18;
  const Loop rows;
  const Index length;
  const bool logarithm;

  explicit SoftmaxRows(const Request& r)
      : rows(r.loop("rows")), length(r.integer("length")), logarithm(r.is("op", "log_softmax")) {}

  // The exponentials wait in `kept`, which may be the output itself.
  TP_INLINE void softmax_keeping(T* out, const T* x, A* kept) const {
    const A scale = A(1 / weigh_keeping(x, length, kept, out));
    each_vector<A>(length, [&](Index at, auto n)
                               TP_LAMBDA { store(out + at, load(kept + at, n) * scale, n); });
  }

  TP_INLINE void short_rows(T* out, const T* const* x, int count) const {
    const Index width = length, stride = rounded_up(width, N);
    alignas(64) A kept[N * kShortRow];
    const auto keep = [&](int row, Index at, Vec<A> shifted, Vec<A> weight) TP_LAMBDA {
      prefetch<true>(out, (row * width + at) * sizeof(T));
      write(kept + row * stride + at, logarithm ? shifted : weight);
    };
    const Vec<A> totals = weigh_together(x, count, width, keep).totals;
    const Vec<A> terms = logarithm ? log(totals) : 1 / totals;
    for (int row = 0; row < count; ++row) {
      each_vector<A>(width, [&](Index i, auto n) TP_LAMBDA {
        const Vec<A> v = read<Vec<A>>(kept + row * stride + i);
        store(out + row * width + i, logarithm ? v - terms[row] : v * terms[row], n);
      });
    }
  }

  void two_passes(T* out, const T* x) const {
    const Weights weights = weigh(x, length);
    const A shift = A(shift_for(weights.peak));
    const double total = at_least_one(weights.total);
    const A term = A(logarithm ? __builtin_log(total) : 1 / total);
    each_vector<A>(length, [&](Index at, auto n) TP_LAMBDA {
      const Vec<A> shifted = load(x + at, n) - shift;
      store(out + at, logarithm ? shifted - term : exp_of_small(shifted) * term, n);
    });
  }

  void run(char* const* data) const override {
    if (length <= kShortRow) {
      return parallel_row_groups<N>(as<T>(data[0]), rows, 3.0 * length + 32,
                                    [&](const T* const* x, Index first, int count) {
                                      short_rows(as<T>(data[1]) + first * length, x, count);
                                    });
    }
    const bool keeps = !logarithm && length <= kLongestKept;
    parallel_ranges(rows.count, 3.0 * length + 64, [&](Index begin, Index end) {
      A* wide = keeps && kIsShortFloat<T> ? as<A>(scratch(length * sizeof(A))) : nullptr;
      Cursor<1> at(rows, begin);
      for (Index row = begin; row < end; ++row, at.advance()) {
        T* out = as<T>(data[1]) + row * length;
        if (keeps) {
          softmax_keeping(out, as<T>(data[0]) + at[0], wide ? wide : reinterpret_cast<A*>(out));
        } else {
          two_passes(out, as<T>(data[0]) + at[0]);
        }
      }
    });
  }
};

// data: input and output, both dense [outer, length, width].
template <class T>
struct SoftmaxColumns : Kernel {
  using A = Wide<T>;
  static constexpr int N = kLanes<A>;
  static constexpr Index kStrip = 512, kRowsPerBlock = 64;
  const Index outer, length, width;
  const bool logarithm;

  explicit SoftmaxColumns(const Request& r)
      : outer(r.integer("outer")),
        length(r.integer("length")),
        width(r.integer("width")),
        logarithm(r.is("op", "log_softmax")) {}

  void strip(T* out, const T* x, Index columns) const {
    Vec<A> shift[kStrip / N], block[kStrip / N], total[kStrip / N];
    double sums[kStrip] = {};
    const Index vectors = blocks_of(N, columns);
    const auto each_row = [&](Index begin, Index end, auto body) TP_LAMBDA {
      for (Index row = begin; row < end; ++row) {
        each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA {
          prefetch(x + row * width + at, 4 * width * Index(sizeof(T)));
          body(at / N, load(x + row * width + at, n), out + row * width + at, n);
        });
      }
    };
    for (Index i = 0; i < vectors; ++i) shift[i] = splat(-kInfinity<A>);
    each_row(0, length,
             [&](Index i, Vec<A> v, T*, auto) TP_LAMBDA { shift[i] = larger(v, shift[i]); });
    for (Index i = 0; i < vectors; ++i) shift[i] = shift_for(shift[i]);
    for (Index row = 0; row < length; row += kRowsPerBlock) {
      for (Index i = 0; i < vectors; ++i) block[i] = Vec<A>{};
      each_row(row, smaller(row + kRowsPerBlock, length),
               [&](Index i, Vec<A> v, T*, auto)
                   TP_LAMBDA { block[i] += exp_of_small(v - shift[i]); });
      for (Index i = 0; i < vectors * N; ++i) sums[i] += reinterpret_cast<const A*>(block)[i];
    }
    cast_run(reinterpret_cast<A*>(total), sums, vectors * N);
    for (Index i = 0; i < vectors; ++i) {
      total[i] = logarithm ? log(at_least_one(total[i])) : 1 / at_least_one(total[i]);
    }
    each_row(0, length, [&](Index i, Vec<A> v, T* to, auto n) TP_LAMBDA {
      store(to, logarithm ? v - shift[i] - total[i] : exp_of_small(v - shift[i]) * total[i], n);
    });
  }

  void run(char* const* data) const override {
    const Index wanted = blocks_of(outer, thread_count());
    const Index size = smaller(kStrip, rounded_up(blocks_of(wanted, width), 32));
    const Index strips = blocks_of(size, width);
    parallel_ranges(outer * strips, 5.0 * length * size, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index column = i % strips * size, start = i / strips * length * width + column;
        strip(as<T>(data[1]) + start, as<T>(data[0]) + start, smaller(size, width - column));
      }
    });
  }
};

// data: input with dense rows, dense output.
template <class T>
struct LogSumExp : Kernel {
  const Loop rows;
  const Index length;

  explicit LogSumExp(const Request& r) : rows(r.loop("rows")), length(r.integer("length")) {}

  void run(char* const* data) const override {
    parallel_rows<1>(rows, 2.0 * length + 128, [&](const auto& at, Index row) {
      const T* x = as<T>(data[0]) + at[0];
      const Weights weights = weigh(x, length);
      // A peak of +inf made the total NaN, whether or not the row holds one.
      const bool overflows = weights.peak == kInfinity<double>;
      as<T>(data[1])[row] = cast<T>(overflows ? fold_row<Maximum<T>>(x, length)
                                              : weights.peak + __builtin_log(weights.total));
    });
  }
};

// data: logits with dense rows, int64 targets, output.
template <class T>
struct CrossEntropy : Kernel {
  using A = Wide<T>;
  static constexpr int N = kLanes<A>;
  const Loop rows;
  const Index length;
  const bool reduces, averages;
  const Index ignored;

  // No target is -1 unless that is the one to ignore: the check has refused it.
  explicit CrossEntropy(const Request& r)
      : rows(r.loop("rows")),
        length(r.integer("length")),
        reduces(!r.is("reduction", "none")),
        averages(r.is("reduction", "mean")),
        ignored(r.has("ignored") ? r.integer("ignored") : -1) {}

  // What the mean divides by.
  Index counted(const Index* targets) const {
    Index count = 0;
    for (Index row = 0; row < rows.count; ++row) count += targets[row] != ignored;
    return larger<Index>(count, 1);
  }

  double loss(const T* logits, Index target) const {
    if (target == ignored) return 0;
    const Weights weights = weigh(logits, length);
    return shift_for(weights.peak) - cast<double>(logits[target]) +
           __builtin_log(at_least_one(weights.total));
  }

  TP_INLINE void short_rows(double* losses, const T* const* logits, const Index* targets,
                            int count) const {
    const auto [shifts, totals] =
        weigh_together(logits, count, length, [](int, Index, auto, auto) {});
    const Vec<A> logarithms = log(totals);
    for (int i = 0; i < count; ++i) {
      losses[i] = targets[i] == ignored
                      ? 0
                      : shifts[i] - cast<double>(logits[i][targets[i]]) + logarithms[i];
    }
  }

  void run(char* const* data) const override {
    const T* logits = as<T>(data[0]);
    const Index* targets = as<Index>(data[1]);
    const Block memory(rows.count * sizeof(double));
    double* losses = as<double>(memory.data);
    if (length <= kShortRow) {
      parallel_row_groups<N>(logits, rows, 2.0 * length + 32,
                             [&](const T* const* x, Index first, int count) {
                               short_rows(losses + first, x, targets + first, count);
                             });
    } else {
      parallel_rows<1>(rows, 2.0 * length + 128, [&](const auto& at, Index row) {
        losses[row] = loss(logits + at[0], targets[row]);
      });
    }
    if (!reduces) return cast_run(as<T>(data[2]), losses, rows.count);
    const double total = fold_row<Sum<double>>(losses, rows.count);
    *as<T>(data[2]) = cast<T>(averages ? total / counted(targets) : total);
  }
};

// data: logits with dense rows, int64 targets, the loss's gradient (dense), dense output.
template <class T>
struct CrossEntropyBackward : CrossEntropy<T> {
  using Base = CrossEntropy<T>;
  using Base::Base, Base::rows, Base::length, Base::ignored;
  using typename Base::A;

  // The target's own weight is taken less 1 before it is rounded.
  void row_gradient(T* out, const T* x, Index target, A share, A* kept) const {
    const A scale = A(1 / weigh_keeping(x, length, kept, out));
    each_vector<A>(length, [&](Index at, auto n) TP_LAMBDA {
      store(out + at, load(kept + at, n) * scale * share, n);
    });
    out[target] = cast<T>((kept[target] * scale - 1) * share);
  }

  void run(char* const* data) const override {
    const Index* targets = as<Index>(data[1]);
    const A count = this->averages ? A(this->counted(targets)) : 1;
    parallel_ranges(rows.count, 3.0 * length + 128, [&](Index begin, Index end) {
      const Block kept(length * sizeof(A));
      Cursor<1> at(rows, begin);
      for (Index row = begin; row < end; ++row, at.advance()) {
        T* out = as<T>(data[3]) + row * length;
        if (targets[row] == ignored) {
          std::memset(out, 0, length * sizeof(T));
        } else {
          const A share = cast<A>(as<T>(data[2])[this->reduces ? 0 : row]) / count;
          row_gradient(out, as<T>(data[0]) + at[0], targets[row], share, as<A>(kept.data));
        }
      }
    });
  }
};

}  // namespace

extern const KernelEntry softmax_kernels[] = {
    {"softmax_rows", for_floats<SoftmaxRows>},
    {"softmax_columns", for_floats<SoftmaxColumns>},
    {"logsumexp", for_floats<LogSumExp>},
    {"cross_entropy", for_floats<CrossEntropy>},
    {"cross_entropy_backward", for_floats<CrossEntropyBackward>},
    {}};

}  // namespace tp::TP_ISA
