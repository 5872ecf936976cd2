// With few rows of x the time goes to reading the codes, so they are used as they lie: a lane sums
// the products of one word, and its group's scale is applied to that sum.
#include "quantized_activations.h"

namespace tp::TP_ISA {
namespace {

template <class Dot>
struct FewRows : Kernel {
  using X = Activations<Dot, true>;
  static constexpr int N = kWordLanes, kBandColumns = 16, kMostRows = kRegisters / 8;
  // The rows are one run of memory, which is fetched in its own order, this far ahead.
  static constexpr Index kAheadBytes = 2048;
  const Quantized w;
  const Index rows, columns;

  explicit FewRows(const Request& r)
      : w(r), rows(r.integer("rows")), columns(r.integer("columns")) {}

  // `kBandColumns` rows of the matrix, with their scales and any biases as floats.
  struct Band {
    const Word* codes;
    const float *scales, *biases;
  };

  // For each row of x and of the band, a vector whose lanes add up to their product.
  template <int Rows, int Columns>
  TP_NOINLINE void multiply(const X& x, Index row, const Band& band, F32* lanes) const {
    const Index words = w.words, groups = w.groups, x_stride = x.stride;
    const int shift = w.group_shift;
    const I32 group_of_lane = lane_numbers<I32>() >> shift;
    const Word *const first_record = x.row(row), *const sums = first_record + x.sums_at;
    const Index ahead = (Columns - 1) * words * sizeof(Word) + kAheadBytes;
    const Word* codes = band.codes;
    const float *scales = band.scales, *const biases = band.biases;
    for (Index column = 0; column < kBandColumns; column += Columns) {
      F32 totals[Rows][Columns] = {};
      // What lies past a row's last group is masked, since even zero times it could be NaN.
      if (biases) {
        each_vector<float>(groups, [&](Index g, auto n) TP_LAMBDA {
          TP_UNROLL for (int j = 0; j < Columns; ++j) {
            const F32 own = padded(read<F32>(biases + (column + j) * groups + g), n, F32{});
            TP_UNROLL for (int r = 0; r < Rows; ++r) {
              totals[r][j] = multiply_add(own, read<F32>(sums + r * x_stride + g), totals[r][j]);
            }
          }
        });
      }
      const Word* record = first_record;
      each_vector<Word>(words, [&](Index at, auto n) TP_LAMBDA {
        TP_UNROLL for (int line = 0; line < Columns * kVectorBytes; line += 64) {
          prefetch<false, 3>(codes + at * Columns, ahead + line);
        }
        U32 own[Columns], partials[Rows][Columns];
        TP_UNROLL for (int j = 0; j < Columns; ++j) {
          own[j] = read<U32>(codes + j * words + at, n);
          TP_UNROLL for (int r = 0; r < Rows; ++r) {
            partials[r][j] = read<U32>(record + r * x_stride + X::kStarts);
          }
        }
        TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
          TP_UNROLL for (int j = 0; j < Columns; ++j) {
            const U32 plane = Dot::plane(own[j], p);
            TP_UNROLL for (int r = 0; r < Rows; ++r) {
              const U32 factors = read<U32>(record + r * x_stride + p * N);
              partials[r][j] = Dot::add(partials[r][j], plane, factors);
            }
          }
        }
        TP_UNROLL for (int j = 0; j < Columns; ++j) {
          const float* const first = scales + (at >> shift) + j * groups;
          const F32 scale = padded(chosen(first, group_of_lane), n, F32{});
          TP_UNROLL for (int r = 0; r < Rows; ++r) {
            F32 sum = Dot::finished(partials[r][j]);
            if constexpr (X::kHasSteps) sum *= read<F32>(record + r * x_stride + X::kSteps);
            totals[r][j] = multiply_add(sum, scale, totals[r][j]);
          }
        }
        record += X::kRecord;
      });
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int j = 0; j < Columns; ++j) lanes[r * kBandColumns + column + j] =
            totals[r][j];
      }
      codes += Columns * words, scales += Columns * groups;
    }
  }

  // Writes `count` columns of the output.
  void multiply_band(const X& x, const Band& band, float* out, Index count) const {
    F32 lanes[kMostRows * kBandColumns];
    for (Index row = 0; row < rows; row += kMostRows) {
      const Index height = smaller<Index>(kMostRows, rows - row);
      with_count<kMostRows>(height, [&](auto tall) TP_LAMBDA {
        multiply<tall, tall == 1 ? 4 : 2>(x, row, band, lanes);
      });
      for (Index r = 0; r < height; ++r) {
        for (Index at = 0; at < count; at += N) {
          F32 square[N];
          TP_UNROLL for (int i = 0; i < N; ++i) square[i] = lanes[r * kBandColumns + at + i];
          const F32 results = fold_each(square, Plus{});
          float* const to = out + (row + r) * columns + at;
          at + N <= count ? write(to, results) : write(to, results, int(count - at));
        }
      }
    }
  }

  void run(char* const* data) const override {
    const X x(w, as<float>(data[kX]), rows);
    const Index scale_count = kBandColumns * w.groups + N, band_words = kBandColumns * w.words;
    const double cost = kBandColumns * w.depth * (rows + 1) / 4.0;
    parallel_ranges(blocks_of(kBandColumns, columns), cost, [&](Index begin, Index end) {
      float* const scales = as<float>(scratch((2 * scale_count + band_words) * sizeof(float)));
      float* const biases = w.has_biases ? scales + scale_count : nullptr;
      for (Index first = begin * kBandColumns; first < end * kBandColumns; first += kBandColumns) {
        const Index count = smaller<Index>(kBandColumns, columns - first);
        const Word* codes = as<Word>(data[kCodes]) + first * w.words;
        if (count < kBandColumns) {
          std::memset(scales, 0, (2 * scale_count + band_words) * sizeof(float));
          codes = static_cast<Word*>(
              std::memcpy(scales + 2 * scale_count, codes, count * w.words * sizeof(Word)));
        }
        w.widen(scales, w.scales_at(data[kScales], first), count * w.groups);
        if (biases) w.widen(biases, w.scales_at(data[kBiases], first), count * w.groups);
        multiply_band(x, {codes, scales, biases}, as<float>(data[kOut]) + first, count);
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
