// Taking apart the blocks of a band, for the formats whose codes are whole numbers.
//
// `decode(form, band, first, count, visit)` calls `visit(group, planes, scale, bias)` for each
// group among `count` weights from `first` on, in an order of its own. Byte b of plane p is the
// code of the group's weight 4p + b, which is `scale * (code - kZero) + bias`.
#pragma once

#include "blocks.h"

namespace tp::TP_ISA {

using Bytes = Vec<Byte>;
constexpr std::uint32_t kEachByte = 0x01010101, kNibbles = 15 * kEachByte;

// Sixteen bytes of each row of a band.
struct Piece {
  U32 words[4];

  TP_INLINE Piece(const Byte* from, Index down) {
    TP_UNROLL for (int i = 0; i < 4; ++i, from += down) {
      // Or the compiler keeps a pointer for every row, and has too few registers for them.
      asm("" : "+r"(from));
#if defined(__AVX2__)
      const auto two_rows = [&](const Byte* upper) TP_LAMBDA {
        return _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(upper)),
                                       read<__m128i>(upper + 4 * down), 1);
      };
#endif
#if defined(__AVX512F__)
      // By halves, since AMD takes two cycles for any step on a whole vector.
      words[i] = (U32)_mm512_inserti64x4(_mm512_castsi256_si512(two_rows(from)),
                                         two_rows(from + 8 * down), 1);
#elif defined(__AVX2__)
      words[i] = (U32)two_rows(from);
#else
      words[i] = read<U32>(from);
#endif
    }
    turn();
  }
  Piece() = default;

  // From a row in each 16 bytes to one in each lane.
  TP_INLINE void turn() {
    TP_UNROLL for (int round = 0; round < 2; ++round) {
      const U32 a = words[0], b = words[1], c = words[2], d = words[3];
      words[0] = shuffle<Interleave<kBand, 4, false>>(a, c);
      words[1] = shuffle<Interleave<kBand, 4, true>>(a, c);
      words[2] = shuffle<Interleave<kBand, 4, false>>(b, d);
      words[3] = shuffle<Interleave<kBand, 4, true>>(b, d);
    }
  }
  TP_INLINE U32 operator[](int i) const { return words[i]; }
};

// Thirty-two bytes of each row of a band.
struct WidePiece {
  Piece front, back;

#if defined(__AVX512F__)
  TP_INLINE WidePiece(const Byte* from, Index down) {
    TP_UNROLL for (int i = 0; i < 4; ++i, from += down) {
      asm("" : "+r"(from));
      const auto two_rows = [&](const Byte* upper) TP_LAMBDA {
        return _mm512_inserti64x4(_mm512_castsi256_si512(read<__m256i>(upper)),
                                  read<__m256i>(upper + 4 * down), 1);
      };
      const __m512i upper = two_rows(from), lower = two_rows(from + 8 * down);
      front.words[i] = (U32)_mm512_shuffle_i64x2(upper, lower, 0x88);
      back.words[i] = (U32)_mm512_shuffle_i64x2(upper, lower, 0xdd);
    }
    front.turn(), back.turn();
  }
#else
  TP_INLINE WidePiece(const Byte* from, Index down) : front(from, down), back(from + 16, down) {}
#endif
  TP_INLINE U32 operator[](int i) const { return i < 4 ? front[i] : back[i - 4]; }
};

TP_INLINE F32 low_half(U32 words) {
#if defined(__AVX512F__)
  return widened((Shorts)_mm512_cvtepi32_epi16((__m512i)words), Half{});
#else
  return widened(convert<std::uint16_t>(words), Half{});
#endif
}

#if defined(__AVX2__)
// Within each 16 bytes. A choice with its top bit set gives zero.
TP_INLINE U32 chosen_bytes(U32 bytes, U32 choices) {
  return (U32)TP_X86(shuffle_epi8)((Vec<long long>)bytes, (Vec<long long>)choices);
}
TP_INLINE U32 word_starts() { return lane_numbers<U32>() % 4 * 4; }
#endif

TP_INLINE I32 byte_of(U32 words, int byte) {
#if defined(__AVX2__)
  if (byte == 1 || byte == 2) return (I32)chosen_bytes(words, word_starts() + (0x80808000 + byte));
#endif
  return (I32)(byte == 3 ? words >> 24 : words >> 8 * byte & 255);
}

// `low` plus 16 in each byte where `bits` has the bit that `chosen` has.
TP_INLINE U32 with_fifths(U32 low, U32 bits, U32 chosen) {
#if defined(__AVX512F__)
  const __mmask64 is_set = _mm512_test_epi8_mask((__m512i)bits, (__m512i)chosen);
  return (U32)_mm512_mask_add_epi8((__m512i)low, is_set, (__m512i)low, _mm512_set1_epi8(16));
#else
  return low | ((U32)((Bytes)(bits & chosen) == (Bytes)chosen) & 16 * kEachByte);
#endif
}

