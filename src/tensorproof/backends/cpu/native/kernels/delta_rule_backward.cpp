// The gradients of the gated delta rule.
//
// Sums over the key's features come first, with the columns across the lanes: each token's
// correction, and its gradient. Given those, no element of the state depends on another, so the
// sums over the value's features follow with the rows across the lanes. They need the states in
// reverse, which are computed again from one checkpoint in each chunk of tokens.
#include "../simd/lanes.h"
#include "delta_rule.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kChunk = 32;

enum Slot {
  kState = 5,
  kGradient,
  kStateGradient,
  kCorrections,
  kOfQ,
  kOfK,
  kOfV,
  kOfLogDecay,
  kOfBeta,
  kOfState
};

// data: the six operands, then the slots above, all dense. The corrections are working memory.
template <class A>
struct DeltaBackward : DeltaRule<A> {
  using Base = DeltaRule<A>;
  using Base::group, Base::heads, Base::time, Base::width, Base::value_width, Base::scale;
  using typename Base::Row;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>, kColumns = kRegisters / 4;
  const bool has_state_gradient;

  explicit DeltaBackward(const Request& r)
      : Base(r), has_state_gradient(r.integer("has_state_gradient")) {}

  A* rows_in(char* const* data, Slot slot, Index head) const {
    return as<A>(data[slot]) + head * time * value_width;
  }
  // Null for a state that was not given.
  A* state_in(char* const* data, Slot slot, Index head) const {
    const bool is_given = slot == kState ? this->has_state : slot == kOfState || has_state_gradient;
    return is_given ? as<A>(data[slot]) + head * width * value_width : nullptr;
  }

  // Takes a strip of the state's gradient back, and writes the gradient of each correction.
  void retreat(const DeltaHead<A>& x, Index count, A* strip, const A* gradient, A* out) const {
    constexpr int kVectors = Base::kVectors;
    const Index rows = width;
    V decay = splat(A(1));
    Row of_v{};
    // One pass goes back through token `t + 1` and adds the read of token `t`.
    for (Index t = time - 1; t >= -1; --t) {
      const Index own = larger<Index>(t, 0);
      const A *q = x.q[own], *k = x.k[own], *later_k = x.k[smaller(t + 1, time - 1)];
      Row pull = t < 0 ? Row{} : Row::from(gradient + t * value_width, count), of_correction{};
      this->fetch_token(x, larger<Index>(t - 2, 0), 0);
      TP_UNROLL for (int j = 0; j < kVectors; ++j) pull.of[j] *= scale;
      for (Index i = 0; i < rows; ++i) {
        const V query = splat(q[i]), key = splat(k[i]), later_key = splat(later_k[i]);
        TP_UNROLL for (int j = 0; j < kVectors; ++j) {
          A* const place = strip + i * Base::kStrip + j * N;
          const V left = decay * multiply_add(-later_key, of_v.of[j], read<V>(place));
          const V g = multiply_add(query, pull.of[j], left);
          write(place, g);
          of_correction.of[j] = multiply_add(key, g, of_correction.of[j]);
        }
      }
      if (t < 0) return;
      of_correction.to(out + t * value_width, count);
      decay = x.decay(t);
      TP_UNROLL for (int j = 0; j < kVectors; ++j) of_v.of[j] = of_correction.of[j] * *x.beta[t];
      if (t % 1024 == 1023) stop_if_asked();
    }
  }

  void along_columns(char* const* data) const {
    this->each_strip([&](Index head, Index column, Index count) {
      const auto at = [&](A* row) { return row ? row + column : nullptr; };
      const DeltaHead<A> x = this->head(data, head);
      this->template advance<false>(x, column, count, at(state_in(data, kState, head)), nullptr,
                                    at(rows_in(data, kCorrections, head)));
      A* strip = this->packed(at(state_in(data, kStateGradient, head)), count);
      retreat(x, count, strip, at(rows_in(data, kGradient, head)), at(rows_in(data, kOfV, head)));
      this->unpack(strip, at(state_in(data, kOfState, head)), count);
    });
  }

