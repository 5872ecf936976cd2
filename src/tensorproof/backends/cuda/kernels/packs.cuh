// Neighbouring elements, moved by one wide access where their address allows it.
#pragma once

#include "elements.cuh"

namespace tp {

// launch_shapes.py plans with the same numbers.
template <class T>
constexpr int kPack = sizeof(T) <= 2 ? 8 : 4;

// Narrow elements stay packed in words until they are used. Unpacking them where they are loaded
// would wait for that load before the next one is issued.
template <class T, int V = kPack<T>>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Pack {
  using Word = If<sizeof(T) == 8, uint64, uint32>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  Word words[V / kPerWord];

  TP_DEVICE T operator[](int j) const {
    return bit_cast<T>(Bits<T>(words[j / kPerWord] >> shift(j)));
  }

  // Each place is filled once, in a pack that starts as zeros.
  TP_DEVICE void fill(int j, T value) {
    words[j / kPerWord] |= Word(bit_cast<Bits<T>>(value)) << shift(j);
  }

  TP_DEVICE static int shift(int j) { return j % kPerWord * 8 * int(sizeof(T)); }
  TP_DEVICE static bool is_aligned(const T* at) { return uint64(at) % alignof(Pack) == 0; }
};

template <class T, int V, class Make>
TP_DEVICE Pack<T, V> make_pack(Make make) {
  Pack<T, V> pack{};
#pragma unroll
  for (int j = 0; j < V; ++j) pack.fill(j, make(j));
  return pack;
}

// The places of a pack that hold elements, a bit each.
using PackMask = uint32;
template <int V>
constexpr PackMask kAllLive = (1u << V) - 1;

TP_DEVICE bool has(PackMask live, int j) { return live >> j & 1; }

// For a pack that starts at `first`, which is above -V, in a row of `length`.
template <int V>
TP_DEVICE PackMask live_places(int64 first, int64 length) {
  const int64 left = length - first;
  const PackMask before_end = left >= V ? kAllLive<V> : left > 0 ? (1u << int(left)) - 1 : 0;
  return first < 0 ? before_end & kAllLive<V> << int(-first) : before_end;
}

// Places that are not live are not read, and hold `padding`.
template <int V, class T>
TP_DEVICE Pack<T, V> load(const T* at, PackMask live, int64 step = 1, T padding = T{}) {
  if (step == 1 && live == kAllLive<V> && Pack<T, V>::is_aligned(at)) {
    return *reinterpret_cast<const Pack<T, V>*>(at);
  }
  return make_pack<T, V>([&](int j) { return has(live, j) ? at[j * step] : padding; });
}

template <int V, class T>
TP_DEVICE void store(T* at, const Pack<T, V>& pack, PackMask live, int64 step = 1) {
  if (step == 1 && live == kAllLive<V> && Pack<T, V>::is_aligned(at)) {
    *reinterpret_cast<Pack<T, V>*>(at) = pack;
    return;
  }
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if (has(live, j)) at[j * step] = pack[j];
  }
}

}  // namespace tp
