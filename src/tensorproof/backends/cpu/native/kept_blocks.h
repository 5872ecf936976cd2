// The freed blocks that `memory.cpp` keeps for reuse, which are no concern of the kernels.
#pragma once

namespace tp {

// Gives them back to the system.
void release_kept_blocks();

}  // namespace tp
