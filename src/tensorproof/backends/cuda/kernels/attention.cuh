// What both attention kernels know of a call.
#pragma once

#include "bad_index.cuh"
#include "exponentials.cuh"

namespace tp {

constexpr int kAttentionThreads = 128;

struct HeadSteps {
  int64 batch, head, time, feature;

  TP_DEVICE int64 at(int64 b, int64 h) const { return b * batch + h * head; }
};

struct Attention {
  Divisor heads, heads_per_key;
  int64 queries, keys, width, value_width, causal;
  double scale;
  HeadSteps q, k, v, mask;  // the mask's last axis is the keys
  DTypeCode mask_dtype, length_dtype;
  int64 length_step;

  // A bad length leaves no key alive.
  TP_DEVICE int64 live_keys(const void* lengths, int64 batch, const IndexChecker& checker) const {
    if (!lengths) return keys;
    const uint64 length = read_integer(lengths, length_dtype, batch * length_step);
    return checker.accepts(length, keys + 1, is_signed(length_dtype)) ? length : 0;
  }

  // Not positive for a query that comes before the first key.
  TP_DEVICE int64 keys_seen_by(int64 query, int64 live) const {
    return causal ? lesser(live, live - queries + query + 1) : live;
  }

  // A score that overflowed to -inf would pass for a hidden key, so it becomes NaN.
  template <class F>
  TP_DEVICE static F nan_unless_finite(F score) {
    return math::fma(score, F(0), score);
  }

  template <class F>
  TP_DEVICE F scaled(F product) const {
    return nan_unless_finite(product * F(scale));
  }

  template <class F>
  TP_DEVICE F masked(F score, const void* masks, int64 at) const {
    if (mask_dtype == kBool) return static_cast<const bool*>(masks)[at] ? score : -infinity<F>();
    const F entry = read_float<F>(masks, mask_dtype, at);
    return entry == -infinity<F>() ? score + entry : nan_unless_finite(score + entry);
  }
};

}  // namespace tp
