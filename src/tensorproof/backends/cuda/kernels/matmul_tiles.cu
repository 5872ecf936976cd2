// Any product, in any layout and without a copy: integers, and floats that neither cuBLAS nor the
// few-row kernels take. S is the accumulator, and the operands are converted as they are staged.
#include "matmul.cuh"

namespace tp {

constexpr int kSide = 64, kSlab = 16, kPerThread = 4;

// Stages a slab of `lines` rows of a, or columns of b, with zeros outside the matrix.
template <class S>
TP_DEVICE void stage_slab(S (&slab)[kSlab][kSide + 1], const void* base, DTypeCode dtype,
                          int64 corner, int64 line_step, int64 depth_step, int64 lines,
                          int64 depth) {
  for (int n = threadIdx.x; n < kSlab * kSide; n += kThreads) {
    const int k = depth_step == 1 ? n % kSlab : n / kSide;
    const int line = depth_step == 1 ? n / kSlab : n % kSide;
    const int64 at = corner + line * line_step + k * depth_step;
    if (line >= lines || k >= depth) {
      slab[k][line] = 0;
    } else if constexpr (kIsFloat<S>) {
      slab[k][line] = read_float<S>(base, dtype, at);
    } else {
      slab[k][line] = read_integer(base, dtype, at);
    }
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, kFewBlocks)
    matmul_tiles(void* out, const void* a, const void* b, const Group* groups, Product product) {
  constexpr int kSpan = kSide / kPerThread;
  __shared__ S left[kSlab][kSide + 1], right[kSlab][kSide + 1];
  const ProductTile<kSide, kSide> tile(product, groups);
  const int row = threadIdx.x / kSpan, column = threadIdx.x % kSpan;
  const bool has_work =
      tile.first_row + row < product.rows && tile.first_column + column < product.columns;
  const Matrix &of_a = product.a, &of_b = product.b;

  S sums[kPerThread * kPerThread] = {};
  for (int64 first = tile.start; first < tile.end; first += kSlab) {
    __syncthreads();
    stage_slab(left, a, of_a.dtype, tile.a + tile.first_row * of_a.down + first * of_a.across,
               of_a.down, of_a.across, product.rows - tile.first_row, tile.end - first);
    stage_slab(right, b, of_b.dtype, tile.b + tile.first_column * of_b.across + first * of_b.down,
               of_b.across, of_b.down, product.columns - tile.first_column, tile.end - first);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; has_work && k < kSlab; ++k) {
#pragma unroll
      for (int n = 0; n < kPerThread * kPerThread; ++n) {
        const S x = left[k][row + n / kPerThread * kSpan];
        const S y = right[k][column + n % kPerThread * kSpan];
        if constexpr (kIsFloat<S>) {
          sums[n] = math::fma(x, y, sums[n]);
        } else {
          sums[n] += x * y;
        }
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kPerThread * kPerThread; ++n) {
    tile.write(out, product, row + n / kPerThread * kSpan, column + n % kPerThread * kSpan,
               sums[n]);
  }
}

}  // namespace tp
