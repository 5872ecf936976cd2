// What the kernels of attention and of its gradient share: the operands, and who may see which key.
#pragma once

#include "folds.h"
#include "tiles.h"

namespace tp::TP_ISA {

// The strides of an operand over [batch, heads, time, width].
struct Strides {
  Index batch, head, time, width;

  Strides(const Loop& axes, int operand)
      : batch(axes.stride[0][operand]),
        head(axes.stride[1][operand]),
        time(axes.stride[2][operand]),
        width(axes.stride[3][operand]) {}

  template <class T>
  Matrix<T> of(char* data, Index b, Index h) const {
    return {as<T>(data) + b * batch + h * head, time, width};
  }
};

// Fetches the next block of keys and values a little at each step of the work on this one, so that
// the memory is never idle. The hardware alone stops at each page, and at each change of phase.
struct NextKeys {
  static constexpr Index kBytes = 128;
  const void *keys = nullptr, *values = nullptr;
  Index at = 0, end = 0, each = 0;

  TP_INLINE void step() {
    TP_ROLLED for (const Index stop = smaller(at + each, end); at < stop; at += kBytes) {
      TP_UNROLL for (Index line = 0; line < kBytes; line += 64) {
        prefetch<false, 3>(keys, at + line);
        prefetch<false, 3>(values, at + line);
      }
    }
  }
};

// data: q, k, v, mask, int64 key lengths, sinks, and then the kernel's own. Absent operands are
// never read.
template <class T>
struct Attention : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>;
  static constexpr A kMasked = -kInfinity<A>;
  static constexpr Index kNoWindow = Index(1) << 62;

  const Loop axes;
  const Strides q{axes, 0}, k{axes, 1}, v{axes, 2}, mask{axes, 3};
  const Index batches = axes.length[0], heads = axes.length[1], queries = axes.length[2],
              width = axes.length[3];
  const Index group, keys, value_width, window, sink_step;
  const A scale, cap, inverse_cap;  // no cap is 0
  const bool causal, has_lengths, has_mask, has_sinks;
  const DType key_dtype, mask_dtype, sink_dtype;

  explicit Attention(const Request& r)
      : axes(r.loop("axes")),
        group(r.integer("group")),
        keys(r.integer("keys")),
        value_width(r.integer("value_width")),
        window(r.has("window") ? r.integer("window") : kNoWindow),
        sink_step(r.integer("sink_step")),
        scale(A(r.real("scale"))),
        cap(r.has("softcap") ? A(r.real("softcap")) : 0),
        inverse_cap(r.has("softcap") ? A(1 / r.real("softcap")) : 0),
        causal(r.integer("causal")),
        has_lengths(r.integer("has_lengths")),
        has_mask(r.has("mask_dtype")),
        has_sinks(r.has("sink_dtype")),
        key_dtype(r.dtype("key_dtype")),
        mask_dtype(has_mask ? r.dtype("mask_dtype") : DType::Bool),
        sink_dtype(has_sinks ? r.dtype("sink_dtype") : DType::F32) {}

  // Calls `visit` with the keys and the values of a head. Under float32 they may have 16 bits.
  template <class Visit>
  TP_INLINE void with_keys(char* const* data, Index b, Index h, Visit visit) const {
    const auto of = [&](auto t) TP_LAMBDA {
      visit(k.of<decltype(t)>(data[1], b, h), v.of<decltype(t)>(data[2], b, h));
    };
    if constexpr (std::is_same_v<T, float>) {
      if (key_dtype == DType::F16) return of(Half{});
      if (key_dtype == DType::BF16) return of(BFloat16{});
    }
    of(T{});
  }

  // For `count` keys from `first` on, over about `steps` steps.
  TP_INLINE NextKeys lookahead(char* const* data, Index b, Index h, Index first, Index count,
                               Index steps) const {
    NextKeys ahead;
    with_keys(data, b, h, [&](auto k, auto v) TP_LAMBDA {
      if (k.across != 1 || v.across != 1 || k.down != width || v.down != value_width) return;
      const Index bytes = count * larger(width, value_width) * sizeof(*k.data);
      ahead = {k.at(first, 0), v.at(first, 0), 0, bytes, blocks_of(steps, bytes)};
    });
    return ahead;
  }

  // A sink is a score that comes before those of the keys.
  A sink_of(char* const* data, Index h) const {
    if (!has_sinks) return kMasked;
    return with_float(sink_dtype,
                      [&](auto t) { return cast<A>(as<decltype(t)>(data[5])[h * sink_step]); });
  }

  TP_INLINE V sink_weight(A sink, V peak) const {
    return has_sinks ? exp_of_small(sink - shift_for(peak)) : V{};
  }

  Index live_keys(char* const* data, Index b) const {
    return has_lengths ? as<Index>(data[4])[b] : keys;
  }

  // Query i sees the keys below this, which may be negative.
  Index key_limit(Index live, Index i) const { return causal ? i + 1 + live - queries : live; }

