// The gated delta rule and its gradients, a token at a time with the state in registers.
//
// A column of a head's state never meets another, so a thread group takes one through all tokens.
// Given each token's correction and its gradient, the same holds for a row, and the sums over the
// value's features follow from that.
#include "functions.cuh"
#include "thread_groups.cuh"

namespace tp {

// recurrence.py has the same four.
constexpr int kRowsPerThread = 16, kColumnsPerThread = 4;
// The backward pass holds a chunk's states in registers, and a segment's chunks' first in memory.
constexpr int kChunk = 16, kSegment = 16 * kChunk;

template <class F>
constexpr int kBlocks = sizeof(F) == 4 ? kFewBlocks : 1;

struct TokenSteps {
  int64 batch, head, time;
};

struct DeltaRule {
  int64 all_heads;  // of v, in the whole batch
  Divisor heads, heads_per_key;
  int64 time, width, value_width;
  double scale;
  TokenSteps q, k, v, log_decay, beta;

  template <class F>
  TP_DEVICE const F* head_of(const F* x, const TokenSteps& steps, int64 head, bool shared) const {
    int64 own = heads.divmod(head);
    if (shared) heads_per_key.divmod(own);
    return x + head * steps.batch + own * steps.head;
  }
};

// One thread's rows of a column. Threads past the last column repeat it, for the shuffles' sake.
template <class F, int kGroup>
struct Column {
  F of[kRowsPerThread];
  int64 head, number;
  int lane, width;
  bool is_live;

  TP_DEVICE Column(const DeltaRule& p, const Divisor& columns)
      : lane(threadIdx.x % kGroup), width(int(p.width)) {
    const int64 own = thread_number() / kGroup;
    head = lesser(own, p.all_heads * p.value_width - 1);
    is_live = head == own;
    number = columns.divmod(head);
  }

  // `use` gets each element, and how far its row is past the lane's first.
  template <class Use>
  TP_DEVICE void each_row(Use use) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      if (lane + r * kGroup < width) use(of[r], r * kGroup);
    }
  }

  TP_DEVICE void read(const F* state, const DeltaRule& p) {
    if (!state) return each_row([](F& s, int) { s = 0; });
    const F* at = state + (head * p.width + lane) * p.value_width + number;
    each_row([&](F& s, int row) { s = at[row * p.value_width]; });
  }

  TP_DEVICE void write(F* state, const DeltaRule& p) {
    if (!is_live || !state) return;
    F* at = state + (head * p.width + lane) * p.value_width + number;
    each_row([&](F& s, int row) { at[row * p.value_width] = s; });
  }

  TP_DEVICE F dot(const F* x) {
    F total = 0;
    each_row([&](F& s, int row) { total = math::fma((x + lane)[row], s, total); });
    return reduce_lanes(total, 1, kGroup, Plus{});
  }

  TP_DEVICE void add(const F* x, F factor) {
    each_row([&](F& s, int row) { s = math::fma((x + lane)[row], factor, s); });
  }

  TP_DEVICE void scale(F factor) {
    each_row([&](F& s, int) { s *= factor; });
  }

  TP_DEVICE int64 place(int64 t, const DeltaRule& p) const {
    return (head * p.time + t) * p.value_width + number;
  }
  TP_DEVICE bool is_writer() const { return is_live && lane == 0; }
};

// It writes the results, or else what the state missed of each value.
template <class F, int kGroup>
__global__ void __launch_bounds__(kThreads, kBlocks<F>)
    delta_rule(F* out, F* missed, F* last, const F* q, const F* k, const F* v, const F* log_decay,
               const F* beta, const F* first, DeltaRule p, Divisor columns) {
  Column<F, kGroup> s(p, columns);
  q = p.head_of(q, p.q, s.head, true), k = p.head_of(k, p.k, s.head, true);
  v = p.head_of(v, p.v, s.head, false) + s.number;
  log_decay = p.head_of(log_decay, p.log_decay, s.head, false);
  beta = p.head_of(beta, p.beta, s.head, false);
  s.read(first, p);
  for (int64 t = 0; t < p.time; ++t) {
    s.scale(math::exp(log_decay[t * p.log_decay.time]));
    F row = v[t * p.v.time] - s.dot(k + t * p.k.time);
    s.add(k + t * p.k.time, beta[t * p.beta.time] * row);
    if (out) row = F(p.scale) * s.dot(q + t * p.q.time);
    if (s.is_writer()) (out ? out : missed)[s.place(t, p)] = row;
  }
  s.write(last, p);
}