  // Both kinds of row still lack their factor of beta, whose gradient is their product.
  void through_beta(char* const* data) const {
    parallel_ranges(heads, 4.0 * time * value_width, [&](Index begin, Index end) {
      for (Index head = begin; head < end; ++head) {
        const Tokens<A> betas = this->head(data, head).beta;
        A *missed = rows_in(data, kCorrections, head), *of_v = rows_in(data, kOfV, head);
        for (Index t = 0; t < time; ++t, missed += value_width, of_v += value_width) {
          const A beta = *betas[t];
          V total{};
          each_vector<A>(value_width, [&](Index at, auto n) TP_LAMBDA {
            const V r = load(missed + at, n), w = load(of_v + at, n);
            total = multiply_add(r, w, total);
            store(missed + at, r * beta, n);
            store(of_v + at, w * beta, n);
          });
          as<A>(data[kOfBeta])[head * time + t] = fold(total, Plus{});
        }
      }
    });
  }

  // Some tokens, for one vector of the state's rows. A state is then a vector for each column.
  struct Chunk {
    V q[kChunk], k[kChunk], of_q[kChunk], of_k[kChunk], of_log_decay[kChunk];
    A decay[kChunk];
    const A *corrections, *of_v, *gradient;
    Index length, step;

    template <int J>
    TP_INLINE void skip(Index column, const V* before, V* after) const {
      V s[J];
      TP_UNROLL for (int j = 0; j < J; ++j) s[j] = before[column + j];
      for (Index t = 0, at = column; t < length; ++t, at += step) {
        TP_UNROLL for (int j = 0; j < J; ++j) s[j] =
            multiply_add(k[t], splat(corrections[at + j]), decay[t] * s[j]);
      }
      TP_UNROLL for (int j = 0; j < J; ++j) after[column + j] = s[j];
    }

    template <int J>
    TP_INLINE void pull_back(Index column, const V* before, V* of_state) {
      V s[J], decayed[kChunk][J];
      TP_UNROLL for (int j = 0; j < J; ++j) s[j] = before[column + j];
      for (Index t = 0, at = column; t < length; ++t, at += step) {
        V total = of_q[t];
        TP_UNROLL for (int j = 0; j < J; ++j) {
          const V old = decayed[t][j] = decay[t] * s[j];
          s[j] = multiply_add(k[t], splat(corrections[at + j]), old);
          total = multiply_add(s[j], splat(gradient[at + j]), total);
        }
        of_q[t] = total;
      }
      TP_UNROLL for (int j = 0; j < J; ++j) s[j] = of_state[column + j];
      for (Index t = length - 1; t >= 0; --t) {
        const Index at = t * step + column;
        V written = of_k[t], recalled{}, faded = of_log_decay[t];
        TP_UNROLL for (int j = 0; j < J; ++j) {
          const V pull = splat(of_v[at + j]), old = decayed[t][j];
          V g = multiply_add(q[t], splat(gradient[at + j]), s[j]);
          written = multiply_add(g, splat(corrections[at + j]), written);
          recalled = multiply_add(old, pull, recalled);
          g = multiply_add(-k[t], pull, g);
          faded = multiply_add(g, old, faded);
          s[j] = decay[t] * g;
        }
        of_k[t] = written - recalled, of_log_decay[t] = faded;
      }
      TP_UNROLL for (int j = 0; j < J; ++j) of_state[column + j] = s[j];
    }
  };

