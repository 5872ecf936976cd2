// With few rows of x the time goes to reading the codes, so they are used as they lie: a lane sums
// the products of one word, and its group's scale is applied to that sum.
#include "quantized_activations.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kBlockColumns = 16, kAheadBytes = 2048;

// Lane i is `values[choice[i]]`. A group has two words or more, so lanes choose in pairs. Up to a
// vector of values is read.
TP_INLINE F32 chosen(const float* values, I32 choice) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((Integers)choice, read<F32>(values));
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)),
                              (Integers)choice);
#else
  return F32{values[0], values[0], values[choice[2]], values[choice[2]]};
#endif
}

template <class Dot>
struct FewRows : Kernel {
  using X = Activations<Dot>;
  static constexpr int kRows = 4;
  const Quantized w;
  const Index rows, columns;

  explicit FewRows(const Request& r)
      : w(r), rows(r.integer("rows")), columns(r.integer("columns")) {}

  // Some rows of the matrix, with their scales and biases as floats.
  struct Band {
    const Word* codes;
    const float *scales, *biases;
    Index count;
  };

  template <int Rows, int Columns>
  TP_INLINE void tile(const X& x, Index row, const Band& band, Index column, float* out) const {
    constexpr int N = kWordLanes, kFolds = (Rows * Columns + N - 1) / N;
    const Index words = w.words, groups = w.groups, x_stride = x.stride;
    const int shift = w.group_shift;
    const I32 group_of_lane = lane_numbers<I32>() >> shift;
    const Word* const planes = x.row(row);
    const float* const steps = reinterpret_cast<const float*>(planes + x.steps_at);
    const Word* const sums = planes + x.sums_at;
    // Past the last row of codes, that row is computed again.
    Index own[Columns];
    TP_UNROLL for (int j = 0; j < Columns; ++j) own[j] = smaller(column + j, band.count - 1);
    F32 totals[kFolds * N];
    TP_UNROLL for (int i = 0; i < kFolds * N; ++i) totals[i] = F32{};

    // What lies past a row's last group is masked, since even zero times it could be NaN.
    for (Index g = 0; g < groups; g += N) {
      const I32 present = lane_numbers<I32>() < int(smaller<Index>(groups - g, N));
      TP_UNROLL for (int j = 0; j < Columns; ++j) {
        const F32 biases = (F32)(read<I32>(band.biases + own[j] * groups + g) & present);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          F32& total = totals[r * Columns + j];
          total = multiply_add(biases, read<F32>(sums + r * x_stride + g), total);
        }
      }
    }
    each_vector<Word>(words, [&](Index at, auto n) TP_LAMBDA {
      U32 codes[Columns], partials[Rows][Columns] = {};
      TP_UNROLL for (int j = 0; j < Columns; ++j) {
        codes[j] = read<U32>(band.codes + own[j] * words + at, n);
      }
      // The rows are one run of memory, which is fetched in its own order.
      TP_UNROLL for (int line = 0; line < Columns * kVectorBytes; line += 64) {
        prefetch<false, 3>(band.codes + column * words + at * Columns, kAheadBytes + line);
      }
      TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
        TP_UNROLL for (int j = 0; j < Columns; ++j) {
          const U32 plane = Dot::plane(codes[j], p);
          TP_UNROLL for (int r = 0; r < Rows; ++r) {
            const U32 factors = read<U32>(planes + r * x_stride + at * Dot::kPlanes + p * N);
            partials[r][j] = Dot::add(partials[r][j], plane, factors);
          }
        }
      }
      const Index g = at >> shift;
      TP_UNROLL for (int j = 0; j < Columns; ++j) {
        const F32 scales =
            padded(chosen(band.scales + own[j] * groups + g, group_of_lane), n, F32{});
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          F32 sum = Dot::finished(partials[r][j]);
          if constexpr (X::kHasSteps) {
            sum *= padded(chosen(steps + r * x_stride + g, group_of_lane), n, F32{});
          }
          totals[r * Columns + j] = multiply_add(sum, scales, totals[r * Columns + j]);
        }
      }
    });

    float results[kFolds * N];
    TP_UNROLL for (int i = 0; i < kFolds; ++i) {
      write(results + i * N, fold_each(totals + i * N, Plus{}));
    }
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      TP_UNROLL for (int j = 0; j < Columns; ++j) {
        out[(row + r) * columns + own[j]] = results[r * Columns + j];
      }
    }
  }

  void multiply(const X& x, const Band& band, float* out) const {
    for (Index row = 0; row < rows; row += kRows) {
      with_count<kRows>(rows - row, [&](auto height) TP_NOINLINE {
        constexpr int kColumns = height == 1 ? 4 : 2;
        for (Index column = 0; column < band.count; column += kColumns) {
          tile<height, kColumns>(x, row, band, column, out);
        }
      });
    }
  }

  void run(char* const* data) const override {
    const X x(w, as<float>(data[kX]), rows);
    const Index room = kBlockColumns * w.groups + kWordLanes;
    const double cost = kBlockColumns * w.depth * (rows + 1) / 8.0;
    parallel_ranges(blocks_of(kBlockColumns, columns), cost, [&](Index begin, Index end) {
      float* const scales = as<float>(scratch(2 * room * sizeof(float)));
      float* const biases = w.has_biases ? scales + room : scales;
      for (Index first = begin * kBlockColumns; first < end * kBlockColumns;
           first += kBlockColumns) {
        const Index count = smaller(kBlockColumns, columns - first);
        w.widen(scales, w.scales_at(data[kScales], first), count * w.groups);
        if (w.has_biases) w.widen(biases, w.scales_at(data[kBiases], first), count * w.groups);
        multiply(x, {as<Word>(data[kCodes]) + first * w.words, scales, biases, count},
                 as<float>(data[kOut]) + first);
      }
    });
  }
};

}  // namespace

Kernel* quantized_few_rows(const Request& request) {
  if (request.has("activation_bits")) return with_integer_dot<FewRows>(request);
  return request.integer("bits") == 4 ? plain<FewRows<FloatDot<4>>>(request)
                                      : plain<FewRows<FloatDot<8>>>(request);
}

}  // namespace tp::TP_ISA
