// Movement across the lanes of vectors: folding and transposing.
#pragma once

#include "vector.h"

namespace tp::TP_ISA {

template <int Distance>
struct Neighbours {
  static constexpr int from(int lane) { return lane ^ Distance; }
};

// Of each two blocks of lanes, the first of both vectors, or the second of both.
template <int N, int Size, bool Second>
struct Blocks {
  static constexpr int from(int lane) {
    return (lane & Size ? N + lane - Size : lane) + (Second ? Size : 0);
  }
};

// Within each group of lanes, alternately from the two vectors: one instruction on any processor
// if the group is 16 bytes.
template <int N, int Group, bool Second>
struct Interleave {
  static constexpr int from(int lane) {
    return lane / Group * Group + lane % Group / 2 + (Second ? Group / 2 : 0) + (lane % 2) * N;
  }
};

// All lanes combined into one value, neighbours first.
template <class V, class Combine, int Distance = 1>
TP_INLINE Element<V> fold(V v, Combine combine) {
  if constexpr (Distance == kLanesOf<V>) {
    return v[0];
  } else {
    return fold<V, Combine, Distance * 2>(combine(v, shuffle<Neighbours<Distance>>(v, v)), combine);
  }
}

// Lane i of the result is the fold of `rows[i]`, which are as many as the lanes and are used up.
template <class V, class Combine, int Size = kLanesOf<V> / 2>
TP_INLINE V fold_each(V* rows, Combine combine) {
  if constexpr (Size == 0) {
    return rows[0];
  } else {
    TP_UNROLL for (int i = 0; i < Size; ++i) {
      rows[i] = combine(shuffle<Blocks<kLanesOf<V>, Size, false>>(rows[i], rows[i + Size]),
                        shuffle<Blocks<kLanesOf<V>, Size, true>>(rows[i], rows[i + Size]));
    }
    return fold_each<V, Combine, Size / 2>(rows, combine);
  }
}

struct Plus {
  template <class V>
  TP_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

template <int Size, class V>
TP_INLINE void swap_blocks(V* rows) {
  constexpr int N = kLanesOf<V>;
  if constexpr (Size < N) {
    TP_UNROLL for (int i = 0; i < N; ++i) {
      if (i & Size) continue;
      const V upper = rows[i], lower = rows[i + Size];
      rows[i] = shuffle<Blocks<N, Size, false>>(upper, lower);
      rows[i + Size] = shuffle<Blocks<N, Size, true>>(upper, lower);
    }
    swap_blocks<Size * 2>(rows);
  }
}

// Transposes a square of as many vectors as each has lanes: first each 16-byte square in its
// place, and then the places.
template <class V>
TP_INLINE void transpose(V* rows) {
  constexpr int N = kLanesOf<V>, kGroup = 16 / sizeof(Element<V>);
  TP_UNROLL for (int first = 0; first < N; first += kGroup) {
    V* group = rows + first;
    TP_UNROLL for (int round = 0; round < __builtin_ctz(kGroup); ++round) {
      V interleaved[kGroup];
      TP_UNROLL for (int i = 0; i < kGroup / 2; ++i) {
        interleaved[2 * i] = shuffle<Interleave<N, kGroup, false>>(group[i], group[i + kGroup / 2]);
        interleaved[2 * i + 1] =
            shuffle<Interleave<N, kGroup, true>>(group[i], group[i + kGroup / 2]);
      }
      TP_UNROLL for (int i = 0; i < kGroup; ++i) group[i] = interleaved[i];
    }
  }
  swap_blocks<kGroup>(rows);
}

}  // namespace tp::TP_ISA
