// What the gated delta rule's two kernels share. Both take float32 or float64 alone.
//
// A column of a head's state never meets another. So a strip of columns stays in the first-level
// cache while the tokens pass, and a text gives the same bits wherever it is cut.
#pragma once

#include "../simd/functions.h"
#include "common.h"

namespace tp::TP_ISA {

// The tokens of one operand, in one head.
template <class A>
struct Tokens {
  const A* first;
  Index step;

  TP_INLINE const A* operator[](Index t) const { return first + t * step; }
};

template <class A>
struct DeltaHead {
  Tokens<A> q, k, v, log_decay, beta;

  TP_INLINE Vec<A> decay(Index t) const { return exp(splat(*log_decay[t])); }
};

// The first operands are q, k and v with dense rows, the log-decays, the betas and the dense state.
template <class A>
struct DeltaRule : Kernel {
  using V = Vec<A>;
  static constexpr int N = kLanes<A>, kVectors = kRegisters / 8, kStrip = kVectors * N;
  const Loop axes;  // the batch, the heads of v, and time
  const Index heads, time, group, width, value_width, strips;
  const A scale;
  const bool has_state;

  explicit DeltaRule(const Request& r)
      : axes(r.loop("axes")),
        heads(axes.length[0] * axes.length[1]),
        time(axes.length[2]),
        group(r.integer("group")),
        width(r.integer("width")),
        value_width(r.integer("value_width")),
        strips(blocks_of(kStrip, value_width)),
        scale(A(r.real("scale"))),
        has_state(r.integer("has_state")) {}

  // `number` counts the heads of v through the whole batch.
  DeltaHead<A> head(char* const* data, Index number) const {
    const Index batch = number / axes.length[1], own = number % axes.length[1];
    const auto of = [&](int n, Index h) {
      const Index start = batch * axes.stride[0][n] + h * axes.stride[1][n];
      return Tokens<A>{as<A>(data[n]) + start, axes.stride[2][n]};
    };
    return {of(0, own / group), of(1, own / group), of(2, own), of(3, own), of(4, own)};
  }

  // One row of a strip. Past its `count` columns it is zero.
  struct Row {
    V of[kVectors];

    TP_INLINE static Row from(const A* values, Index count) {
      Row row{};
      TP_UNROLL for (int j = 0; j < kVectors; ++j) {
        if (count > j * N) row.of[j] = read<V>(values + j * N, lanes(count, j));
      }
      return row;
    }
    TP_INLINE void to(A* values, Index count) const {
      TP_UNROLL for (int j = 0; j < kVectors; ++j) {
        if (count > j * N) write(values + j * N, of[j], lanes(count, j));
      }
    }
    TP_INLINE static int lanes(Index count, int j) { return int(smaller<Index>(N, count - j * N)); }
  };

  // Calls `body(head, column, count)` on each strip of each head.
  template <class Body>
  void each_strip(Body body) const {
    parallel_ranges(heads * strips, (time + 1.0) * width * kStrip / 2, [&](Index begin, Index end) {
      for (Index n = begin; n < end; ++n) {
        const Index column = n % strips * kStrip;
        body(n / strips, column, smaller<Index>(kStrip, value_width - column));
      }
    });
  }

  // A strip of `state`, or of zeros if that is null, in this thread's working area.
  A* packed(const A* state, Index count) const {
    A* strip = as<A>(scratch(width * sizeof(Row)));
    for (Index i = 0; i < width; ++i)
      (state ? Row::from(state + i * value_width, count) : Row{}).to(strip + i * kStrip, kStrip);
    return strip;
  }

  void unpack(const A* strip, A* state, Index count) const {
    for (Index i = 0; i < width; ++i)
      Row::from(strip + i * kStrip, kStrip).to(state + i * value_width, count);
  }

  // Takes a strip through all tokens, and writes a row to `out` for each: its result, or else what
  // the state missed of its value. `last` may be `first`, and either may be null.
  template <bool kGivesResults>
  void advance(const DeltaHead<A>& x, Index column, Index count, const A* first, A* last,
               A* out) const {
    const bool is_whole = count == kStrip, is_direct = is_whole && first;
    A* const strip = is_direct ? as<A>(scratch(width * sizeof(Row))) : packed(first, count);
    const A* from = is_direct ? first : strip;
    Index from_step = is_direct ? value_width : kStrip;
    const Index rows = width;

    Row recalled{};
    for (Index i = 0; i < rows; ++i) {
      const V key = splat(x.k[0][i]);
      TP_UNROLL for (int j = 0; j < kVectors; ++j) recalled.of[j] =
          multiply_add(key, read<V>(from + i * from_step + j * N), recalled.of[j]);
    }
    for (Index t = 0; t < time; ++t) {
      const bool leaves = t + 1 == time && is_whole && last;
      A* const to = leaves ? last : strip;
      const Index to_step = leaves ? value_width : kStrip;
      const A *q = x.q[t], *k = x.k[t], *next_k = x.k[smaller(t + 1, time - 1)];
      const V decay = x.decay(t), beta = splat(*x.beta[t]);
      Row correction = Row::from(x.v[t] + column, count), result{};
      fetch_token(x, smaller(t + 2, time - 1), column);
      TP_UNROLL for (int j = 0; j < kVectors; ++j) correction.of[j] -= decay * recalled.of[j];
      if constexpr (!kGivesResults) correction.to(out + t * value_width, count);
      TP_UNROLL for (int j = 0; j < kVectors; ++j) correction.of[j] *= beta;
      // One pass corrects the state, reads it, and recalls the next token's key.
      recalled = Row{};
      for (Index i = 0; i < rows; ++i) {
        const V query = splat(q[i]), key = splat(k[i]), next_key = splat(next_k[i]);
        TP_UNROLL for (int j = 0; j < kVectors; ++j) {
          const V old = read<V>(from + i * from_step + j * N);
          const V s = multiply_add(key, correction.of[j], decay * old);
          write(to + i * to_step + j * N, s);
          recalled.of[j] = multiply_add(next_key, s, recalled.of[j]);
          if constexpr (kGivesResults) result.of[j] = multiply_add(query, s, result.of[j]);
        }
      }
      if constexpr (kGivesResults) {
        TP_UNROLL for (int j = 0; j < kVectors; ++j) result.of[j] *= scale;
        result.to(out + t * value_width, count);
      }
      from = to, from_step = to_step;
      if (t % 1024 == 1023) stop_if_asked();
    }
    if (last && !is_whole) unpack(strip, last, count);
  }

  // A model's tokens lie pages apart, which the hardware does not follow.
  TP_INLINE void fetch_token(const DeltaHead<A>& x, Index t, Index column) const {
    for (Index at = 0; at < width * Index(sizeof(A)); at += 64) {
      prefetch<false, 3>(x.q[t], at);
      prefetch<false, 3>(x.k[t], at);
    }
    for (Index at = 0; at < Index(sizeof(Row)); at += 64) prefetch<false, 3>(x.v[t] + column, at);
  }
};

template <template <class> class K>
Kernel* for_accumulators(const Request& request) {
  const DType dtype = request.dtype("dtype");
  if (dtype == DType::F32) return new K<float>(request);
  if (dtype == DType::F64) return new K<double>(request);
  throw_unhandled(dtype);
}

}  // namespace tp::TP_ISA