// The gradient of the state goes back through the tokens, and gives that of each correction.
template <class F, int kGroup>
__global__ void __launch_bounds__(kThreads, kBlocks<F>)
    delta_columns_backward(F* of_corrections, F* of_first, const F* gradient, const F* q,
                           const F* k, const F* log_decay, const F* beta, const F* of_last,
                           DeltaRule p, Divisor columns) {
  Column<F, kGroup> g(p, columns);
  q = p.head_of(q, p.q, g.head, true), k = p.head_of(k, p.k, g.head, true);
  log_decay = p.head_of(log_decay, p.log_decay, g.head, false);
  beta = p.head_of(beta, p.beta, g.head, false);
  g.read(of_last, p);
  for (int64 t = p.time - 1; t >= 0; --t) {
    g.add(q + t * p.q.time, F(p.scale) * gradient[g.place(t, p)]);
    const F of_correction = g.dot(k + t * p.k.time);
    if (g.is_writer()) of_corrections[g.place(t, p)] = of_correction;
    g.add(k + t * p.k.time, -beta[t * p.beta.time] * of_correction);
    g.scale(math::exp(log_decay[t * p.log_decay.time]));
  }
  g.write(of_first, p);
}

template <class F>
struct Cells {
  F of[kColumnsPerThread];
};

// A thread group has a band of columns of one row. The `shares` of the gradients for q, k and the
// log-decays are each [heads, bands, time, width]. `checkpoints` has a Cells for each thread in
// each of its slots: one for each segment, then one for each chunk of a segment.
template <class F>
__global__ void __launch_bounds__(kThreads, 1)
    delta_rows_backward(F* shares, F* checkpoints, const F* gradient, const F* missed,
                        const F* of_corrections, const F* q, const F* k, const F* log_decay,
                        const F* beta, const F* first, const F* of_last, DeltaRule p,
                        int64 group_size, Divisor rows, Divisor bands) {
  const int size = int(group_size), lane = threadIdx.x & (size - 1);
  const int64 groups = p.all_heads * bands.value * p.width, own = thread_number() / size;
  int64 head = lesser(own, groups - 1);
  const int64 row = rows.divmod(head), band = bands.divmod(head);
  const int64 column = band * size * kColumnsPerThread + lane;
  q = p.head_of(q, p.q, head, true) + row, k = p.head_of(k, p.k, head, true) + row;
  log_decay = p.head_of(log_decay, p.log_decay, head, false);
  beta = p.head_of(beta, p.beta, head, false);

  const auto cells = [&](const F* x, int64 line, F factor) {
    Cells<F> found{};
#pragma unroll
    for (int j = 0; j < kColumnsPerThread; ++j) {
      const int64 at = column + j * size;
      if (x && at < p.value_width) found.of[j] = factor * x[line * p.value_width + at];
    }
    return found;
  };
  const auto slot = [&](int64 n) -> Cells<F>& {
    return reinterpret_cast<Cells<F>*>(checkpoints)[n * gridDim.x * kThreads + thread_number()];
  };
  const auto share = [&](int of, int64 t, F value) {
    value = reduce_lanes(value, 1, size, Plus{});
    const int64 at = ((head * bands.value + band) * p.time + t) * p.width + row;
    if (own < groups && lane == 0) shares[of * groups * p.time + at] = value;
  };
  // Takes `s` through a token, and gives it as it was after the decay.
  const auto advance = [&](Cells<F>& s, int64 t) {
    const F decay = math::exp(log_decay[t * p.log_decay.time]), key = k[t * p.k.time];
    const Cells<F> correction = cells(missed, head * p.time + t, beta[t * p.beta.time]);
    Cells<F> decayed;
#pragma unroll
    for (int j = 0; j < kColumnsPerThread; ++j) {
      decayed.of[j] = decay * s.of[j];
      s.of[j] = math::fma(key, correction.of[j], decayed.of[j]);
    }
    return decayed;
  };
  // Keeps the state before each of `count` runs of `length` tokens from `start`.
  const auto keep = [&](Cells<F> s, int64 start, int length, int64 count, int64 first_slot) {
    slot(first_slot) = s;
    for (int64 n = 1; n < count; ++n) {
#pragma unroll 1
      for (int i = 0; i < length; ++i) advance(s, start++);
      slot(first_slot + n) = s;
    }
  };

  const int64 segments = (p.time + kSegment - 1) / kSegment;
  keep(cells(first, head * p.width + row, 1), 0, kSegment, segments, 0);
  Cells<F> g = cells(of_last, head * p.width + row, 1);
  for (int64 chunk = (p.time - 1) / kChunk; chunk >= 0; --chunk) {
    const int64 start = chunk * kChunk, segment = start / kSegment;
    const int64 in_segment = start % kSegment / kChunk;
    if (start + kChunk >= p.time || (start + kChunk) % kSegment == 0)
      keep(slot(segment), segment * kSegment, kChunk, in_segment + 1, segments);
    Cells<F> s = slot(segments + in_segment), decayed[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (start + i < p.time) decayed[i] = advance(s, start + i);
    }
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      const int64 t = start + i, line = head * p.time + t;
      if (t >= p.time) continue;
      const F decay = math::exp(log_decay[t * p.log_decay.time]), rate = beta[t * p.beta.time];
      const F query = q[t * p.q.time], key = k[t * p.k.time];
      const Cells<F> pull = cells(gradient, line, F(p.scale)),
                     of_v = cells(of_corrections, line, rate);
      const Cells<F> correction = cells(missed, line, rate);
      F of_q = 0, of_k = 0, of_log_decay = 0;
#pragma unroll
      for (int j = 0; j < kColumnsPerThread; ++j) {
        const F old = decayed[i].of[j], read = math::fma(query, pull.of[j], g.of[j]);
        const F left = math::fma(-key, of_v.of[j], read);
        of_q = math::fma(math::fma(key, correction.of[j], old), pull.of[j], of_q);
        of_k = math::fma(read, correction.of[j], math::fma(-old, of_v.of[j], of_k));
        of_log_decay = math::fma(left, old, of_log_decay);
        g.of[j] = decay * left;
      }
      share(0, t, of_q);
      share(1, t, of_k);
      share(2, t, of_log_decay);
    }
  }
}

