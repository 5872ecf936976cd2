// A few rows of a by a matrix whose columns are one run of memory, as in a step of decoding.
//
// A row's terms are grouped by the depth alone, so its result is the same among any other rows.
// Speculative decoding relies on that.
#include "matmul.h"

namespace tp::TP_ISA {
namespace {

// All the time goes to reading b, and memory is fastest for several streams far apart. So the
// columns are cut into `kStreams` parts, and a task takes the same stretch of each.
template <class B>
struct Decoding : Matmul<float> {
  static constexpr int N = kLanes<float>, kStreams = 4, kPassRows = kRegisters / 4 * 3 / kStreams;
  static constexpr Index kInLine = 64 / sizeof(B);
  const Index part = blocks_of(kStreams, columns), passes = blocks_of(kPassRows, rows);
  // The extra vector keeps the rows of x out of each other's cache sets.
  const Index x_stride = rounded_up(depth, N) + N;
  // A longer sum in each lane would lose more than the other kernels' do.
  const Index block_depth = even_blocks(depth, 8192, kInLine);

  using Matmul::Matmul;

  // The products of `Rows` rows of x with one column of each part, or with the last of all where a
  // part has none, over the block of the depth from `start` on. They lie `stride` apart, row by
  // row.
  template <int Rows>
  TP_NOINLINE void multiply(const float* x, const B* matrix, Index column, Index start, Index pass,
                            float* results, Index stride) const {
    const Index count = smaller(block_depth, depth - start), down = x_stride;
    const Index block_bytes = count * sizeof(B);
    const B* runs[kStreams];
    TP_UNROLL for (int s = 0; s < kStreams; ++s) {
      runs[s] = matrix + smaller(s * part + column, columns - 1) * depth + start;
    }
    F32 totals[(Rows * kStreams + N - 1) / N * N] = {};
    const auto add = [&](Index k, auto n) TP_LAMBDA {
      F32 factors[Rows];
      TP_UNROLL for (int r = 0; r < Rows; ++r) factors[r] = read<F32>(x + start + r * down + k);
      TP_UNROLL for (int s = 0; s < kStreams; ++s) {
        const F32 weights = load(runs[s] + k, n);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r * kStreams + s] = multiply_add(factors[r], weights, totals[r * kStreams + s]);
        }
      }
    };
    // Memory would idle during a later pass, so each fetches its share of the next block.
    Index k = 0, ahead = passes == 1 ? 1024 : block_bytes + block_bytes * pass / passes;
    for (const Index step = 64 / passes; k + kInLine <= count; k += kInLine, ahead += step) {
      TP_UNROLL for (int s = 0; s < kStreams; ++s) prefetch<false, 3>(runs[s], ahead);
      TP_UNROLL for (int at = 0; at < kInLine; at += N) add(k + at, Full{});
    }
    each_vector<float>(count - k, [&](Index at, auto n) TP_LAMBDA { add(k + at, n); });
    TP_UNROLL for (int first = 0; first < Rows * kStreams; first += N) {
      const F32 sums = fold_each(totals + first, Plus{});
      TP_UNROLL for (int i = 0; i < N; ++i) {
        if (first + i >= Rows * kStreams) break;
        float& result = results[(first + i) * stride];
        result = start == 0 ? sums[i] : result + sums[i];
      }
    }
  }

  void run(char* const* data) const override {
    const Block packed(rows * x_stride * sizeof(float));
    float* const x = as<float>(packed.data);
    a.pack_into(x, x_stride, data[0], rows, depth);
    const Index height = blocks_of(passes, rows);
    parallel_ranges(part, kStreams * (depth + 32.0), [&](Index begin, Index end) {
      const Index length = end - begin, row_step = kStreams * length;
      float* const results = as<float>(scratch((rows * row_step + N) * sizeof(float)));
      for (Index i = 0; i < length; ++i) {
        for (Index start = 0; start < depth; start += block_depth) {
          for (Index row = 0, pass = 0; row < rows; row += height, ++pass) {
            with_count<kPassRows>(smaller(height, rows - row), [&](auto tall) TP_LAMBDA {
              multiply<tall>(x + row * x_stride, as<B>(data[1]), begin + i, start, pass,
                             results + row * row_step + i, length);
            });
          }
        }
      }
      for (Index first = begin, s = 0; s < kStreams && first < columns; first += part, ++s) {
        c.unpack_from(c.at(data[2], 0, first), results + s * length, row_step, rows,
                      smaller(length, columns - first));
      }
    });
  }
};

Kernel* decoding(const Request& request) {
  const DType dtype = request.dtype("b_dtype");
  if (dtype == DType::F16) return new Decoding<Half>(request);
  if (dtype == DType::BF16) return new Decoding<BFloat16>(request);
  if (dtype == DType::F32) return new Decoding<float>(request);
  throw_unhandled(dtype);
}

}  // namespace

extern const KernelEntry matmul_decoding_kernels[] = {{"matmul_decoding", decoding}, {}};

}  // namespace tp::TP_ISA
