// AVX-512's instruction for pairs of bfloat16s, which doubles the rate of products on AMD.
//
// It flushes subnormals, which the contract forbids. So its users watch for operands small enough
// to make one, and multiply those by widening.
#pragma once

#include "tiles.h"

#if defined(__AVX512F__)
namespace tp::TP_ISA {

using Halves = Vec<std::uint16_t>;

inline void require_bfloat16_operands(const Request& request) {
  if (request.dtype("a_dtype") != DType::BF16) throw_unhandled(request.dtype("a_dtype"));
  if (request.dtype("b_dtype") != DType::BF16) throw_unhandled(request.dtype("b_dtype"));
}

struct DotOfPairs {
  static constexpr bool kRounds = true;
  static constexpr int N = kLanes<float>;

  // In assembly, so that neither the build nor the compiler needs to know the extension.
  TP_INLINE F32 operator()(F32 a, F32 b, F32 total) const {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }

  // This instruction flushes subnormals too, but no sum is one.
  template <int Rows, int Vectors>
  static TP_INLINE void round(const Tile<Rows, Vectors, float>& tile, BFloat16* to, Index stride,
                              Index columns) {
    const auto all = [&](auto last) TP_LAMBDA {
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int v = 0; v < Vectors; v += 2) {
          const F32 low = tile.totals[r][v], high = tile.totals[r][smaller(v + 1, Vectors - 1)];
          Halves both;
          asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low), "v"(high));
          BFloat16* const place = to + r * stride + v * N;
          v + 2 < Vectors ? write(place, both) : write(place, both, last);
        }
      }
    };
    const int last = int(columns) - (Vectors - 1) / 2 * 2 * N;
    last == 2 * N ? all(Full{}) : all(last);
  }
};

// The least magnitude but zero that has been seen in an operand. Threads may share it.
class Least {
 public:
  // With 8 significant bits each, two numbers whose exponents add up to -112 or more multiply to a
  // multiple of 2^-126, and no sum of those is subnormal.
  bool may_underflow_with(const Least& other) const {
    const int own = exponent(), others = other.exponent();
    return smaller(own, others) < -126 || own + others < -112;
  }

  TP_INLINE void lower_to(Halves codes) {
    std::uint16_t seen = code();
    if (!any((I32)(codes < seen) != 0)) return;
    const std::uint16_t least = fold(codes, [](Halves a, Halves b) { return smaller(a, b); });
    while (least < seen && !__atomic_compare_exchange_n(&code_, &seen, least, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

  // Less one, so that zero wraps round to the top.
  static TP_INLINE Halves codes_of(Halves bits) { return bits + bits - 1; }

 private:
  std::uint16_t code() const { return __atomic_load_n(&code_, __ATOMIC_RELAXED); }
  int exponent() const { return ((code() + 1) >> 8) - 127; }

  std::uint16_t code_ = 0xffff;
};

// Reads bfloat16s, and reports the least of them when it ends.
class CheckedLoader {
 public:
  TP_INLINE explicit CheckedLoader(Least& least) : least_(least) {}
  TP_INLINE ~CheckedLoader() { least_.lower_to(codes_); }

  template <class Count>
  TP_INLINE Halves load(const BFloat16* from, Count count) {
    return checked(read<Halves>(from, count));
  }

  TP_INLINE Halves checked(Halves bits) {
    codes_ = smaller(codes_, Least::codes_of(bits));
    return bits;
  }

 private:
  Least& least_;
  Halves codes_ = ~Halves{};
};

// Turns `width` dense columns of `count` terms into rows of pairs that are `stride` apart, with
// zeros to the end of the last vector.
inline void pack_columns(float* to, Index stride, const BFloat16* from, Index step, Index count,
                         Index width, Least& least) {
  constexpr int N = kLanes<float>;
  CheckedLoader loader(least);
  for (Index column = 0; column < width; column += N) {
    const auto pack = [&](auto present) TP_LAMBDA {
      each_vector<std::uint16_t>(count, [&](Index k, auto n) TP_LAMBDA {
        F32 square[N];
        TP_UNROLL for (int i = 0; i < N; ++i) {
          square[i] = i < present ? (F32)loader.load(from + (column + i) * step + k, n) : F32{};
        }
        transpose(square);
        TP_UNROLL for (int i = 0; i < N; ++i) {
          if (std::is_same_v<decltype(n), Full> || k + 2 * i < count)
            write(to + (k / 2 + i) * stride + column, square[i]);
        }
      });
    };
    column + N <= width ? pack(std::integral_constant<int, N>{}) : pack(width - column);
  }
}

}  // namespace tp::TP_ISA
#endif