// A thread for each element of q sums the shares of its group's heads and their bands.
template <class F>
__global__ void __launch_bounds__(kThreads)
    delta_key_gradients(F* of_q, F* of_k, const F* shares, int64 count, int64 parts,
                        Divisor per_head) {
  const int64 n = thread_number();
  if (n >= count) return;
  int64 head = n;
  const int64 within = per_head.divmod(head);
  F query = 0, key = 0;
  for (int64 part = head * parts; part < (head + 1) * parts; ++part) {
    query += shares[part * per_head.value + within];
    key += shares[count * parts + part * per_head.value + within];
  }
  of_q[n] = query, of_k[n] = key;
}

// A warp for each token of each head. `of_v` comes with the gradients of the corrections.
template <class F>
__global__ void __launch_bounds__(kThreads)
    delta_gate_gradients(F* of_v, F* of_log_decay, F* of_beta, const F* shares, const F* missed,
                         const F* beta, DeltaRule p, int64 bands, Divisor tokens) {
  const int64 line = thread_number() / kWarp, lines = p.all_heads * p.time;
  if (line >= lines) return;
  int64 head = line;
  const int64 t = tokens.divmod(head);
  const int lane = threadIdx.x % kWarp;
  const F rate = p.head_of(beta, p.beta, head, false)[t * p.beta.time];
  F of_rate = 0, of_decay = 0;
  for (int64 at = line * p.value_width + lane; at < (line + 1) * p.value_width; at += kWarp) {
    of_rate = math::fma(of_v[at], missed[at], of_rate);
    of_v[at] *= rate;
  }
  for (int64 band = 0; band < bands; ++band) {
    const F* part = shares + (2 * lines * bands + (head * bands + band) * p.time + t) * p.width;
    for (int64 row = lane; row < p.width; row += kWarp) of_decay += part[row];
  }
  of_rate = reduce_lanes(of_rate, 1, kWarp, Plus{});
  of_decay = reduce_lanes(of_decay, 1, kWarp, Plus{});
  if (lane == 0) of_beta[line] = of_rate, of_log_decay[line] = of_decay;
}

}  // namespace tp