// Left by `distance`, which may be negative.
TP_INLINE U32 moved(U32 words, int distance) {
  return distance < 0 ? words >> -distance : words << distance;
}

template <int Group, int MostCode, int Zero, bool HasBiases = false>
struct Codes {
  static constexpr int kGroup = Group, kPlanes = Group / 4, kMostCode = MostCode, kZero = Zero;
  static constexpr bool kHasBiases = HasBiases;
};

// Q4_K, and Q5_K, which has 32 bytes of fifth bits between the same scales and nibbles.
template <int Bits>
struct WithMinimums : Codes<32, (1 << Bits) - 1, 0, true> {
  static constexpr Index kNibblesAt = Bits == 4 ? 16 : 48, kBytes = kNibblesAt + 128;
  static constexpr Index kWeights = 256;

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes;
    for (Index block = first / 256, end = (first + count) / 256; block < end; ++block) {
      const Byte* const at = band.blocks + block * kBytes;
      const Piece head(at, down);
      const F32 unit = low_half(head[0]), bias_unit = -low_half(head[0] >> 16);
      F32 scales[8], biases[8];
      TP_UNROLL for (int half = 0; half < 2; ++half) {
        const auto six_bits = [&](U32 own, U32 nibbles) TP_LAMBDA {
          return half ? (nibbles & kNibbles) | (own >> 2 & 48 * kEachByte) : own & 63 * kEachByte;
        };
        const U32 factors = six_bits(head[1], head[3]), minimums = six_bits(head[2], head[3] >> 4);
        TP_UNROLL for (int b = 0; b < 4; ++b) {
          scales[4 * half + b] = convert<float>(byte_of(factors, b)) * unit;
          biases[4 * half + b] = convert<float>(byte_of(minimums, b)) * bias_unit;
        }
      }
      U32 fifths[8];
      if constexpr (Bits == 5) {
        const WidePiece bits(at + 16, down);
        TP_UNROLL for (int p = 0; p < 8; ++p) fifths[p] = bits[p];
      }
      TP_ROLLED for (int g = 0; g < 8; g += 2) {
        const WidePiece nibbles(at + kNibblesAt + 16 * g, down);
        const auto visit_half = [&](int half) TP_LAMBDA {
          U32 planes[8];
          TP_UNROLL for (int p = 0; p < 8; ++p) {
            planes[p] = nibbles[p] >> 4 * half & kNibbles;
            if constexpr (Bits == 5) {
              planes[p] = with_fifths(planes[p], fifths[p], splat(kEachByte << (g + half)));
            }
          }
          visit(8 * block + g + half, planes, scales[g + half], biases[g + half]);
        };
        visit_half(0), visit_half(1);
      }
    }
  }
};

struct SixBits : Codes<16, 63, 32> {
  static constexpr Index kBytes = 210, kWeights = 256;

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes;
    for (Index block = first / 256, end = (first + count) / 256; block < end; ++block) {
      const Byte* const at = band.blocks + block * kBytes;
      const Piece factors(at + 192, down);
      const F32 unit = low_half(Piece(at + 194, down)[3] >> 16);
      F32 scales[16];
      TP_UNROLL for (int g = 0; g < 16; ++g) {
        scales[g] = convert<float>((I32)(factors[g / 4] << (24 - g % 4 * 8)) >> 24) * unit;
      }
      TP_ROLLED for (int half = 0; half < 2; ++half) {
        const WidePiece tops(at + 128 + 32 * half, down);
        const auto visit_group = [&](const WidePiece& low, int quarter, int odd) TP_LAMBDA {
          U32 planes[4];
          TP_UNROLL for (int p = 0; p < 4; ++p) {
            planes[p] = (low[4 * odd + p] >> quarter / 2 * 4 & kNibbles) |
                        (moved(tops[4 * odd + p], 4 - 2 * quarter) & 48 * kEachByte);
          }
          const int g = 8 * half + 2 * quarter + odd;
          visit(16 * block | (g & 15), planes, scales[g], F32{});
        };
        TP_UNROLL for (int quarter = 0; quarter < 2; ++quarter) {
          const WidePiece low(at + 64 * half + 32 * quarter, down);
          visit_group(low, quarter, 0), visit_group(low, quarter + 2, 0);
          visit_group(low, quarter, 1), visit_group(low, quarter + 2, 1);
        }
      }
    }
  }
};

