// Fetching memory behind arithmetic.
#pragma once

#include "common.h"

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

}  // namespace tp::TP_ISA
