// How arguments arrive from pybind11.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>

#include "python/call.h"

namespace py = pybind11;

// Arguments pass through as borrowed pointers. Python's lists keep them alive for the call.
template <>
struct pybind11::detail::type_caster<PyObject> {
  static constexpr auto name = const_name("object");
  template <class>
  using cast_op_type = PyObject*;
  bool load(handle source, bool) {
    value = source.ptr();
    return true;
  }
  operator PyObject*() { return value; }
  PyObject* value = nullptr;
};

namespace pyrep::bound {

using Object = PyObject*;
template <int kCount>
using Objects = std::array<Object, kCount>;

}  // namespace pyrep::bound
