// The larger and the smaller of two vectors, which are NaN if either operand is.
#pragma once

#include "vector.h"

namespace tp::TP_ISA {

template <class V>
TP_INLINE V maximum(V a, V b) {
  return a != a ? a : larger(a, b);
}
template <class V>
TP_INLINE V minimum(V a, V b) {
  return a != a ? a : smaller(a, b);
}

// GCC does not find these instructions.
#if defined(__x86_64__)
TP_INLINE F64 maximum(F64 a, F64 b) { return a != a ? a : (F64)TP_X86(max_pd)(a, b); }
TP_INLINE F64 minimum(F64 a, F64 b) { return a != a ? a : (F64)TP_X86(min_pd)(a, b); }
#endif

}  // namespace tp::TP_ISA
