// Views of NumPy arrays, taken again without working them out.
#pragma once

#include <nanobind/nanobind.h>

namespace tp {

void bind_views(nanobind::module_& module);

}  // namespace tp
