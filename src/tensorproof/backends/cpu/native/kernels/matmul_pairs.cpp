// bfloat16 products by AVX-512's instruction for pairs of them, which doubles the rate on AMD.
//
// That instruction flushes subnormals, which the contract forbids. So packing watches for operands
// small enough to make one, and if it meets any the whole product is redone by widening.
#include "matmul.h"

namespace tp::TP_ISA {

#if defined(__AVX512F__)
namespace {

using Halves = Vec<std::uint16_t>;
constexpr int N = kLanes<float>;
constexpr Index kPanel = kTileColumns<float>;

// The bits of 2^-56. With 8 significant bits each, two such multiply to a multiple of 2^-126, and
// no sum of those is subnormal.
constexpr std::uint16_t kSmallestSafe = (127 - 56) << 7;

struct DotOfPairs {
  // In assembly, so that neither the build nor the compiler needs to know the extension.
  TP_INLINE F32 operator()(F32 a, F32 b, F32 total) const {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }
};

// Reads bfloat16s, and reports when it ends if one was too small.
class CheckedLoader {
 public:
  explicit CheckedLoader(bool* may_underflow) : may_underflow_(may_underflow) {}
  ~CheckedLoader() {
    const bool too_small = any((I32)(least_ < kSmallestSafe - 1) != 0);
    if (too_small) __atomic_store_n(may_underflow_, true, __ATOMIC_RELAXED);
  }

  template <class Count>
  TP_INLINE Halves load(const BFloat16* from, Count count) {
    const Halves bits = read<Halves>(from, count);
    // Less one, so that zero wraps round to the top.
    least_ = smaller(least_, (bits & 0x7fff) - 1);
    return bits;
  }

 private:
  bool* const may_underflow_;
  Halves least_ = ~Halves{};
};

// The rows of a are dense, and b is dense one way or the other. A word holds two terms.
struct Pairs {
  static constexpr Index kTerms = 2;
  const Operand<float>&a, &b;
  bool* may_underflow;

  bool left_is_ready() const { return false; }
  bool has_given_up() const { return __atomic_load_n(may_underflow, __ATOMIC_RELAXED); }

  void pack_left(float* to, Index stride, char* from, Index height, Index count) const {
    CheckedLoader loader(may_underflow);
    for (Index row = 0; row < height; ++row) {
      const BFloat16* source = as<BFloat16>(from) + row * a.down;
      each_vector<std::uint16_t>(count, [&](Index at, auto n) TP_LAMBDA {
        prefetch(source + at, kTileRows * a.down * 2);
        write(to + row * stride + at / 2, loader.load(source + at, n));
      });
    }
  }

  void pack_right(float* to, char* from, Index count, Index width) const {
    const Matrix<BFloat16> source{as<BFloat16>(from), b.down, b.across};
    b.across == 1 ? interleave_rows(to, source, count, width)
                  : transpose_columns(to, source, count, width);
  }

  void pack_block(float* block, const Matmul<float>::Piece& piece, Index first, Index count) const {
    Packed<float>::pack_panels(*this, block, piece, first, count);
  }

  void interleave_rows(float* to, Matrix<BFloat16> from, Index count, Index width) const {
    CheckedLoader loader(may_underflow);
    for (Index k = 0; k < count; k += 2, to += kPanel) {
      each_vector<std::uint16_t>(width, [&](Index at, auto n) TP_LAMBDA {
        const Halves first = loader.load(from.at(k, at), n);
        const Halves second = k + 1 < count ? loader.load(from.at(k + 1, at), n) : Halves{};
        write(to + at, shuffle<Interleave<2 * N, 2 * N, false>>(first, second));
        write(to + at + N, shuffle<Interleave<2 * N, 2 * N, true>>(first, second));
      });
    }
  }

  void transpose_columns(float* to, Matrix<BFloat16> from, Index count, Index width) const {
    CheckedLoader loader(may_underflow);
    for (Index column = 0; column < width; column += N) {
      each_vector<std::uint16_t>(count, [&](Index k, auto n) TP_LAMBDA {
        F32 square[N];
        TP_UNROLL for (int i = 0; i < N; ++i) {
          square[i] = column + i < width ? (F32)loader.load(from.at(k, column + i), n) : F32{};
        }
        transpose(square);
        TP_UNROLL for (int i = 0; i < N; ++i) {
          if (std::is_same_v<decltype(n), Full> || k + 2 * i < count)
            write(to + (k / 2 + i) * kPanel + column, square[i]);
        }
      });
    }
  }

  static constexpr auto multiply = multiply_panel_by<DotOfPairs, float>;
};

struct PackedPairs : Packed<float> {
  explicit PackedPairs(const Request& r) : Packed(r) {
    if (r.dtype("a_dtype") != DType::BF16) throw_unhandled(r.dtype("a_dtype"));
    if (r.dtype("b_dtype") != DType::BF16) throw_unhandled(r.dtype("b_dtype"));
  }

  void run(char* const* data) const override {
    bool may_underflow = false;
    run_with(Pairs{a, b, &may_underflow}, data);
    if (may_underflow) Packed::run(data);
  }
};

}  // namespace

extern const KernelEntry matmul_pair_kernels[] = {{"matmul_bfloat16_pairs", plain<PackedPairs>},
                                                  {}};
#else
extern const KernelEntry matmul_pair_kernels[] = {{}};
#endif

}  // namespace tp::TP_ISA
