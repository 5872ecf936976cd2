// Runs of neighbouring weights, from matrices that stay in a checkpoint's own bytes.
#pragma once

#include "matmul.cuh"

namespace tp {

// In the order of `FORMATS` in block_formats.py.
enum BlockFormat { kQ4K, kQ5K, kQ6K, kQ40, kQ50, kQ80, kMxfp4, kE2m1, kE4m3 };

// The smallest group, so that a run has one scale.
constexpr int kBlockRun = 16;
constexpr uint32 kEachByte = 0x01010101;

// Rows are dense, and their steps are in bytes.
struct BlockMatrix {
  int64 depth, down, scales_down, scale_count;
};

// A code in each byte. A weight is `scale * level + bias`.
struct Run {
  uint32 words[4];
  float scale, bias;
};

// Bytes at any address, read as whole words but for four at the two ends.
template <int Words>
TP_DEVICE void read_words(uint32 (&to)[Words], const uint8* at) {
  if (Pack<uint32, Words>::is_aligned(reinterpret_cast<const uint32*>(at))) {
    const auto whole = *reinterpret_cast<const Pack<uint32, Words>*>(at);
#pragma unroll
    for (int i = 0; i < Words; ++i) to[i] = whole.words[i];
    return;
  }
  const int skipped = int(uint64(at) % 4);
  const uint32* const first = reinterpret_cast<const uint32*>(at - skipped);
  uint32 held[Words + 1], ends = 0;
#pragma unroll
  for (int i = 1; i < Words; ++i) held[i] = first[i];
#pragma unroll
  for (int j = 0; j < 4; ++j)
    ends |= uint32(at[j + skipped < 4 ? j : 4 * (Words - 1) + j]) << 8 * j;
  held[0] = ends << 8 * skipped, held[Words] = uint32(uint64(ends) << 8 * skipped >> 32);
#pragma unroll
  for (int i = 0; i < Words; ++i)
    to[i] = uint32((uint64(held[i + 1]) << 32 | held[i]) >> 8 * skipped);
}

TP_DEVICE float half_of(uint32 bits) { return widen(float16{uint16(bits)}); }
TP_DEVICE float half_at(const uint8* at) { return half_of(at[0] | at[1] << 8); }

TP_DEVICE float e8m0(uint32 code) {
  return __uint_as_float(code == 0 ? 0x00400000 : code == 255 ? 0x7fc00000 : code << 23);
}

TP_DEVICE void read_nibbles(Run& run, const uint8* at, int half) {
  read_words(run.words, at);
#pragma unroll
  for (int i = 0; i < 4; ++i) run.words[i] = run.words[i] >> 4 * half & 15 * kEachByte;
}

// Puts the field `plane` of each of these bytes above the run's nibbles.
template <int Bits>
TP_DEVICE void top_up(Run& run, const uint8* at, int plane) {
  uint32 tops[4];
  read_words(tops, at);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    run.words[i] |= (tops[i] >> Bits * plane & ((1 << Bits) - 1) * kEachByte) << 4;
  }
}

