// The Python face of `MappedBlock`.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include "mapping.h"

namespace nb = nanobind;

namespace tp {

void bind_mapping(nb::module_& module) {
  module.def("finish_copying", &finish_copying, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<MappedBlock>(module, "MappedBlock")
      .def(nb::init<std::size_t, std::int64_t>())
      .def(
          "array",
          [](MappedBlock& block) {
            return nb::ndarray<nb::numpy, std::uint8_t>(block.data, {block.bytes});
          },
          nb::rv_policy::reference_internal)
      .def(
          "map",
          [](MappedBlock& block, std::size_t start, std::size_t stop, int descriptor,
             std::int64_t offset) {
            const auto mapped = block.map({start, stop}, descriptor, offset);
            return std::pair(mapped.start, mapped.stop);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def("prefetch", &MappedBlock::prefetch)
      .def(
          "fetch",
          [](const MappedBlock& block, std::size_t start, std::size_t stop) {
            return block.fetch({start, stop});
          },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tp
