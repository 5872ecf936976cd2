// Rows of a matrix of stored blocks, as floats. A thread takes a run.
#include "bad_index.cuh"
#include "blocks.cuh"

namespace tp {

template <class F, int Format = kQ4K>
TP_DEVICE void expand_run(F (&weights)[kBlockRun], int64 format, const uint8* blocks,
                          const uint8* scales, const BlockMatrix& matrix, int64 row, int64 k) {
  if constexpr (Format < kE4m3) {
    if (format != Format) {
      return expand_run<F, Format + 1>(weights, format, blocks, scales, matrix, row, k);
    }
  }
  const Run run = run_at<Format>(blocks, scales, matrix, row, uint32(k));
#pragma unroll
  for (int j = 0; j < kBlockRun; ++j) weights[j] = weight_at<Format, F>(run, j);
}

template <class T, class F>
TP_DEVICE void store_run(T* row, const F (&weights)[kBlockRun], int64 k, int64 depth) {
#pragma unroll
  for (int at = 0; at < kBlockRun; at += 4) {
    store(row + k + at, make_pack<T, 4>([&](int j) { return convert<T>(weights[at + j]); }),
          live_places<4>(k + at, depth));
  }
}

// A bad index gives zeros.
template <class F>
__global__ void __launch_bounds__(kThreads)
    block_select(void* out, const void* indices, const uint8* blocks, const uint8* scales,
                 IndexChecker checker, BlockMatrix matrix, int64 format, int64 rows,
                 DTypeCode out_dtype, DTypeCode index_dtype, int64 count, Divisor runs,
                 StridedIndexer<1> indexer) {
  int64 n = thread_number();
  const int64 k = kBlockRun * runs.divmod(n);
  if (n >= count) return;
  const uint64 row = read_integer(indices, index_dtype, indexer.at(n).of[0]);
  F weights[kBlockRun] = {};
  if (checker.accepts(row, rows, is_signed(index_dtype))) {
    expand_run(weights, format, blocks, scales, matrix, row, k);
  }
  with_float(out_dtype, [&](auto type) {
    store_run(static_cast<decltype(type)*>(out) + n * matrix.depth, weights, k, matrix.depth);
  });
}

// `count` rows from `first` on, for cuBLAS to multiply.
template <class F>
__global__ void __launch_bounds__(kThreads)
    block_expand(F* out, const uint8* blocks, const uint8* scales, BlockMatrix matrix, int64 format,
                 int64 first, int64 count, Divisor runs) {
  int64 n = thread_number();
  const int64 k = kBlockRun * runs.divmod(n);
  if (n >= count) return;
  F weights[kBlockRun];
  expand_run(weights, format, blocks, scales, matrix, first + n, k);
  store_run(out + n * matrix.depth, weights, k, matrix.depth);
}

}  // namespace tp