// The run that begins at weight `k` of a row. float8 codes past the row's end are zeros.
template <int Format>
TP_DEVICE Run run_at(const uint8* blocks, const uint8* scales, const BlockMatrix& matrix, int64 row,
                     uint32 k) {
  const uint8* const own = blocks + row * matrix.down;
  const int half = k / 16 % 2, group = k / 32 % 8;
  Run run;
  run.bias = -0.0f;  // which keeps a zero's sign
  if constexpr (Format == kQ4K || Format == kQ5K) {
    constexpr int kNibblesAt = Format == kQ4K ? 16 : 48;
    const uint8* const block = own + k / 256 * (kNibblesAt + 128);
    uint32 head[4];
    read_words(head, block);
    read_nibbles(run, block + kNibblesAt + group / 2 * 32 + 16 * half, group % 2);
    if constexpr (Format == kQ5K) top_up<1>(run, block + 16 + 16 * half, group);
    const auto six_bits = [&](uint32 word, uint32 nibbles) {
      const uint32 byte = word >> group % 4 * 8;
      return float(group < 4 ? byte & 63 : (nibbles >> group % 4 * 8 & 15) | (byte >> 2 & 48));
    };
    run.scale = half_of(head[0]) * six_bits(head[1], head[3]);
    run.bias = -half_of(head[0] >> 16) * six_bits(head[2], head[3] >> 4);
  } else if constexpr (Format == kQ6K) {
    const uint8* const block = own + k / 256 * 210;
    read_nibbles(run, block + group / 4 * 64 + k % 64, group / 2 % 2);
    top_up<2>(run, block + 128 + group / 4 * 32 + k % 32, group % 4);
    run.scale = half_at(block + 208) * float(int8(block[192 + k / 16 % 16]));
  } else if constexpr (Format == kQ40) {
    const uint8* const block = own + k / 32 * 18;
    read_nibbles(run, block + 2, half);
    run.scale = half_at(block);
  } else if constexpr (Format == kQ80) {
    const uint8* const block = own + k / 32 * 34;
    read_words(run.words, block + 2 + 16 * half);
#pragma unroll
    for (int i = 0; i < 4; ++i) run.words[i] ^= 128 * kEachByte;
    run.scale = half_at(block);
  } else if constexpr (Format == kQ50) {
    const uint8* const block = own + k / 32 * 22;
    read_nibbles(run, block + 6, half);
    const uint32 fifths = block[2 + 2 * half] | block[3 + 2 * half] << 8;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run.words[i] |= (fifths >> 4 * i & 15) * 0x02040810 & 16 * kEachByte;
    run.scale = half_at(block);
  } else if constexpr (Format == kMxfp4) {
    const uint8* const block = own + k / 32 * 17;
    read_nibbles(run, block + 1, half);
    run.scale = e8m0(block[0]);
  } else if constexpr (Format == kE2m1) {
    uint32 pairs[2];
    read_words(pairs, own + k / 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32 four = pairs[i / 2] >> i % 2 * 16, apart = (four & 255) | (four << 8 & 0xff0000);
      run.words[i] = (apart | apart << 4) & 15 * kEachByte;
    }
    run.scale = e8m0(scales[row * matrix.scales_down + k / 32]);
  } else {
    const auto codes = load<kBlockRun>(own + k, live_places<kBlockRun>(k, matrix.depth));
#pragma unroll
    for (int i = 0; i < 4; ++i) run.words[i] = codes.words[i];
    const auto* const steps = reinterpret_cast<const float*>(scales + row * matrix.scales_down);
    run.scale = steps[matrix.scale_count == 1 ? 0 : k / 128];
  }
  return run;
}

// Each level is a code's bits under the right exponent, which spares a slow conversion.
template <int Format>
TP_DEVICE float level_at(const Run& run, int j) {
  const uint32 code = run.words[j / 4] >> j % 4 * 8 & 255;
  if constexpr (Format == kE4m3) {
    const float level = __uint_as_float((code & 127) << 20 | (code & 128) << 24) * 0x1p120f;
    return (code & 127) == 127 ? __uint_as_float(0x7fc00000) : level;
  } else if constexpr (Format == kMxfp4 || Format == kE2m1) {
    return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
  } else {
    constexpr float kZero = Format == kQ80   ? 128
                            : Format == kQ6K ? 32
                            : Format == kQ50 ? 16
                            : Format == kQ40 ? 8
                                             : 0;
    return __uint_as_float(code | 0x4b000000) - (0x1p23f + kZero);
  }
}

// Where there is a bias the product is exact, so one rounding gives what two would.
template <int Format, class F>
TP_DEVICE F weight_at(const Run& run, int j) {
  return math::fma(F(run.scale), F(level_at<Format>(run, j)), F(run.bias));
}

}  // namespace tp
