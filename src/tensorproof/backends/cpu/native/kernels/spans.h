// Elementwise ops on dense runs. `elementwise.cpp` brings every layout to this form.
#pragma once

#include "common.h"

namespace tp::TP_ISA {

// Bit k of `repeats` says that input k is one vector, to be used throughout. Only the float ops are
// ever given that.
using Span = void (*)(char* out, char* const* in, Index count, unsigned repeats);

// Each reads "op" and the dtypes from the request, and gives null for an op that it lacks.
Span find_span(const Request& request);
Span cast_span(const Request& request);
Span float_span(const Request& request);
Span integer_span(const Request& request);

}  // namespace tp::TP_ISA
