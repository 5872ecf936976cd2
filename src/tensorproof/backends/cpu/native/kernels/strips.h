// The packed matmul's inner loops: a strip of rows passes over a block of panels, and meanwhile
// fetches what is needed next.
#pragma once

#include "lookahead.h"
#include "tiles.h"

namespace tp::TP_ISA {

// A tile advances its lookaheads once in this many words of the depth.
constexpr Index kTurnWords = kVectorBytes == 64 ? 16 : 64;

// c = a @ block, or c += it. The block's panels lie end to end, each `words` deep.
template <class A>
struct Strip {
  const A *a, *block;
  A* c;
  Index a_stride, c_stride, rows, columns, words;
  bool adds;
  // If there is one, it takes the results in place of c. Only a `Step` that `kRounds` can have one.
  BFloat16* rounded;
  Index rounded_stride;
  Lookahead next_a, next_b, next_c;
};

// The panels from column `begin` to `end`, which are whole or only one.
template <int Rows, int Vectors, class Step, class A>
TP_NOINLINE void multiply_tiles(Strip<A>& strip, Index begin, Index end) {
  constexpr Index kPanel = kTileColumns<A>;
  const Matrix<const A> a{strip.a, strip.a_stride, 1};
  const Index words = strip.words;
  for (Index column = begin; column < end; column += kPanel) {
    const A* const panel = strip.block + column * words;
    Tile<Rows, Vectors, A> tile;
    for (Index k = 0; k < words; k += kTurnWords) {
      strip.next_a.advance(), strip.next_b.advance(), strip.next_c.advance();
      tile.template add_products<Step>(a.from(0, k), panel + k * kPanel, kPanel,
                                       smaller(kTurnWords, words - k));
    }
    const Index columns = smaller(kPanel, end - column);
    if (strip.adds) tile.add(strip.c + column, strip.c_stride, columns);
    if constexpr (Step::kRounds) {
      if (strip.rounded) {
        Step::round(tile, strip.rounded + column, strip.rounded_stride, columns);
        continue;
      }
    }
    tile.write_to(strip.c + column, strip.c_stride, columns);
  }
}

template <class Step, class A>
void multiply_strip_by(Strip<A>& strip) {
  const Index whole = strip.columns - strip.columns % kTileColumns<A>;
  with_count<kTileRows>(strip.rows, [&](auto rows) {
    if (whole > 0) multiply_tiles<rows, kTileVectors, Step>(strip, 0, whole);
    if (whole == strip.columns) return;
    with_count<kTileVectors>(blocks_of(kLanes<A>, strip.columns - whole), [&](auto vectors) {
      multiply_tiles<decltype(rows)::value, vectors, Step>(strip, whole, strip.columns);
    });
  });
}

// The same by multiply-adds, compiled once for all its users.
template <class A>
void multiply_strip(Strip<A>& strip);

}  // namespace tp::TP_ISA
