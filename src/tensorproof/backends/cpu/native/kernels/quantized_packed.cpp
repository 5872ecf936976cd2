// Many rows of x: the packed matmul, whose panels are filled straight from the codes.
#include "matmul.h"
#include "quantized.h"

namespace tp::TP_ISA {
namespace {

template <int Bits>
struct PackedCodes : Packed<float> {
  using Dot = FloatDot<Bits>;
  const Quantized w;

  explicit PackedCodes(const Request& r) : Packed(r), w(r) {}

  struct Expanding : Widening {
    const Quantized& w;
    char* const* data;

    void pack_panel(float* panel, Index row, Index rows, Index first_word, Index words) const {
      // A block may begin and end inside groups.
      constexpr Index kMostGroups = kMostWords / 16 + 1;
      alignas(64) float scales[kMostGroups * kPanel], own_biases[kMostGroups * kPanel];
      const int shift = w.group_shift;
      const Index first_group = first_word >> shift;
      const Index groups = ((first_word + words - 1) >> shift) - first_group + 1;
      w.pack_scales(scales, w.scales_at(data[kScales], row, first_group), w.groups, groups, rows);
      if (w.has_biases) {
        w.pack_scales(own_biases, w.scales_at(data[kBiases], row, first_group), w.groups, groups,
                      rows);
      }
      const float* const biases = w.has_biases ? own_biases : scales;
      const float factor = w.offset_factor();
      const auto expand = [&](Index word, Index column, U32 codes) TP_LAMBDA {
        const Index at = (((first_word + word) >> shift) - first_group) * kPanel + column;
        const F32 scale = read<F32>(scales + at), bias = read<F32>(biases + at) * factor;
        TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
          write(panel + (word * Dot::kPlanes + p) * kPanel + column,
                Dot::add((U32)bias, Dot::plane(codes, p), (U32)scale));
        }
      };
      each_word_across(as<Word>(data[kCodes]) + row * w.words + first_word, w.words, rows, words,
                       expand);
    }

    void pack_block(float* block, const Piece& piece, Index first, Index count) const {
      for (Index column = 0; column < piece.columns; column += kPanel) {
        pack_panel(block + column * count, piece.first_column + column,
                   smaller(kPanel, piece.columns - column), first / Dot::kCodesInWord,
                   count / Dot::kCodesInWord);
      }
    }
  };

  void run(char* const* data) const override { run_with(Expanding{{a, b}, w, data}, data); }
};

}  // namespace

Kernel* quantized_packed(const Request& request) {
  return request.integer("bits") == 4 ? plain<PackedCodes<4>>(request)
                                      : plain<PackedCodes<8>>(request);
}

}  // namespace tp::TP_ISA
