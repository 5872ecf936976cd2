// Ordering of keyed positions, which gains nothing from wider vectors.
#pragma once

#include "pool.h"

namespace tp {

constexpr Index kEntriesAtOnce = 1 << 20;

// One row is one task however long it is, so a pass over it polls for Ctrl-C. Static, so that
// each instruction set keeps its own copy.
template <class Body>
[[gnu::always_inline]] static inline void each_entry(Index count, Body body) {
  for (Index i = 0;; stop_if_asked()) {
    const Index end = count - i < kEntriesAtOnce ? count : i + kEntriesAtOnce;
    for (; i < end; ++i) body(i);
    if (i == count) return;
  }
}

// Smaller keys come first, and among equal keys smaller positions.
struct Ranked {
  std::uint64_t key;
  Index position;
};

// Both take entries in order of position, and as many temporary ones to work in.

// Leaves only the `k` that rank first, still in order of position, and returns the last of them in
// rank.
Ranked keep_first(Ranked* entries, Ranked* temporary, Index count, Index k);

// Returns whichever of the two arrays ends up with the result.
Ranked* sort_by_key(Ranked* entries, Ranked* temporary, Index count);

}  // namespace tp
