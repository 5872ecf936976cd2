#include "views.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <memory>
#include <vector>

namespace nb = nanobind;

namespace tp {
namespace {

struct View {
  nb::object dtype;
  std::vector<npy_intp> shape, strides;
  npy_intp offset;
  bool is_broadcast;
};

PyArrayObject* as_array(nb::handle object) {
  if (!PyArray_Check(object.ptr())) throw nb::type_error("expected a NumPy array");
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// Whether an array that is not empty has an element at this offset from its first, or around it.
bool spans(PyArrayObject* array, npy_intp offset) {
  npy_intp lowest = 0, highest = 0;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    const npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    (reach < 0 ? lowest : highest) += reach;
  }
  return lowest <= offset && offset <= highest;
}

// Written on Python's own interface, since a binding's dispatch would cost as much as the view.
PyObject* repeat(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 1 || count > 2 || !PyArray_Check(arguments[0])) {
    return PyErr_Format(PyExc_TypeError, "expected a NumPy array, and perhaps a shift");
  }
  const npy_intp shift = count == 2 ? PyLong_AsSsize_t(arguments[1]) : 0;
  if (shift == -1 && PyErr_Occurred()) return nullptr;
  const View& view = *static_cast<View*>(PyCapsule_GetPointer(capsule, nullptr));
  auto* source = reinterpret_cast<PyArrayObject*>(arguments[0]);
  PyObject* result = PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(view.dtype.inc_ref().ptr()),
      int(view.shape.size()), view.shape.data(), view.strides.data(),
      PyArray_BYTES(source) + view.offset + shift,
      view.is_broadcast ? 0 : PyArray_FLAGS(source) & NPY_ARRAY_WRITEABLE, nullptr);
  if (result == nullptr) return nullptr;
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(result), Py_NewRef(arguments[0])) < 0)
    Py_CLEAR(result);
  return result;
}

PyMethodDef repeat_method = {"repeat_view", PyCFunction(reinterpret_cast<void (*)()>(repeat)),
                             METH_FASTCALL, nullptr};

nb::object view_repeater(nb::handle source_object, nb::handle view_object) {
  PyArrayObject *source = as_array(source_object), *taken = as_array(view_object);
  const npy_intp offset = npy_intp(PyArray_DATA(taken)) - npy_intp(PyArray_DATA(source));
  // A copy cannot lie inside an array that is still alive.
  if (PyArray_SIZE(source) == 0 || PyArray_SIZE(taken) == 0 || !spans(source, offset))
    return nb::none();
  auto view = std::make_unique<View>();
  view->dtype = nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(taken)));
  view->offset = offset;
  for (int axis = 0; axis < PyArray_NDIM(taken); ++axis) {
    view->shape.push_back(PyArray_DIM(taken, axis));
    view->strides.push_back(PyArray_STRIDE(taken, axis));
    view->is_broadcast |= view->shape.back() > 1 && view->strides.back() == 0;
  }
  const nb::capsule held(view.get(), nullptr,
                         [](void* v) noexcept { delete static_cast<View*>(v); });
  view.release();
  nb::object function = nb::steal(PyCFunction_New(&repeat_method, held.ptr()));
  if (!function.is_valid()) throw nb::python_error();
  return function;
}

}  // namespace

void bind_views(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  module.def("view_repeater", &view_repeater);
}

}  // namespace tp