  // It sees none below this. Nothing below the first query's is ever read.
  Index first_key(Index live, Index i) const {
    return larger<Index>(key_limit(live, i) - window, 0);
  }

  // The most keys that this many neighbouring queries see between them.
  Index span(Index count) const { return smaller(keys, window + count - 1); }

  // A score that overflowed to -inf would pass for a hidden key, so it becomes NaN.
  static TP_INLINE V nan_unless_finite(V score) { return multiply_add(score, V{}, score); }

  static TP_INLINE void mark_overflow(A* scores, Index stride, Index rows, Index columns) {
    for (A* column = scores; column < scores + columns; column += N) {
      _Pragma("GCC unroll 4") for (Index at = 0; at < rows * stride; at += stride) {
        write(column + at, nan_unless_finite(read<V>(column + at)));
      }
    }
  }

  // Turns scaled products into scores. Under a cap, `slopes` may take each score's derivative.
  TP_INLINE void settle(A* scores, Index stride, Index rows, Index columns,
                        A* slopes = nullptr) const {
    if (cap == 0) return mark_overflow(scores, stride, rows, columns);
    apply_cap(scores, stride, rows, columns, slopes);
  }

  TP_NOINLINE void apply_cap(A* scores, Index stride, Index rows, Index columns, A* slopes) const {
    const V limit = splat(cap), inverse = splat(inverse_cap);
    for (Index column = 0; column < columns; column += N) {
      for (Index at = column; at < rows * stride; at += stride) {
        const V share = tanh(nan_unless_finite(read<V>(scores + at)) * inverse);
        write(scores + at, share * limit);
        // Not NaN, since the key may yet be hidden.
        if (slopes) write(slopes + at, larger((1 - share) * (1 + share), V{}));
      }
    }
  }

  // Copies a block of the mask from (query, key) on, with keys down it if `transposed`.
  void read_mask(A* to, Index stride, Index rows, Index columns, char* data, Index b, Index h,
                 Index query, Index key, bool transposed) const {
    const auto fetch = [&](auto t) {
      const auto block = mask.of<decltype(t)>(data, b, h).from(query, key);
      pack(to, stride, transposed ? block.transposed() : block, rows, columns);
    };
    mask_dtype == DType::Bool ? fetch(std::uint8_t{}) : with_float(mask_dtype, fetch);
  }

  TP_INLINE V masked(V score, V entry) const {
    if (mask_dtype == DType::Bool) return entry != 0 ? score : splat(kMasked);
    return entry == kMasked ? score + entry : nan_unless_finite(score + entry);
  }

  // Applies such a block to one of scores.
  void apply_mask(A* scores, A* buffer, Index stride, Index rows, Index columns, char* data,
                  Index b, Index h, Index query, Index key, bool transposed) const {
    read_mask(buffer, stride, rows, columns, data, b, h, query, key, transposed);
    for (Index row = 0; row < rows; ++row) {
      for (Index at = row * stride; at < row * stride + columns; at += N)
        write(scores + at, masked(read<V>(scores + at), read<V>(buffer + at)));
    }
  }

  // Under a causal mask, queries leave out unseen keys in tiles of this many queries.
  static constexpr Index kCausalTile = kTileColumns<A> < 16 ? kTileColumns<A> : 16;

  // How many of `count` keys the tile with query `lane` sees, if query 0 sees the first `seen`.
  TP_INLINE Index reach(Index lane, Index count, Index seen) const {
    const Index last = lane - lane % kCausalTile + kCausalTile - 1;
    return causal ? larger<Index>(smaller(seen + last, count), 0) : count;
  }

  // Calls `visit(lane, key, length)` on runs of keys that only the queries from `lane` on see.
  template <class Visit>
  TP_INLINE void each_causal_tile(Index count, Index seen, Visit visit) const {
    for (Index lane = 0, done = 0; done < count; lane += kCausalTile) {
      const Index end = reach(lane, count, seen);
      if (end > done) visit(lane, done, end - done);
      done = end;
    }
  }

  // Hides the future, and the past beyond the window, in a column of `count` vectors of scores,
  // which has a query in each lane. Lane 0 sees keys below `seen`, and each next lane one later.
  TP_INLINE void apply_causal_mask(A* column, Index stride, Index count, Index seen) const {
    for (Index j = larger<Index>(seen, 0); causal && j < count; ++j) {
      const int masked_lanes = int(smaller<Index>(j - seen + 1, N));
      write(column + j * stride,
            padded(splat(kMasked), masked_lanes, read<V>(column + j * stride)));
    }
    for (Index j = 0, end = smaller(count, seen - window + N - 1); j < end; ++j) {
      const int seeing_lanes = int(larger<Index>(j - seen + window + 1, 0));
      write(column + j * stride,
            padded(read<V>(column + j * stride), seeing_lanes, splat(kMasked)));
    }
  }

  // While a query has seen nothing its scores are not shifted, since -inf less itself is NaN.
  static TP_INLINE V shift_for(V peak) { return peak == kMasked ? V{} : peak; }
};

Kernel* attention_of_few_queries(const Request& request);

}  // namespace tp::TP_ISA
