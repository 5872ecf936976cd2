// One row of a by a matrix whose columns are one run of memory, as in a step of decoding.
#include "matmul.h"

namespace tp::TP_ISA {
namespace {

// All the time goes to reading b, and memory is fastest for several streams far apart. So the
// columns are cut into `kStreams` parts, and a task takes the same stretch of each.
template <class B>
struct OneRow : Matmul<float> {
  static constexpr int N = kLanes<float>, kStreams = 4;
  static constexpr Index kInLine = 64 / sizeof(B);
  const Index part = blocks_of(kStreams, columns);

  using Matmul::Matmul;

  // Lane s is the product with that column of part s, or with the last of all if there is none.
  TP_INLINE void multiply(const float* x, const B* matrix, Index column, float* sums) const {
    const Index count = depth;
    const B* runs[kStreams];
    TP_UNROLL for (int s = 0; s < kStreams; ++s) {
      runs[s] = matrix + smaller(s * part + column, columns - 1) * count;
    }
    F32 totals[(kStreams + N - 1) / N * N] = {};
    const auto add = [&](Index k, auto n) TP_LAMBDA {
      const F32 factors = read<F32>(x + k);
      TP_UNROLL for (int s = 0; s < kStreams; ++s) {
        totals[s] = multiply_add(factors, load(runs[s] + k, n), totals[s]);
      }
    };
    Index k = 0;
    for (; k + kInLine <= count; k += kInLine) {
      TP_UNROLL for (int s = 0; s < kStreams; ++s) fetch_ahead(runs[s] + k);
      TP_UNROLL for (int at = 0; at < kInLine; at += N) add(k + at, Full{});
    }
    each_vector<float>(count - k, [&](Index at, auto n) TP_LAMBDA { add(k + at, n); });
    TP_UNROLL for (int s = 0; s < kStreams; s += N) write(sums + s, fold_each(totals + s, Plus{}));
  }

  void run(char* const* data) const override {
    parallel_ranges(part, kStreams * (depth + 32.0), [&](Index begin, Index end) {
      const Index length = end - begin, padded_depth = rounded_up(depth, N);
      float* const x = as<float>(scratch((padded_depth + kStreams * length) * sizeof(float)));
      float* const results = x + padded_depth;
      a.pack_into(x, padded_depth, data[0], 1, depth);
      for (Index i = 0; i < length; ++i) {
        float sums[kStreams + N];
        multiply(x, as<B>(data[1]), begin + i, sums);
        TP_UNROLL for (int s = 0; s < kStreams; ++s) results[s * length + i] = sums[s];
      }
      for (Index first = begin, s = 0; s < kStreams && first < columns; first += part, ++s) {
        c.unpack_from(c.at(data[2], 0, first), results + s * length, 0, 1,
                      smaller(length, columns - first));
      }
    });
  }
};

Kernel* one_row(const Request& request) {
  const DType dtype = request.dtype("b_dtype");
  if (dtype == DType::F16) return new OneRow<Half>(request);
  if (dtype == DType::BF16) return new OneRow<BFloat16>(request);
  if (dtype == DType::F32) return new OneRow<float>(request);
  throw_unhandled(dtype);
}

}  // namespace

extern const KernelEntry matmul_one_row_kernels[] = {{"matmul_one_row", one_row}, {}};

}  // namespace tp::TP_ISA
