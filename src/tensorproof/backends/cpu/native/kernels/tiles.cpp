#include "tiles.h"

namespace tp::TP_ISA {

template <class A>
void multiply_panel(Matrix<A> a, Index rows, const A* panel, Index panel_stride, Index depth, A* c,
                    Index c_stride, Index columns, bool adds) {
  multiply_panel_by<MultiplyAdd>(a, rows, panel, panel_stride, depth, c, c_stride, columns, adds);
}

template <class A, class B>
void multiply_by_rows(const A* a, Index a_stride, Index rows, const B* b, Index b_stride,
                      Index columns, Index depth, A* c, Index c_stride, bool adds) {
  constexpr int kColumns = 4, kRows = kRegisters == 32 ? 4 : 3;
  const auto columns_from = [&](Index column, auto width) TP_LAMBDA {
    for (Index row = 0; row < rows; row += kRows) {
      // The first rows of a fetch the next rows of b while they work on these.
      const Index ahead = row == 0 ? larger<Index>(kColumns, 4096 / (depth * sizeof(B))) *
                                         b_stride * Index(sizeof(B))
                                   : 0;
      with_count<kRows>(rows - row, [&](auto height) TP_LAMBDA {
        dot_tile<height, decltype(width)::value>(
            a + row * a_stride, a_stride, b + column * b_stride, b_stride, depth,
            c + row * c_stride + column, c_stride, adds, ahead);
      });
    }
  };
  Index column = 0;
  for (; column + kColumns <= columns; column += kColumns) {
    columns_from(column, std::integral_constant<int, kColumns>{});
  }
  for (; column < columns; ++column) columns_from(column, std::integral_constant<int, 1>{});
}

template <class A, class B>
void multiply_by_columns(Matrix<A> a, Index rows, const B* b, Index b_stride, Index columns,
                         Index depth, A* c, Index c_stride, bool adds) {
  // As many rows of b at once as the hardware can follow as streams.
  constexpr Index kStreams = 16, kWidth = kTileColumns<A>;
  const Index whole = columns - columns % kWidth;
  for (Index k = 0; whole > 0 && k < depth; k += kStreams) {
    const Index count = smaller(kStreams, depth - k);
    const B* band = b + k * b_stride;
    for (Index column = 0; column < whole; column += kWidth) {
      for (Index row = 0; row < rows; row += kTileRows) {
        const Index ahead = row == 0 ? kStreams * b_stride * Index(sizeof(B)) : 0;
        with_count<kTileRows>(rows - row, [&](auto height) TP_LAMBDA {
          outer_tile<height, kTileVectors>(a.from(row, k), band + column, b_stride, count,
                                           c + row * c_stride + column, c_stride, kWidth,
                                           adds || k > 0, ahead);
        });
      }
    }
  }
  constexpr Index kEdgeDepth = 64;
  alignas(64) A edge[kEdgeDepth * kWidth];
  const Index rest = columns - whole, stride = rounded_up(rest, kLanes<A>);
  for (Index k = 0; rest > 0 && k < depth; k += kEdgeDepth) {
    const Index count = smaller(kEdgeDepth, depth - k);
    pack(edge, stride, Matrix<B>{const_cast<B*>(b) + k * b_stride + whole, b_stride, 1}, count,
         rest);
    multiply_panel(a.from(0, k), rows, edge, stride, count, c + whole, c_stride, rest,
                   adds || k > 0);
  }
}

#define TP_PANELS(A) \
  template void multiply_panel(Matrix<A>, Index, const A*, Index, Index, A*, Index, Index, bool);
#define TP_STREAMS(A, B)                                                                           \
  template void multiply_by_rows(const A*, Index, Index, const B*, Index, Index, Index, A*, Index, \
                                 bool);                                                            \
  template void multiply_by_columns(Matrix<A>, Index, const B*, Index, Index, Index, A*, Index,    \
                                    bool);

TP_PANELS(float)
TP_PANELS(double)
TP_STREAMS(float, Half)
TP_STREAMS(float, BFloat16)
TP_STREAMS(float, float)
TP_STREAMS(double, double)

}  // namespace tp::TP_ISA
