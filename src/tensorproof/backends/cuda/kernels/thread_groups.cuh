// Reductions over groups of threads. Every thread of the block must take part, and the order of the
// merges depends on the launch alone, so results repeat bit for bit.
#pragma once

#include "strided_indexing.cuh"

namespace tp {

constexpr int kWarp = 32;
constexpr uint32 kWholeWarp = 0xffffffff;

template <class S, class Shuffle>
TP_DEVICE S shuffled(S value, Shuffle shuffle) {
  struct Words {
    uint32 of[sizeof(S) / 4];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32& word : words.of) word = shuffle(word);
  return bit_cast<S>(words);
}

// Among lanes whose numbers differ only in the bits from `first` up to, but without, `last`.
// `merge` must commute, so that they all get the same answer.
template <class S, class Merge>
TP_DEVICE S reduce_lanes(S value, int first, int last, Merge merge) {
  for (int distance = first; distance < last; distance *= 2) {
    value = merge(value, shuffled(value, [&](uint32 word) {
                    return __shfl_xor_sync(kWholeWarp, word, distance);
                  }));
  }
  return value;
}

// Within each thread group: a run of `size` threads, which is a power of two.
template <class S, class Merge>
TP_DEVICE S reduce_group(S value, int size, Merge merge) {
  value = reduce_lanes(value, 1, lesser(size, kWarp), merge);
  if (size <= kWarp) return value;
  __shared__ S of_warp[kWarp];
  const int warp = threadIdx.x / kWarp, warps = size / kWarp;
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[warp] = value;
  __syncthreads();
  return reduce_lanes(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))], 1, warps, merge);
}

// Across the block's thread groups of `size` threads, at most a warp, among those of the same
// place.
template <class S, class Merge>
TP_DEVICE S reduce_across_groups(S value, int size, Merge merge) {
  __shared__ S of_thread[kThreads];
  value = reduce_lanes(value, size, kWarp, merge);
  __syncthreads();  // an earlier call may still be reading
  of_thread[threadIdx.x] = value;
  __syncthreads();
  const int lane = threadIdx.x % kWarp;
  value = of_thread[lane];
  for (int n = lane + kWarp; n < int(blockDim.x); n += kWarp) value = merge(value, of_thread[n]);
  return value;
}

struct Plus {
  template <class S>
  TP_DEVICE S operator()(S a, S b) const {
    return a + b;
  }
};

// It passes over NaN, which shows in the sum of exponentials instead.
struct Larger {
  TP_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  TP_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

}  // namespace tp
