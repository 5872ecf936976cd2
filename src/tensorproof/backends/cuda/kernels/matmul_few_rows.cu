// Products with few rows, which run at the speed of reading b. That is read once and as it is
// stored, so 16-bit weights cost half. The rows of a, of any float dtype, wait in shared memory.
#include "matmul.cuh"

namespace tp {

template <class B, int Rows>
constexpr int kColumnsPerWarp = Rows < 4 || sizeof(B) == 8 ? 2 : 4;

// b is dense along the depth, as weights stored [N, K] are. A warp takes a few columns.
template <class B, int Rows>
__global__ void __launch_bounds__(kDotThreads, kFewBlocks)
    matmul_dot(void* out, const void* a, const B* b, const Group* groups, Product product) {
  using F = Wide<B>;
  constexpr int V = kPack<B>, C = kColumnsPerWarp<B, Rows>, kQuads = V / 4;
  constexpr int kPacksInFlight = sizeof(B) == 8 ? 2 : 4, kChunk = kPacksInFlight * kWarp * V;
  __shared__ Pack<F, 4> staged[Rows][kPacksInFlight][kQuads][kWarp];
  const ProductTile<Rows, C * kDotThreads / kWarp> tile(product, groups);
  const int lane = threadIdx.x % kWarp, column = threadIdx.x / kWarp * C;
  b += tile.b + (tile.first_column + column) * product.b.across;

  F sums[Rows][C] = {};
  for (int64 first = tile.start; first < tile.end; first += kChunk) {
    Pack<B> weights[kPacksInFlight][C];
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      const int64 k = first + (p * kWarp + lane) * V;
#pragma unroll
      for (int c = 0; c < C; ++c) {
        const bool exists = tile.first_column + column + c < product.columns;
        weights[p][c] =
            load<V>(b + c * product.b.across + k, exists ? live_places<V>(k, tile.end) : 0);
      }
    }
    stage_rows(staged, a, product, tile, first);
#pragma unroll
    for (int n = 0; n < kPacksInFlight * kQuads * Rows; ++n) {
      const int row = n % Rows, quad = n / Rows % kQuads, p = n / Rows / kQuads;
      const Pack<F, 4> x = staged[row][p][quad][lane];
#pragma unroll
      for (int m = 0; m < 4 * C; ++m) {
        const int c = m % C, j = m / C;
        sums[row][c] = math::fma(x[j], widen(weights[p][c][4 * quad + j]), sums[row][c]);
      }
    }
  }
  write_dots(out, product, tile, sums);
}

constexpr int kPacksAcross = 8;

// b is dense along its rows, as weights stored [K, N] are. A block takes a strip of eight packs,
// and its thread groups of eight take turns along the depth.
template <class B, int Rows>
__global__ void __launch_bounds__(kThreads)
    matmul_outer(void* out, const void* a, const B* b, const Group* groups, Product product) {
  using F = Wide<B>;
  constexpr int V = kPack<B>, kStrip = kPacksAcross * V, kWarps = kThreads / kWarp;
  constexpr int kQuads = sizeof(B) == 8 ? 1 : 2, kThreadGroups = kThreads / kPacksAcross;
  constexpr int kChunk = 4 * kQuads * kThreadGroups;
  __shared__ Pack<F, 4> staged[Rows][kChunk / 4];
  __shared__ F of_warp[kWarps][Rows][kStrip];
  const ProductTile<Rows, kStrip> tile(product, groups);
  const int group_size = threadIdx.x / kPacksAcross, column = threadIdx.x % kPacksAcross * V;
  const PackMask live = live_places<V>(tile.first_column + column, product.columns);
  b += tile.b + tile.first_column + column;

  F sums[Rows][V] = {};
  for (int64 first = tile.start; first < tile.end; first += kChunk) {
    Pack<B> weights[4 * kQuads];
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      const int64 k = first + group_size * 4 * kQuads + i;
      weights[i] = load<V>(b + k * product.b.down, k < tile.end ? live : 0);
    }
    __syncthreads();
#pragma unroll 1
    for (int n = threadIdx.x; n < Rows * kChunk / 4; n += kThreads) {
      const int row = n / (kChunk / 4), quad = n % (kChunk / 4);
      staged[row][quad] = read_a<F>(a, product, tile, row, first + 4 * quad);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kQuads * Rows; ++n) {
      const int row = n % Rows, quad = n / Rows;
      const Pack<F, 4> x = staged[row][group_size * kQuads + quad];
#pragma unroll
      for (int m = 0; m < 4 * V; ++m) {
        const int j = m % V, i = m / V;
        sums[row][j] = math::fma(x[i], widen(weights[4 * quad + i][j]), sums[row][j]);
      }
    }
  }

#pragma unroll
  for (int n = 0; n < Rows * V; ++n) {
    const F sum = reduce_lanes(sums[n / V][n % V], kPacksAcross, kWarp, Plus{});
    if (threadIdx.x % kWarp < kPacksAcross)
      of_warp[threadIdx.x / kWarp][n / V][column + n % V] = sum;
  }
  __syncthreads();
  // Found again, since the loop has no registers to spare for its place in c.
  const ProductTile<Rows, kStrip> results(product, groups);
  for (int n = threadIdx.x; n < Rows * kStrip; n += kThreads) {
    F sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][n / kStrip][n % kStrip];
    results.write(out, product, n / kStrip, n % kStrip, sum);
  }
}

}  // namespace tp
