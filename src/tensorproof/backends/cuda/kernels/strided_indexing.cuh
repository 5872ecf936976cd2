// From a thread's number to its place in strided operands. arguments.py fills these structs, all
// of whose fields are 8 bytes wide so that no padding can differ.
#pragma once

#include "packs.cuh"

namespace tp {

constexpr int kThreads = 256;
// Asking to fit only this many blocks on a multiprocessor stops the compiler from spilling
// registers to fit one more.
constexpr int kFewBlocks = 2;
constexpr int kMaxRank = 32;

TP_DEVICE int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class T>
TP_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

// A GPU has no integer divider, so this multiplies (Granlund and Montgomery, 1994).
struct Divisor {
  int64 value;
  uint64 multiplier;
  int64 shift;

  // Leaves the quotient in `n`, and returns the remainder.
  TP_DEVICE int64 divmod(int64& n) const {
    const int64 whole = n;
    n = (__umul64hi(n, multiplier) + n) >> int(shift);
    return whole - n * value;
  }
};

template <int N>
struct Offsets {
  int64 of[N];
};

// Nested loops over N operands, innermost first.
template <int N>
struct StridedIndexer {
  int64 rank;
  struct {
    Divisor length;
    int64 steps[N];
  } loops[kMaxRank];

  TP_DEVICE Offsets<N> at(int64 n) const {
    Offsets<N> offsets{};
#pragma unroll 1
    for (int axis = 0; axis < int(rank); ++axis) {
      const int64 position = loops[axis].length.divmod(n);
#pragma unroll
      for (int i = 0; i < N; ++i) offsets.of[i] += position * loops[axis].steps[i];
    }
    return offsets;
  }
};

// Rows of N operands, cut into packs, with a thread for each pack.
template <int N>
struct PackIndexer {
  int64 packs, width;
  Divisor packs_per_row;
  int64 steps[N];
  StridedIndexer<N> rows;

  // No place is live for a thread past the end.
  template <int V>
  TP_DEVICE PackMask place(Offsets<N>& offsets) const {
    int64 n = thread_number();
    if (n >= packs) return 0;
    const int64 column = packs_per_row.divmod(n) * V;
    offsets = rows.at(n);
#pragma unroll
    for (int i = 0; i < N; ++i) offsets.of[i] += column * steps[i];
    return live_places<V>(column, width);
  }
};

}  // namespace tp