  // Adds one head's share to `lanes` features of the gradients of q and k, from `row` on.
  void pull_rows(char* const* data, Index head, Index row, int lanes, V* checkpoints,
                 A* of_log_decay) const {
    const DeltaHead<A> x = this->head(data, head);
    const Index chunks = blocks_of(kChunk, time), whole = value_width / kColumns * kColumns;
    V* const of_state = checkpoints + chunks * value_width;
    const auto turn = [&](V* columns, const A* state) {
      for (Index j = 0; j < value_width; ++j) {
        columns[j] = V{};
        for (int i = 0; state && i < lanes; ++i) columns[j][i] = state[(row + i) * value_width + j];
      }
    };
    turn(checkpoints, state_in(data, kState, head));
    turn(of_state, state_in(data, kStateGradient, head));

    Chunk c;
    const auto enter = [&](Index start) {
      c.length = smaller(kChunk, time - start), c.step = value_width;
      c.corrections = rows_in(data, kCorrections, head) + start * value_width;
      c.of_v = rows_in(data, kOfV, head) + start * value_width;
      c.gradient = rows_in(data, kGradient, head) + start * value_width;
      for (Index t = 0; t < c.length; ++t) {
        c.q[t] = load(x.q[start + t] + row, lanes) * scale;
        c.k[t] = load(x.k[start + t] + row, lanes);
        c.of_q[t] = c.of_k[t] = c.of_log_decay[t] = V{};
        c.decay[t] = *x.log_decay[start + t];
      }
      each_vector<A>(c.length, [&](Index at, auto n) TP_LAMBDA {
        store(c.decay + at, exp(load(c.decay + at, n)), n);
      });
      stop_if_asked();
    };
    for (Index n = 0; n + 1 < chunks; ++n) {
      enter(n * kChunk);
      V *before = checkpoints + n * value_width, *after = before + value_width;
      for (Index j = 0; j < whole; j += kColumns) c.template skip<kColumns>(j, before, after);
      for (Index j = whole; j < value_width; ++j) c.template skip<1>(j, before, after);
    }
    for (Index n = chunks - 1; n >= 0; --n) {
      enter(n * kChunk);
      const V* before = checkpoints + n * value_width;
      for (Index j = 0; j < whole; j += kColumns)
        c.template pull_back<kColumns>(j, before, of_state);
      for (Index j = whole; j < value_width; ++j) c.template pull_back<1>(j, before, of_state);
      for (Index t = 0; t < c.length; ++t) {
        const Index at = (head / group * time + n * kChunk + t) * width + row;
        const auto add = [&](Slot slot, V share) TP_LAMBDA {
          A* const total = as<A>(data[slot]) + at;
          store(total, head % group ? load(total, lanes) + share : share, lanes);
        };
        add(kOfQ, c.of_q[t] * scale);
        add(kOfK, c.of_k[t]);
        of_log_decay[n * kChunk + t] = fold(c.of_log_decay[t], Plus{});
      }
    }
  }

  void along_rows(char* const* data) const {
    const Index bands = blocks_of(N, width);
    const Block parts(heads * bands * time * sizeof(A));
    const double cost = 2.0 * group * time * value_width * N;
    parallel_ranges(heads / group * bands, cost, [&](Index begin, Index end) {
      const Block checkpoints((blocks_of(kChunk, time) + 1) * value_width * sizeof(V));
      for (Index n = begin; n < end; ++n) {
        const Index band = n % bands, first = n / bands * group;
        for (Index head = first; head < first + group; ++head) {
          pull_rows(data, head, band * N, int(smaller<Index>(N, width - band * N)),
                    as<V>(checkpoints.data), as<A>(parts.data) + (head * bands + band) * time);
        }
      }
    });
    parallel_ranges(heads * time, bands, [&](Index begin, Index end) {
      for (Index n = begin; n < end; ++n) {
        const A* part = as<A>(parts.data) + n / time * bands * time + n % time;
        A total = 0;
        for (Index band = 0; band < bands; ++band) total += part[band * time];
        as<A>(data[kOfLogDecay])[n] = total;
      }
    });
  }

  void run(char* const* data) const override {
    along_columns(data);
    through_beta(data);
    along_rows(data);
  }
};

}  // namespace

extern const KernelEntry delta_rule_backward_kernels[] = {
    {"delta_rule_backward", for_accumulators<DeltaBackward>}, {}};

}  // namespace tp::TP_ISA
