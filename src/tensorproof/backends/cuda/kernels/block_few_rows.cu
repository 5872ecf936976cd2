// Few rows times a matrix of stored blocks, which are read once and become floats in registers.
#include "blocks.cuh"

namespace tp {

constexpr int kBlockColumnsPerWarp = 4;

// A warp takes a few rows of the matrix, which are columns of the product, and each lane a run.
template <int Format, int Rows>
__global__ void __launch_bounds__(kDotThreads, Rows == 1 ? 2 * kFewBlocks : kFewBlocks)
    block_dot(void* out, const void* a, const uint8* blocks, const uint8* scales,
              const Group* groups, Product product, BlockMatrix matrix) {
  constexpr int C = kBlockColumnsPerWarp, kQuads = kBlockRun / 4, kChunk = kWarp * kBlockRun;
  __shared__ Pack<float, 4> staged[Rows][1][kQuads][kWarp];
  const ProductTile<Rows, C * kDotThreads / kWarp> tile(product, groups);
  const int lane = threadIdx.x % kWarp, column = threadIdx.x / kWarp * C;
  const int64 own_row = tile.first_column + column, top = tile.b ? tile.b / product.depth : 0;

  float sums[Rows][C] = {};
  for (int64 first = tile.start; first < tile.end; first += kChunk) {
    // A run outside the matrix reads the nearest one inside, and meets zeros or is never written.
    const int64 k = lesser(first + lane * kBlockRun, (tile.end - 1) / kBlockRun * kBlockRun);
    Run runs[C];
#pragma unroll
    for (int c = 0; c < C; ++c) {
      const int64 row = top + lesser(own_row + c, product.columns - 1);
      runs[c] = run_at<Format>(blocks, scales, matrix, row, uint32(k));
    }
    stage_rows(staged, a, product, tile, first);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float weights[4][C];
#pragma unroll
      for (int m = 0; m < 4 * C; ++m) {
        weights[m / C][m % C] = weight_at<Format, float>(runs[m % C], 4 * quad + m / C);
      }
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const Pack<float, 4> x = staged[row][0][quad][lane];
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