struct FourBits : Codes<32, 15, 8> {
  static constexpr Index kBytes = 18, kWeights = 32;

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes, end = (first + count) / 32;
    const auto visit_block = [&](Index g, U32 scale, auto word) TP_LAMBDA {
      U32 planes[8];
      TP_UNROLL for (int p = 0; p < 4; ++p) {
        const U32 pairs = word(p);
        planes[p] = pairs & kNibbles, planes[p + 4] = pairs >> 4 & kNibbles;
      }
      visit(g, planes, low_half(scale), F32{});
    };
    Index g = first / 32;
    // Two blocks are nine words, so four take five pieces where they would take eight one by one.
    for (; g + 4 <= end; g += 4) {
      const Byte* const at = band.blocks + g * kBytes;
      U32 words[18];
      const auto take = [&](int word) TP_LAMBDA {
        const WidePiece piece(at + 4 * word, down);
        TP_UNROLL for (int i = 0; i < 8; ++i) words[word + i] = piece[i];
      };
      const auto visit_even = [&](int block, const U32* own) TP_LAMBDA {
        visit_block(g + block, own[0],
                    [&](int p) TP_LAMBDA { return own[p] >> 16 | own[p + 1] << 16; });
      };
      const auto visit_odd = [&](int block, const U32* own) TP_LAMBDA {
        visit_block(g + block, own[0] >> 16, [&](int p) TP_LAMBDA { return own[p + 1]; });
      };
      take(0), visit_even(0, words);
      take(8), visit_odd(1, words + 4), visit_even(2, words + 9);
      const Piece last(at + 4 * 14, down);
      words[16] = last[2], words[17] = last[3], visit_odd(3, words + 13);
    }
    for (; g < end; ++g) {
      const Piece codes(band.blocks + g * kBytes + 2, down);
      visit_block(g, Piece(band.blocks + g * kBytes, down)[0],
                  [&](int p) TP_LAMBDA { return codes[p]; });
    }
  }
};

struct EightBits : Codes<32, 255, 128> {
  static constexpr Index kBytes = 34, kWeights = 32;

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes;
    for (Index g = first / 32, end = (first + count) / 32; g < end; ++g) {
      const Byte* const at = band.blocks + g * kBytes;
      const WidePiece codes(at + 2, down);
      U32 planes[8];
      TP_UNROLL for (int p = 0; p < 8; ++p) planes[p] = codes[p] ^ 128 * kEachByte;
      visit(g, planes, low_half(Piece(at, down)[0]), F32{});
    }
  }
};

struct FiveBits : Codes<32, 31, 16> {
  static constexpr Index kBytes = 22, kWeights = 32;

  // `low`, with bit b of one nibble of `bits` as the fifth bit of its byte b.
  static TP_INLINE U32 topped(U32 low, U32 bits, int nibble) {
#if defined(__AVX2__)
    const U32 repeated = chosen_bytes(bits, (word_starts() + nibble / 2) * kEachByte);
    return with_fifths(low, repeated, splat(0x08040201u << nibble % 2 * 4));
#else
    return low | ((bits >> 4 * nibble & 15) * 0x02040810 & 16 * kEachByte);
#endif
  }

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes;
    for (Index g = first / 32, end = (first + count) / 32; g < end; ++g) {
      const Byte* const at = band.blocks + g * kBytes;
      const Piece head(at, down), low(at + 6, down);
      U32 planes[8];
      TP_UNROLL for (int p = 0; p < 4; ++p) {
        planes[p] = topped(low[p] & kNibbles, head[0], 4 + p);
        planes[p + 4] = topped(low[p] >> 4 & kNibbles, head[1], p);
      }
      visit(g, planes, low_half(head[0]), F32{});
    }
  }
};

// Twice an e2m1 number is a whole one from -12 to 12.
struct Microscaled : Codes<32, 24, 12> {
  static TP_INLINE U32 codes_of(U32 nibbles) {
    alignas(16) static constexpr Byte kCodes[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                    12, 11, 10, 9,  8,  6,  4,  0};
#if defined(__AVX512F__)
    return chosen_bytes((U32)_mm512_broadcast_i32x4(read<__m128i>(kCodes)), nibbles);
#elif defined(__AVX2__)
    return chosen_bytes((U32)_mm256_broadcastsi128_si256(read<__m128i>(kCodes)), nibbles);
#elif defined(__aarch64__)
    return (U32)vqtbl1q_u8(vld1q_u8(kCodes), (uint8x16_t)nibbles);
#else
    // The steps between sizes double past 4, and again past 6.
    using Signed = Vec<std::int8_t>;
    const Signed codes = (Signed)nibbles, rank = codes & 7;
    const Signed size = rank + ((rank > 4) & (rank - 4)) + ((rank == 7) & 2);
    return (U32)(std::int8_t(kCodes[0]) + (codes > 7 ? -size : size));
#endif
  }

  // Half of the e8m0 number in the low byte.
  static TP_INLINE F32 scale_of(U32 words) {
    const F32 power = (F32)larger((I32)(words & 255) << 23, splat(0x00400000));
    // 255 is infinity here, which zero turns into the NaN that it stands for.
    return multiply_add(power, F32{}, power * 0.5f);
  }
};

