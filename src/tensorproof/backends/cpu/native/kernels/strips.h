// The packed matmul's inner loops: a strip of rows passes over a block of panels, and meanwhile
// fetches what is needed next.
#pragma once

#include "tiles.h"

namespace tp::TP_ISA {

// Runs of memory that are fetched a few lines at a time. Many at once would fill the queue of
// misses, and stall the arithmetic that they are meant to hide behind.
class Lookahead {
 public:
  Lookahead() = default;

  // All of it is fetched within `turns` calls of `advance`.
  Lookahead(const void* data, Index runs, Index step, Index bytes, Index turns)
      : run_(std::uintptr_t(data)), step_(step), runs_(runs) {
    if (step == bytes) bytes *= runs, runs_ = runs > 0;
    bytes_ = bytes + ((run_ | step_) % 64 ? 63 : 0);
    // In floating point, which divides faster.
    pace_ = int(float(runs_ * blocks_of(64, bytes_)) / float(turns) + 0.999f);
  }

  TP_INLINE void advance() {
    for (int left = pace_; left > 0 && runs_ > 0; --left) {
      prefetch(reinterpret_cast<const void*>(run_), at_);
      if ((at_ += 64) >= bytes_) at_ = 0, run_ += step_, --runs_;
    }
  }

 private:
  std::uintptr_t run_ = 0;
  Index step_ = 0, runs_ = 0, bytes_ = 0, at_ = 0;
  int pace_ = 0;
};

// A tile advances its lookaheads once in this many words of the depth.
constexpr Index kTurnWords = 16;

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
