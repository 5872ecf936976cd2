// The packed matmul for two bfloat16 operands. If it meets elements too small for pairs,
// the whole product is redone by widening.
#include "matmul.h"
#include "pairs.h"

namespace tp::TP_ISA {

#if defined(__AVX512F__)
namespace {

constexpr int N = kLanes<float>;
constexpr Index kPanel = kTileColumns<float>;

// Each operand is dense one way or the other. A word holds two terms.
struct Pairs {
  static constexpr Index kTerms = 2;
  const Operand<float>&a, &b;
  const bool has_whole_words, rounds;
  Least &least_of_a, &least_of_b;

  bool left_is_ready() const { return has_whole_words; }
  bool has_given_up() const { return least_of_a.may_underflow_with(least_of_b); }
  bool rounds_results() const { return rounds; }

  template <class Visit>
  TP_INLINE void read_rows(char* from, Index height, Index count, Visit visit) const {
    CheckedLoader loader(least_of_a);
    for (Index row = 0; row < height; ++row) {
      const BFloat16* source = as<BFloat16>(from) + row * a.down;
      each_vector<std::uint16_t>(
          count, [&](Index at, auto n) TP_LAMBDA { visit(row, at, loader.load(source + at, n)); });
    }
  }

  void inspect_left(char* from, Index height, Index count) const {
    read_rows(from, height, count, [](Index, Index, Halves) TP_LAMBDA {});
  }

  void pack_left(float* to, Index stride, char* from, Index height, Index count) const {
    if (a.across != 1) {
      return transpose_rows(to, stride, {as<BFloat16>(from), a.across, 1}, count, height);
    }
    read_rows(from, height, count, [&](Index row, Index at, Halves terms) TP_LAMBDA {
      write(to + row * stride + at / 2, terms);
    });
  }

  void pack_right(float* to, char* from, Index count, Index width) const {
    const Matrix<BFloat16> source{as<BFloat16>(from), b.down, b.across};
    b.across == 1 ? interleave_rows(to, source, count, width)
                  : pack_columns(to, kPanel, source.data, b.across, count, width, least_of_b);
  }

  void pack_block(float* block, const Matmul<float>::Piece& piece, Index first, Index count) const {
    Packed<float>::pack_panels(*this, block, piece, first, count);
  }

  void interleave_rows(float* to, Matrix<BFloat16> from, Index count, Index width) const {
    CheckedLoader loader(least_of_b);
    for (Index k = 0; k < count; k += 2, to += kPanel) {
      each_vector<std::uint16_t>(width, [&](Index at, auto n) TP_LAMBDA {
        const Halves first = loader.load(from.at(k, at), n);
        const Halves second = k + 1 < count ? loader.load(from.at(k + 1, at), n) : Halves{};
        write(to + at, shuffle<Interleave<2 * N, 2 * N, false>>(first, second));
        write(to + at + N, shuffle<Interleave<2 * N, 2 * N, true>>(first, second));
      });
    }
  }

  // Each of `width` columns becomes a row of words.
  void transpose_rows(float* to, Index stride, Matrix<BFloat16> from, Index count,
                      Index width) const {
    CheckedLoader loader(least_of_a);
    for (Index k = 0; k < count; k += 2 * N) {
      for (Index column = 0; column < width; column += N) {
        const auto turn = [&](auto terms, auto present) TP_LAMBDA {
          const auto row = [&](int i) TP_LAMBDA {
            return i < terms ? zero_extended(read<Shorts>(from.at(k + i, column), present)) : U32{};
          };
          U32 square[N];
          TP_UNROLL for (int i = 0; i < N; ++i) square[i] =
              (U32)loader.checked((Halves)(row(2 * i) | row(2 * i + 1) << 16));
          transpose(square);
          TP_UNROLL for (int i = 0; i < N; ++i)
              write(to + (column + i) * stride + k / 2, square[i]);
        };
        if (k + 2 * N <= count && column + N <= width) {
          turn(std::integral_constant<int, 2 * N>{}, Full{});
        } else {
          turn(count - k, int(smaller<Index>(N, width - column)));
        }
      }
    }
  }

  static constexpr auto multiply = multiply_strip_by<DotOfPairs, float>;
};

struct PackedPairs : Packed<float> {
  const bool rounds;

  explicit PackedPairs(const Request& r)
      : Packed(r), rounds(r.dtype("c_dtype") == DType::BF16 && c.across == 1) {
    require_bfloat16_operands(r);
  }

  void run(char* const* data) const override {
    alignas(64) Least least[2];
    const bool has_whole_words = a.across == 1 && a.down % 2 == 0 && depth % 2 == 0;
    run_with(Pairs{a, b, has_whole_words, rounds, least[0], least[1]}, data);
    if (least[0].may_underflow_with(least[1])) Packed::run(data);
  }
};

}  // namespace

extern const KernelEntry matmul_pair_kernels[] = {{"matmul_bfloat16_pairs", plain<PackedPairs>},
                                                  {}};
#else
extern const KernelEntry matmul_pair_kernels[] = {{}};
#endif

}  // namespace tp::TP_ISA