struct Mxfp4 : Microscaled {
  static constexpr Index kBytes = 17, kWeights = 32;

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes;
    for (Index g = first / 32, end = (first + count) / 32; g < end; ++g) {
      const Byte* const at = band.blocks + g * kBytes;
      const Piece nibbles(at + 1, down);
      U32 planes[8];
      TP_UNROLL for (int p = 0; p < 8; ++p) {
        planes[p] = codes_of(nibbles[p % 4] >> p / 4 * 4 & kNibbles);
      }
      visit(g, planes, scale_of(Piece(at, down)[0]), F32{});
    }
  }
};

struct E2m1 : Microscaled {
  static constexpr Index kBytes = 16, kWeights = 32;

  // The four nibbles of a word's low or high half, each in a byte.
  static TP_INLINE U32 spread(U32 words, int half) {
#if defined(__AVX2__)
    const U32 pairs = chosen_bytes(words, (word_starts() + 2 * half) * 0x10001 + 0x80018000);
#else
    const U32 own = words >> 16 * half, pairs = (own & 255) | (own << 8 & 0xff0000);
#endif
    return (pairs | pairs << 4) & kNibbles;
  }

  template <class Visit>
  static TP_INLINE void decode(const BlockProduct& form, BlockRows band, Index first, Index count,
                               Visit visit) {
    const Index down = form.row_bytes, groups = form.scale_count;
    for (Index g = first / 32, end = (first + count) / 32; g < end;) {
      // The last piece of scales begins early, so as to end with its row.
      const Index start = larger<Index>(smaller(g, groups - 16), 0);
      const Byte* from = band.scales + start;
      Byte padded[kBand][16];
      if (groups < 16) {
        std::memset(padded, 0, sizeof padded);
        for (int i = 0; i < kBand; ++i) std::memcpy(padded[i], from + i * groups, groups);
      }
      const Piece scales(groups < 16 ? padded[0] : from, larger<Index>(groups, 16));
      TP_UNROLL for (int line = 0; line < 16 * kBand; line += 64) {
        prefetch(band.scales, (groups + g) * kBand + line);
      }
      for (const Index stop = smaller(start + 16, end); g < stop; ++g) {
        const Piece nibbles(band.blocks + g * kBytes, down);
        U32 planes[8];
        TP_UNROLL for (int p = 0; p < 8; ++p) planes[p] = codes_of(spread(nibbles[p / 2], p % 2));
        const unsigned place = unsigned(g - start);
        visit(g, planes, scale_of(scales[place / 4] >> place % 4 * 8), F32{});
      }
    }
  }
};

// Calls `visit` with a value of the format's type. e4m3 has kernels of its own.
template <class Visit>
auto with_codes(Format format, Visit visit) {
  switch (format) {
    case Format::Q4K: return visit(WithMinimums<4>{});
    case Format::Q5K: return visit(WithMinimums<5>{});
    case Format::Q6K: return visit(SixBits{});
    case Format::Q40: return visit(FourBits{});
    case Format::Q50: return visit(FiveBits{});
    case Format::Q80: return visit(EightBits{});
    case Format::Mxfp4: return visit(Mxfp4{});
    case Format::E2m1: return visit(E2m1{});
    case Format::E4m3: break;
  }
  throw_unhandled(DType::U8);
}

// Weight 4p + b of a group, less its scale and bias.
template <class F>
TP_INLINE F32 level_of(const U32* planes, int i) {
  // A byte's subtraction serves four weights, but then its sign must be extended.
  if constexpr (F::kZero == 0) return convert<float>(byte_of(planes[i / 4], i % 4));
  const U32 levels = (U32)((Bytes)planes[i / 4] - Byte(F::kZero));
  return convert<float>((I32)(levels << (24 - i % 4 * 8)) >> 24);
}

// A band is one run of memory. This fetches the next one in its own order, a share for each group.
// Zen 5 reads a sixth faster if that is into the first-level cache, even what will not stay there.
template <class F>
class NextBand {
 public:
  TP_INLINE NextBand(const BlockProduct& form, BlockRows band, Index first = 0)
      : band_(band.blocks), ahead_(kBand * form.row_bytes + first / F::kGroup * kShare) {}

  TP_INLINE void fetch_share() {
    // Each line is asked for twice, which gains up to a tenth: a busy core seems to drop requests.
    TP_UNROLL for (int lead = 0; lead <= 4096; lead += 4096) {
      TP_UNROLL for (int line = 0; line < kShare; line += 64)
          prefetch<false, 3>(band_, ahead_ + lead + line);
    }
    ahead_ += kShare;
  }

 private:
  static constexpr Index kShare = F::kBytes * kBand / (F::kWeights / F::kGroup);
  const Byte* const band_;
  Index ahead_;
};

}  // namespace tp::TP_ISA
