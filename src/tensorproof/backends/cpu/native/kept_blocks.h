// The freed blocks that `memory.cpp` keeps for reuse, which are no concern of the kernels.
#pragma once

#include <cstddef>

namespace tp {

// Gives them back to the system.
void release_kept_blocks();

// Keeps so many bytes of freed blocks beyond the usual limit, until the next call.
void keep_extra_bytes(std::size_t bytes);

}  // namespace tp
