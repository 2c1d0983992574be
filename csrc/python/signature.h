// Everything about a call's arguments except the tensors' values, as bytes.
#pragma once

#include <string>
#include <vector>

#include "python/tensor_view.h"

namespace pyrep {

class Signature {
 public:
  std::string bytes;
  bool wants_grad = false;

  Signature() { bytes.reserve(1024); }
  // Also covers strides and who wants a gradient, and takes only tensors on the CPU. It lists them.
  Signature(std::vector<PyObject*>& tensors, bool grad_enabled) : Signature() {
    tensors_ = &tensors;
    grad_enabled_ = grad_enabled;
  }

  // False for anything but plain dense tensors, numbers, strings and None, and lists and tuples of them.
  bool add(PyObject* object, int depth = 0) {
    PyTypeObject* const type = Py_TYPE(object);
    put(type);
    if (object == Py_None || type == &PyBool_Type) return put(object);
    if (is_plain(object)) return add_tensor(object);
    if (type == &PyFloat_Type) return put(PyFloat_AS_DOUBLE(object));
    if (type == &PyLong_Type) {
      int overflow;
      return put(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
    }
    if (type == &PyUnicode_Type) {
      Py_ssize_t size;
      const char* text = PyUnicode_AsUTF8AndSize(object, &size);
      return text ? put(size) && put(text, size) : give_up();
    }
    if (depth == kMostDepth || !(PyTuple_Check(object) || type == &PyList_Type)) return false;
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
    for (Py_ssize_t i = 0; i < size; ++i)
      if (!add(PySequence_Fast_GET_ITEM(object, i), depth + 1)) return false;
    return put(size);
  }

 private:
  static constexpr int kMostDepth = 4;  // a list may hold itself

  bool add_tensor(PyObject* object) {
    DLTensor raw;
    if (torch.exchange->view_of_object(object, &raw)) return give_up();  // sparse, nested, meta or wrapped
    const int32_t kind[] = {raw.device_type, raw.device, raw.code, raw.bits, raw.lanes, raw.ndim};
    put(kind);
    put(raw.shape, raw.ndim * sizeof *raw.shape);
    if (!tensors_) return fits_its_storage(object, raw);  // a shortcut checks this as it runs
    tensors_->push_back(object);
    const bool wants = grad_enabled_ && Owned(PyObject_GetAttr(object, torch.requires_grad)).object == Py_True;
    wants_grad |= wants;
    return raw.device_type == kDLPackCpu && put(wants) && put(raw.strides, raw.ndim * sizeof *raw.strides);
  }

  static bool give_up() {
    PyErr_Clear();
    return false;
  }

  bool put(const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return true;
  }
  template <class T>
  bool put(const T& value) {
    return put(&value, sizeof value);
  }

  std::vector<PyObject*>* tensors_ = nullptr;
  bool grad_enabled_ = false;
};

}  // namespace pyrep
