// Few rows times a quantized matrix. The codes are read once and become floats in registers.
#include "matmul.cuh"

namespace tp {

// The smallest group, so that a run has one scale.
constexpr int kRunLength = 16;
constexpr int kRunsInFlight = 2, kCodedColumnsPerWarp = 4;

// Code `j` of a word, less `zero`. Under the right exponent, a code's bits are a float's units
// where they lie. That spares a conversion, which runs at an eighth of the rate of an addition.
template <int Bits>
TP_DEVICE float level_of(uint32 word, int j, float zero) {
  const int at = j * Bits % 16;
  const uint32 half = j * Bits < 16 ? word : word >> 16, power = uint32(127 + 23 - at) << 23;
  const uint32 field = half & ((1u << Bits) - 1) << at;
  return __uint_as_float(field | power) - (__uint_as_float(power) + zero);
}

// The codes, scales and biases are dense. A warp takes a few of their rows, which are columns of
// the product, and each lane a run.
template <int Bits, int Rows>
__global__ void __launch_bounds__(kDotThreads, Rows == 1 ? 2 * kFewBlocks : kFewBlocks)
    quantized_dot(void* out, const void* a, const uint32* codes, const void* scales,
                  const void* biases, const Group* groups, Product product, DTypeCode scale_dtype,
                  int64 group_shift) {
  constexpr int C = kCodedColumnsPerWarp, P = kRunsInFlight, kQuads = kRunLength / 4;
  constexpr int kPerWord = 32 / Bits, kWords = kRunLength / kPerWord;
  constexpr int kChunk = P * kWarp * kRunLength;
  __shared__ Pack<float, 4> staged[Rows][P][kQuads][kWarp];
  const ProductTile<Rows, C * kDotThreads / kWarp> tile(product, groups);
  const int lane = threadIdx.x % kWarp, column = threadIdx.x / kWarp * C;
  const int64 own_row = tile.first_column + column;
  const float zero = biases ? 0 : 1 << (Bits - 1);

  float sums[Rows][C] = {};
  for (int64 first = tile.start; first < tile.end; first += kChunk) {
    // A run outside the matrix reads the nearest one inside, and meets zeros or is never written.
    const auto place = [&](int n) {
      const int64 k = lesser(first + (n / C * kWarp + lane) * kRunLength, tile.end - kRunLength);
      return uint64(tile.b + lesser(own_row + n % C, product.columns - 1) * product.depth + k);
    };
    Pack<uint32, kWords> words[P][C];
#pragma unroll
    for (int n = 0; n < P * C; ++n) {
      words[n / C][n % C] = load<kWords>(codes + place(n) / kPerWord, kAllLive<kWords>);
    }
    float scale[P][C], bias[P][C];
    // One branch around all the loads, so that none waits for another.
    with_float(scale_dtype, [&](auto type) {
      using S = decltype(type);
      if constexpr (!kSame<S, double>) {
#pragma unroll
        for (int n = 0; n < P * C; ++n) {
          const uint64 group = place(n) >> int(group_shift);
          scale[n / C][n % C] = widen(static_cast<const S*>(scales)[group]);
          bias[n / C][n % C] = widen(biases ? static_cast<const S*>(biases)[group] : S{});
        }
      }
    });
    stage_rows(staged, a, product, tile, first);
#pragma unroll
    for (int n = 0; n < P * kQuads; ++n) {
      const int p = n / kQuads, quad = n % kQuads;
      float weights[4][C];
#pragma unroll
      for (int m = 0; m < 4 * C; ++m) {
        const int c = m % C, j = 4 * quad + m / C;
        const float level = level_of<Bits>(words[p][c][j / kPerWord], j % kPerWord, zero);
        weights[m / C][c] = math::fma(scale[p][c], level, bias[p][c]);
      }
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const Pack<float, 4> x = staged[row][p][quad][lane];
#pragma unroll
        for (int m = 0; m < 4 * C; ++m) {
          sums[row][m % C] = math::fma(x[m / C], weights[m / C][m % C], sums[row][m % C]);
        }
      }
    }
  }
  write_dots(out, product, tile, sums);
}

}  // namespace tp
