// Copies that are more than elementwise. T is the unsigned integer of the elements' size.
#include "bad_index.cuh"
#include "strided_indexing.cuh"

namespace tp {

constexpr int kTile = 64;

// The source is dense down its columns and the target along its rows. A tile is transposed in
// shared memory, so that both sides are coalesced.
template <class T>
__global__ void __launch_bounds__(kThreads)
    transpose(T* __restrict__ target, const T* __restrict__ source, int64 height, int64 width,
              int64 target_step, int64 source_step, Divisor tiles_down, Divisor tiles_across,
              StridedIndexer<2> batches) {
  // An odd number of words in a row keeps a column's elements in different banks.
  __shared__ T tile[kTile][kTile + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
  constexpr int kLines = kThreads / kTile;
  int64 n = blockIdx.x;
  const int64 left = tiles_across.divmod(n) * kTile, top = tiles_down.divmod(n) * kTile;
  const Offsets<2> at = batches.at(n);
  const int rows = int(lesser<int64>(kTile, height - top));
  const int columns = int(lesser<int64>(kTile, width - left));
  const int place = threadIdx.x % kTile, line = threadIdx.x / kTile;

  source += at.of[1] + left * source_step + top + place;
#pragma unroll
  for (int i = 0; i < kTile; i += kLines) {
    if (place < rows && line + i < columns)
      tile[line + i][place] = source[(line + i) * source_step];
  }
  __syncthreads();
  target += at.of[0] + top * target_step + left + place;
#pragma unroll
  for (int i = 0; i < kTile; i += kLines) {
    if (place < columns && line + i < rows)
      target[(line + i) * target_step] = tile[place][line + i];
  }
}

// The position is read on the device, so that one launch serves every step of decoding.
template <class T>
__global__ void __launch_bounds__(kThreads)
    write_at(T* target, const T* source, const void* position, IndexChecker checker,
             DTypeCode position_dtype, int64 places, int64 place_step, PackIndexer<2> indexer) {
  constexpr int V = kPack<T>;
  Offsets<2> at;
  if (const PackMask live = indexer.place<V>(at)) {
    const uint64 start = read_integer(position, position_dtype, 0);
    if (!checker.accepts(start, places, is_signed(position_dtype))) return;
    store(target + at.of[0] + int64(start) * place_step,
          load<V>(source + at.of[1], live, indexer.steps[1]), live, indexer.steps[0]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) iota(T* out, int64 length) {
  const int64 n = thread_number();
  if (n < length) out[n] = n;
}

}  // namespace tp
