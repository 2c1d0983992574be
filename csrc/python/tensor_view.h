// Reads a torch tensor's address and layout through DLPack's C exchange table, which needs neither
// torch's headers nor a Python call. https://dmlc.github.io/dlpack/latest/c_api.html
#pragma once

#include <Python.h>

#include <stdexcept>

#include "common.h"

namespace pyrep {

// Thrown once Python's error indicator is set.
struct PythonError {};

// The two structs of DLPack 1.x that are needed, as its ABI lays them out.
struct DLTensor {
  void* data;
  int32_t device_type, device;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DLPackExchange {
  uint32_t major, minor;
  void *previous, *allocate, *managed_from_object, *managed_to_object;
  int (*view_of_object)(void* object, DLTensor* out);
};

constexpr int32_t kDLPackCpu = 1;
#ifdef PYREP_CUDA_SHIM
constexpr int32_t kDLPackCuda = kDLPackCpu;  // the test shim runs CUDA kernels on host memory
#else
constexpr int32_t kDLPackCuda = 2;
#endif

// Set when the module loads.
struct Torch {
  PyTypeObject *tensor, *parameter;
  const DLPackExchange* exchange;
  PyObject *untyped_storage, *nbytes, *storage_offset, *requires_grad, *new_empty_strided;  // attributes' names
  PyObject* is_neg;                                                                         // the method itself
};
inline Torch torch;

// Owns a new reference.
struct Owned {
  PyObject* object;
  explicit Owned(PyObject* result) : object(result) {
    if (!object) throw PythonError{};
  }
  Owned(const Owned&) = delete;
  ~Owned() { Py_DECREF(object); }
};

inline bool is_lazily_negated(PyObject* tensor) {
  return Owned(PyObject_CallOneArg(torch.is_neg, tensor)).object == Py_True;
}

inline bool is_plain(PyObject* object) { return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter; }

// False once the storage has been freed or shrunk, as FSDP does.
inline bool fits_its_storage(PyObject* tensor, const DLTensor& raw) {
  const auto call = [](PyObject* object, PyObject* method) {
    return PyLong_AsLongLong(Owned(PyObject_CallMethodNoArgs(object, method)).object);
  };
  int64_t last = call(tensor, torch.storage_offset);
  for (int d = 0; d < raw.ndim; ++d) {
    if (raw.shape[d] == 0) return true;
    last += (raw.shape[d] - 1) * raw.strides[d];
  }
  const Owned storage(PyObject_CallMethodNoArgs(tensor, torch.untyped_storage));
  return (last + 1) * (raw.bits / 8) <= call(storage.object, torch.nbytes);
}

// Valid while the tensor is alive and unchanged.
class TensorView {
 public:
  explicit TensorView(PyObject* object) : object_(object) {
    if (!PyObject_TypeCheck(object, torch.tensor)) throw std::invalid_argument("expected a tensor");
    if (torch.exchange->view_of_object(object, &raw_)) throw PythonError{};
    for (int d = 0; d < raw_.ndim; ++d) size_ *= raw_.shape[d];
  }

  void* data() const { return static_cast<char*>(raw_.data) + raw_.byte_offset; }
  int64_t size() const { return size_; }
  int64_t bytes() const { return size_ * size_of(dtype()); }
  int device() const { return raw_.device; }
  bool is_on(bool cuda, int device) const {
    return raw_.device_type == (cuda ? kDLPackCuda : kDLPackCpu) &&
           (raw_.device_type == kDLPackCpu || raw_.device == device);
  }

  int rank() const { return raw_.ndim; }
  int64_t shape(int dim) const {
    if (dim >= raw_.ndim) throw std::invalid_argument("a tensor has too few dimensions");
    return raw_.shape[dim];
  }

  // The stride along the dimension that is `back` from the end, as broadcasting has it.
  int64_t step_from_end(int back) const { return back < raw_.ndim ? raw_.strides[raw_.ndim - 1 - back] : 0; }

  DType dtype() const {
    constexpr int kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6;
    switch (raw_.code << 8 | raw_.bits) {
      case kFloat << 8 | 32: return DType::f32;
      case kBFloat << 8 | 16: return DType::bf16;
      case kFloat << 8 | 16: return DType::f16;
      case kFloat << 8 | 64: return DType::f64;
      case kInt << 8 | 64: return DType::i64;
      case kUnsigned << 8 | 8:
      case kBool << 8 | 8: return DType::byte;
      default: return DType::other;
    }
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int d = raw_.ndim - 1; d >= 0 && size_; expected *= raw_.shape[d--])
      if (raw_.shape[d] != 1 && raw_.strides[d] != expected) return false;
    return true;
  }

  // Contiguous in some order of its dimensions, such as channels last.
  bool is_dense() const {
    if (is_contiguous()) return true;
    for (int64_t expected = 1; expected < size_;) {
      int d = 0;
      while (d < raw_.ndim && (raw_.shape[d] == 1 || raw_.strides[d] != expected)) ++d;
      if (d == raw_.ndim) return false;
      expected *= raw_.shape[d];
    }
    return true;
  }

  bool has_layout_of(const TensorView& other) const {
    if (raw_.ndim != other.raw_.ndim) return false;
    for (int d = 0; d < raw_.ndim; ++d)
      if (raw_.shape[d] != other.raw_.shape[d] || (raw_.shape[d] > 1 && raw_.strides[d] != other.raw_.strides[d]))
        return false;
    return true;
  }

  // Whether the values really are in memory, as they read. A lazy zero's or a lazy negation's are not.
  bool is_backed() const {
    return size_ == 0 || (raw_.data && !is_lazily_negated(object_) && fits_its_storage(object_, raw_));
  }

 private:
  PyObject* object_;
  DLTensor raw_;
  int64_t size_ = 1;
};

}  // namespace pyrep
