// Many rows of x as int8. A panel holds the planes of the codes with a row of the matrix in each
// lane, so a run of integer products ends in one multiplication by its two scales.
#include "matmul.h"
#include "quantized_activations.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kPanel = kTileColumns<float>;
// A panel of this depth and this many rows of x stay in the second-level cache.
constexpr Index kBlockDepth = 2048, kBlockRows = 48 * kTileRows;
// Tiles are compiled for even heights only.
constexpr int kRowUnit = 2;

// Keeps the compiler from regrouping a sum of integers, for which it has too few registers.
TP_INLINE void settle([[maybe_unused]] U32& partial) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(partial));
#endif
}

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
  };

  // Adds to `totals`, whose rows are a panel wide. A run is `Run` codes of one group.
  template <int Rows, int Run>
  TP_INLINE void tile(const X& x, Index row, const Panel& panel, float* totals) const {
    constexpr int N = kWordLanes, kWords = Run / Dot::kCodesInWord;
    const Index stride = x.stride, words = panel.words;
    const int shift = w.group_shift;
    const Word* const levels = x.row(row) + X::place_of(panel.first_word);
    const float* const steps =
        reinterpret_cast<const float*>(x.row(row) + x.steps_at) + (panel.first_word >> shift);
    const Word* right = panel.planes;
    for (Index word = 0; word < words; word += kWords) {
      const Word* const left = levels + X::place_of(word);
      U32 partials[Rows][kTileVectors] = {};
      TP_UNROLL for (int i = 0; i < kWords * Dot::kPlanes; ++i, right += kPanel) {
        U32 codes[kTileVectors];
        TP_UNROLL for (int v = 0; v < kTileVectors; ++v) codes[v] = read<U32>(right + v * N);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          const U32 factor =
              splat(left[r * stride + X::place_of(i / Dot::kPlanes) + i % Dot::kPlanes * N]);
          TP_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            partials[r][v] = Dot::add(partials[r][v], codes[v], factor);
            settle(partials[r][v]);
          }
        }
      }
      const Index g = word >> shift;
      F32 scales[kTileVectors];
      TP_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        scales[v] = read<F32>(panel.scales + g * kPanel + v * N);
      }
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        const F32 step = splat(steps[r * stride + g]);
        TP_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          float* const total = totals + r * kPanel + v * N;
          write(total,
                multiply_add(Dot::finished(partials[r][v]) * step, scales[v], read<F32>(total)));
        }
      }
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
        if (w.group == 16)
          return tile<units * kRowUnit, 16>(x, row + r, panel, totals + r * kPanel);
        tile<units * kRowUnit, 32>(x, row + r, panel, totals + r * kPanel);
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
                     panel.words, [to = panel.planes](Index word, Index lane, U32 codes) TP_LAMBDA {
                       TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
                         write(to + (word * Dot::kPlanes + p) * kPanel + lane,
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
