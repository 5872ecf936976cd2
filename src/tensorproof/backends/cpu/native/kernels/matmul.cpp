// The matmul kernels that every processor has.
#include "matmul.h"

namespace tp::TP_ISA {
namespace {

// With few rows the time goes to reading b, so it is used as it lies, and widened in registers.
// Its dense runs go either along the depth or along the columns.
template <class B, bool DenseInDepth>
struct FewRows : Matmul<Wide<B>> {
  using A = Wide<B>;
  using Base = Matmul<A>;
  using Base::a, Base::b, Base::c, Base::rows, Base::columns, Base::depth, Base::batches;
  using typename Base::Piece;

  const Index block_depth = even_blocks(depth, larger<Index>(1024, 8192 / rows), 16);

  explicit FewRows(const Request& r) : Base(r) {}

  void compute(const Piece& piece, A* area, Index width) const {
    const Index a_stride = block_depth + 16;
    A* const totals = c.is_ready() ? as<A>(piece.c) : area + rows * a_stride;
    const Index stride = c.is_ready() ? c.down : width;
    for (Index k = 0; k < depth; k += block_depth) {
      if (k > 0) stop_if_asked();
      const Index count = smaller(block_depth, depth - k);
      const B* right = as<B>(b.at(piece.b, k, 0));
      Matrix<A> left{as<A>(a.at(piece.a, 0, k)), a.down, 1};
      // A copy is aligned and spread over the cache's sets, which pays if it is read many times.
      if (!a.is_ready() || piece.columns > 16) {
        a.pack_into(area, a_stride, a.at(piece.a, 0, k), rows, count);
        left = {area, a_stride, 1};
      }
      if constexpr (DenseInDepth) {
        multiply_by_rows(left.data, left.down, rows, right, b.across, piece.columns, count, totals,
                         stride, k > 0);
      } else {
        multiply_by_columns(left, rows, right, b.down, piece.columns, count, totals, stride, k > 0);
      }
    }
    if (!c.is_ready()) c.unpack_from(piece.c, totals, stride, rows, piece.columns);
  }

  void run(char* const* data) const override {
    const Index wanted = blocks_of(batches.count, thread_count() * (DenseInDepth ? 4 : 1));
    const Index most = DenseInDepth ? 1024 : larger<Index>(512, 4096 / rows);
    const Index pieces = rounded_up(blocks_of(most, columns), wanted);
    const Index width = rounded_up(blocks_of(pieces, columns), DenseInDepth ? 16 : kTileColumns<A>);
    const double cost = (rows / 16.0 + 0.5) * smaller(width, columns) * depth + 256;
    this->each_piece(data, rows, width, cost, rows * (block_depth + 16 + width),
                     [&](const Piece& piece, A* area) { compute(piece, area, width); });
  }
};

// Products of a few terms in all, which take less time than finding a tile for them.
template <class A>
struct Tiny : Matmul<A> {
  using Base = Matmul<A>;
  using Base::Base, Base::a, Base::b, Base::c, Base::rows, Base::columns, Base::depth;

  void run(char* const* data) const override {
    parallel_rows<3>(this->batches, 8.0 * rows * columns * depth, [&](const auto& at, Index) {
      const Matrix<A> left{as<A>(data[0]) + at[0], a.down, a.across},
          right{as<A>(data[1]) + at[1], b.down, b.across},
          out{as<A>(data[2]) + at[2], c.down, c.across};
      for (Index row = 0; row < rows; ++row) {
        for (Index column = 0; column < columns; ++column) {
          A total = 0;
          TP_ROLLED for (Index k = 0; k < depth; ++k) total +=
              *left.at(row, k) * *right.at(k, column);
          *out.at(row, column) = total;
        }
      }
    });
  }
};

Kernel* tiny(const Request& request) {
  const DType dtype = request.dtype("dtype");
  if (dtype == DType::F32) return new Tiny<float>(request);
  if (dtype == DType::F64) return new Tiny<double>(request);
  throw_unhandled(dtype);
}

Kernel* packed(const Request& request) {
  const DType dtype = request.dtype("dtype");
  if (dtype == DType::F32) return new Packed<float>(request);
  if (dtype == DType::F64) return new Packed<double>(request);
  if (dtype == DType::I64 || dtype == DType::U64) return new Packed<std::uint64_t>(request);
  throw_unhandled(dtype);
}

template <bool DenseInDepth>
Kernel* few_rows(const Request& request) {
  return with_float(request.dtype("b_dtype"), [&](auto t) -> Kernel* {
    return new FewRows<decltype(t), DenseInDepth>(request);
  });
}

}  // namespace

extern const KernelEntry matmul_kernels[] = {{"matmul_packed", packed},
                                             {"matmul_tiny", tiny},
                                             {"matmul_few_rows_dot", few_rows<true>},
                                             {"matmul_few_rows_outer", few_rows<false>},
                                             {}};

}  // namespace tp::TP_ISA
