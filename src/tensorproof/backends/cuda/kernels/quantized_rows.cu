// Rows of a quantized matrix as floats, and the rounding of activations to 8 bits.
#include "bad_index.cuh"
#include "matmul.cuh"
#include "operations.cuh"

namespace tp {

// `down` leads to the next row of each, and `across` to the next word or group.
struct QuantizedMatrix {
  int64 bits, group_shift, rows;
  Matrix codes, scales, biases;
};

// The four weights from `column` on. The product is rounded, and then the sum.
template <class F>
TP_DEVICE Pack<F, 4> weights_at(const uint32* codes, const void* scales, const void* biases,
                                const QuantizedMatrix& matrix, int64 row, int64 column) {
  const int bits = int(matrix.bits), zero = biases ? 0 : 1 << (bits - 1);
  const int64 bit = column * bits, group = column >> matrix.group_shift;
  const uint32 word = codes[row * matrix.codes.down + bit / 32 * matrix.codes.across] >> bit % 32;
  const auto of_group = [&](const void* base, const Matrix& layout) {
    return read_float<F>(base, layout.dtype, row * layout.down + group * layout.across);
  };
  const F scale = of_group(scales, matrix.scales);
  const F bias = biases ? of_group(biases, matrix.biases) : F(-0.0);  // which keeps a zero's sign
  return make_pack<F, 4>(
      [&](int j) { return scale * F(int(word >> j * bits & ((1 << bits) - 1)) - zero) + bias; });
}

// A thread for every four weights of the output. A bad index gives zeros.
template <class F>
__global__ void __launch_bounds__(kThreads)
    quantized_select(void* out, const void* indices, const uint32* codes, const void* scales,
                     const void* biases, IndexChecker checker, QuantizedMatrix matrix,
                     DTypeCode out_dtype, DTypeCode index_dtype, int64 count, Divisor quads,
                     StridedIndexer<1> indexer) {
  int64 n = thread_number();
  const int64 column = 4 * quads.divmod(n);
  if (n >= count) return;
  const uint64 row = read_integer(indices, index_dtype, indexer.at(n).of[0]);
  Pack<F, 4> weights{};
  if (checker.accepts(row, matrix.rows, is_signed(index_dtype))) {
    weights = weights_at<F>(codes, scales, biases, matrix, row, column);
  }
  with_float(out_dtype, [&](auto type) {
    using T = decltype(type);
    store(static_cast<T*>(out) + 4 * thread_number(),
          make_pack<T, 4>([&](int j) { return convert<T>(weights[j]); }), kAllLive<4>);
  });
}

// `count` rows from `first` on, for cuBLAS to multiply.
template <class F>
__global__ void __launch_bounds__(kThreads)
    quantized_expand(F* out, const uint32* codes, const void* scales, const void* biases,
                     QuantizedMatrix matrix, int64 first, int64 count, Divisor quads) {
  int64 n = thread_number();
  const int64 column = 4 * quads.divmod(n);
  if (n >= count) return;
  store(out + 4 * thread_number(), weights_at<F>(codes, scales, biases, matrix, first + n, column),
        kAllLive<4>);
}

// A thread takes four elements, and `threads_per_group` threads one quantization group.
template <class F>
__global__ void __launch_bounds__(kThreads)
    fake_quantize(F* out, const F* x, int64 size, int64 threads_per_group) {
  const int64 first = 4 * thread_number();
  const PackMask live = live_places<4>(first, size);
  const Pack<F, 4> values = load<4>(x + first, live);
  F peak = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) peak = Larger{}(peak, math::fabs(values[j]));
  const F step = reduce_lanes(peak, 1, int(threads_per_group), Larger{}) / 127;
  const auto rounded = [&](int j) {
    // A subnormal step is coarse, and can put the peak past the last level.
    return op::clip::of(math::rint(values[j] / (step == 0 ? 1 : step)), F(-127), F(127)) * step;
  };
  store(out + first, make_pack<F, 4>(rounded), live);
}

}  // namespace tp
