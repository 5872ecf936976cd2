// Random numbers from Threefry-2x32 with 20 rounds (Salmon et al., 2011).
#include "functions.cuh"
#include "strided_indexing.cuh"

namespace tp {

struct Threefry {
  uint32 schedule[3];

  // The block's first word is the high half.
  TP_DEVICE uint64 block(uint64 counter) const {
    constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    uint32 a = uint32(counter >> 32) + schedule[0], b = uint32(counter) + schedule[1];
#pragma unroll
    for (int injection = 1; injection <= 5; ++injection) {
#pragma unroll
      for (const int rotation : kRotations[(injection - 1) % 2]) {
        a += b;
        b = __funnelshift_l(b, b, rotation) ^ a;
      }
      a += schedule[injection % 3];
      b += schedule[(injection + 1) % 3] + injection;
    }
    return uint64(a) << 32 | b;
  }
};

namespace draw {

// A new key is two words in memory, the block's first one first.
struct split {
  template <class T>
  TP_DEVICE static T of(const Threefry& cipher, int64 n) {
    return T(cipher.block(n / 2) >> (n % 2 ? 0 : 32));
  }
};

struct bits {
  template <class T>
  TP_DEVICE static T of(const Threefry& cipher, int64 n) {
    const uint64 block = cipher.block(n);
    return T(sizeof(T) == 8 ? block : block ^ block >> 32);
  }
};

struct uniform {
  template <class T>
  TP_DEVICE static T of(const Threefry& cipher, int64 n) {
    using Word = Bits<Wide<T>>;
    constexpr int kPrecision = kSame<T, bfloat16> ? 8 : kIsHalf<T> ? 11 : sizeof(T) == 4 ? 24 : 53;
    constexpr Wide<T> kUnit = Wide<T>(1) / (uint64(1) << kPrecision);
    return convert<T>(Wide<T>(bits::of<Word>(cipher, n) >> (8 * sizeof(Word) - kPrecision)) *
                      kUnit);
  }
};

struct normal {
  template <class T>
  TP_DEVICE static T of(const Threefry& cipher, int64 n) {
    const Wide<T> radius = math::sqrt(math::log(1 - uniform::of<Wide<T>>(cipher, 2 * n)) * -2);
    return convert<T>(radius * math::cospi(2 * uniform::of<Wide<T>>(cipher, 2 * n + 1)));
  }
};

}  // namespace draw

template <class Draw, class T>
__global__ void __launch_bounds__(kThreads)
    draw_random(T* out, const uint32* key, int64 key_step, int64 length) {
  constexpr int V = 4;
  constexpr uint32 kParity = 0x1bd11bda;
  const int64 first = thread_number() * V;
  if (first >= length) return;
  const Threefry cipher{{key[0], key[key_step], key[0] ^ key[key_step] ^ kParity}};
  const auto drawn =
      make_pack<T, V>([&](int j) { return Draw::template of<T>(cipher, first + j); });
  store(out + first, drawn, live_places<V>(first, length));
}

}  // namespace tp
