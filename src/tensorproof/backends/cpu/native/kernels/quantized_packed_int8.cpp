// Many rows of x as int8. A panel holds the planes of the codes with a row of the matrix in each
// lane, so a run of integer products ends in one multiplication by its two scales.
#include "matmul.h"
#include "quantized_activations.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kPanel = kTileColumns<float>;
// A panel of this depth and this many rows of x stay in the second-level cache.
constexpr Index kBlockDepth = 2048, kBlockRows = 48 * kTileRows;

template <class Dot>
struct PackedIntegers : Kernel {
  using X = Activations<Dot, false>;
  static constexpr Index kBlockWords = kBlockDepth / Dot::kCodesInWord;
  const Quantized w;
  const Index rows, columns;

  explicit PackedIntegers(const Request& r)
      : w(r), rows(r.integer("rows")), columns(r.integer("columns")) {}

  // A block of the depth, for `kPanel` rows of the matrix.
  struct Panel {
    Word* planes;
    float *scales, *biases;
    Index first_word, words;

    // Those of each `kCodePanel` columns lie together.
    TP_INLINE Word* planes_of(Index column) const {
      return planes + (column - column % kCodePanel) * words * Dot::kPlanes + column % kCodePanel;
    }
  };

  // Adds to `kCodePanel` columns of `totals`, whose rows are a panel wide. A run is `Run` codes of
  // one group.
  template <int Rows, int Run>
  TP_INLINE void tile(const X& x, Index row, const Panel& panel, Index column, float* out) const {
    constexpr int N = kWordLanes, V = kCodeVectors, kWords = Run / Dot::kCodesInWord;
    const Index stride = x.stride, words = panel.words;
    const int shift = w.group_shift;
    const Word* const levels = x.row(row) + X::place_of(panel.first_word);
    const float* const steps =
        reinterpret_cast<const float*>(x.row(row) + x.steps_at) + (panel.first_word >> shift);
    const Word* right = panel.planes_of(column);
    F32 totals[Rows][V];
    TP_UNROLL for (int i = 0; i < Rows * V; ++i) {
      totals[i / V][i % V] = read<F32>(out + i / V * kPanel + column + i % V * N);
    }
    for (Index word = 0; word < words; word += kWords) {
      const Word* left[Rows];
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        left[r] = levels + X::place_of(word) + r * stride;
        // Or the compiler keeps an offset for every word of every row, on the stack.
        asm("" : "+r"(left[r]));
      }
      U32 partials[Rows][V] = {};
      TP_UNROLL for (int i = 0; i < kWords * Dot::kPlanes; ++i, right += kCodePanel) {
        U32 codes[V];
        TP_UNROLL for (int v = 0; v < V; ++v) codes[v] = read<U32>(right + v * N);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          const U32 factor = splat(left[r][X::place_of(i / Dot::kPlanes) + i % Dot::kPlanes * N]);
          TP_UNROLL for (int v = 0; v < V; ++v) {
            partials[r][v] = Dot::add(partials[r][v], codes[v], factor);
            settle(partials[r][v]);
          }
        }
      }
      const Index g = word >> shift;
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        const F32 step = splat(steps[r * stride + g]);
        TP_UNROLL for (int v = 0; v < V; ++v) {
          const F32 scale = read<F32>(panel.scales + g * kPanel + column + v * N);
          totals[r][v] = multiply_add(Dot::finished(partials[r][v]) * step, scale, totals[r][v]);
        }
      }
    }
    TP_UNROLL for (int i = 0; i < Rows * V; ++i) {
      write(out + i / V * kPanel + column + i % V * N, totals[i / V][i % V]);
    }
  }

  void multiply(const X& x, Index row, Index height, const Panel& panel, float* totals) const {
    // The product of the groups' sums with the biases starts the totals.
    const Word* const sums = x.row(row) + x.sums_at + (panel.first_word >> w.group_shift);
    multiply_panel<float>({reinterpret_cast<float*>(const_cast<Word*>(sums)), x.stride, 1}, height,
                          panel.biases, kPanel, panel.words >> w.group_shift, totals, kPanel,
                          kPanel, panel.first_word > 0);
    for (Index r = 0; r < height; r += kTileRows) {
      with_count<kTileRows / kRowUnit>((height - r) / kRowUnit, [&](auto units) TP_NOINLINE {
        float* const out = totals + r * kPanel;
        TP_ROLLED for (Index column = 0; column < kPanel; column += kCodePanel) {
          w.group == 16 ? tile<units * kRowUnit, 16>(x, row + r, panel, column, out)
                        : tile<units * kRowUnit, 32>(x, row + r, panel, column, out);
        }
      });
    }
  }

  void fill(const Panel& panel, char* const* data, Index column, Index width) const {
    const Index first = panel.first_word >> w.group_shift, count = panel.words >> w.group_shift;
    w.pack_scales(panel.scales, w.scales_at(data[kScales], column, first), w.groups, count, width);
    if (w.has_biases) {
      w.pack_scales(panel.biases, w.scales_at(data[kBiases], column, first), w.groups, count,
                    width);
    }
    each_word_across(as<Word>(data[kCodes]) + column * w.words + panel.first_word, w.words, width,
                     panel.words, [panel](Index word, Index lane, U32 codes) TP_LAMBDA {
                       TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
                         write(panel.planes_of(lane) + (word * Dot::kPlanes + p) * kCodePanel,
                               Dot::plane(codes, p));
                       }
                     });
  }

  void run(char* const* data) const override {
    constexpr Index kPlaneSize = kBlockWords * Dot::kPlanes * kPanel;
    constexpr Index kScaleSize = kBlockDepth / 16 * kPanel;
    const X x(w, as<float>(data[kX]), rows, kRowUnit);
    const Index most = even_blocks(rows, kBlockRows, kTileRows),
                panels = blocks_of(kPanel, columns);
    const double cost = (most / 32.0 + 0.5) * kPanel * w.depth;
    parallel_ranges(blocks_of(most, rows) * panels, cost, [&](Index begin, Index end) {
      char* const area = scratch((kPlaneSize + 2 * kScaleSize + most * kPanel) * sizeof(Word));
      float *const scales = as<float>(area) + kPlaneSize, *const totals = scales + 2 * kScaleSize;
      for (Index i = begin; i < end; ++i) {
        const Index row = i / panels * most, height = smaller(most, rows - row);
        const Index column = i % panels * kPanel, width = smaller(kPanel, columns - column);
        for (Index word = 0; word < w.words; word += kBlockWords) {
          const Panel panel{as<Word>(area), scales, scales + w.has_biases * kScaleSize, word,
                            smaller(kBlockWords, w.words - word)};
          fill(panel, data, column, width);
          multiply(x, row, rounded_up(height, kRowUnit), panel, totals);
        }
        unpack(Matrix<float>{as<float>(data[kOut]) + row * columns + column, columns, 1}, totals,
               kPanel, height, width);
      }
    });
  }
};

}  // namespace

Kernel* quantized_packed_int8(const Request& request) {
  return with_integer_dot<PackedIntegers>(request);
}

}  // namespace tp::TP_ISA
