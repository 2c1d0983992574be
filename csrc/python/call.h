// The gate between tensors and pointers. Python has already explained bad arguments to the user.
// This checks every tensor again, against the size that the kernel will touch, so that not even a
// direct call to torch.ops can take a kernel out of bounds.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <initializer_list>
#include <string>

#include "kernels.h"
#include "python/tensor_view.h"

namespace pyrep {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool has_kernels(const Kernels& kernels, DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || (dtype == DType::f64 && !kernels.cuda);
}

// `context` is the thread count for the CPU, and the stream for CUDA.
inline Launch make_launch(const Kernels& kernels, int64_t context, int device) {
  if (kernels.cuda) return {0, device, reinterpret_cast<void*>(context)};
  return {int(context), 0, nullptr};
}

// Faulting in a fresh tensor 4 KiB at a time can cost more than filling it. NumPy does the same.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 4 << 20) return;
  const int64_t address = reinterpret_cast<intptr_t>(data), start = round_up(address, getpagesize());
  madvise(reinterpret_cast<void*>(start), address + bytes - start, MADV_HUGEPAGE);
#endif
}

class Call {
 public:
  using Shape = std::initializer_list<int64_t>;
  const TensorView lead;
  const DType dtype, accumulator;

  // The leading tensor sets the dtype and the device.
  Call(const Kernels& kernels, int64_t context, PyObject* leading)
      : lead(leading),
        dtype(lead.dtype()),
        accumulator(accumulator_of(dtype)),
        kernels_(kernels),
        launch_(make_launch(kernels, context, lead.device())) {
    require(has_kernels(kernels, dtype), "there is no kernel for this dtype");
  }

  void* in(const char* name, PyObject* object, DType wanted, Shape shape) const {
    const TensorView view(object);
    int64_t size = 1;
    bool fits = true;
    for (const int64_t length : shape) fits = fits && length >= 0 && !__builtin_mul_overflow(size, length, &size);
    return checked(name, view, wanted, fits && view.size() == size, view.is_contiguous());
  }

  // With any strides. A vector stands for every row.
  StridedMatrix matrix(const char* name, PyObject* object, int64_t rows, int64_t columns) const {
    const TensorView view(object);
    const bool fits = view.rank() == 1 ? view.shape(0) == columns
                                       : view.rank() == 2 && view.shape(0) == rows && view.shape(1) == columns;
    return {checked(name, view, dtype, fits, true), view.step_from_end(1), view.step_from_end(0)};
  }

  void* out(const char* name, PyObject* object, DType wanted, Shape shape) const {
    void* data = in(name, object, wanted, shape);
    if (!kernels_.cuda) advise_huge_pages(data, TensorView(object).bytes());
    return data;
  }

  void* optional_in(const char* name, PyObject* object, DType wanted, Shape shape) const {
    return object == Py_None ? nullptr : in(name, object, wanted, shape);
  }
  void* optional_out(const char* name, PyObject* object, DType wanted, Shape shape) const {
    return object == Py_None ? nullptr : out(name, object, wanted, shape);
  }

  template <class Args>
  void run(void (*kernel)(const Args&, const Launch&), const Args& args) const {
    run(kernel, args, launch_);
  }

  template <class Args>
  static void run(void (*kernel)(const Args&, const Launch&), const Args& args, const Launch& launch) {
    require(kernel, "this backend has no such kernel");
    const struct WithoutGil {
      PyThreadState* state = PyEval_SaveThread();
      ~WithoutGil() { PyEval_RestoreThread(state); }
    } released;
    kernel(args, launch);
  }

 private:
  void* checked(const char* name, const TensorView& view, DType wanted, bool fits, bool laid_out) const {
    const char* fault = !fits                                        ? " has the wrong size"
                        : view.dtype() != wanted                     ? " has the wrong dtype"
                        : !view.is_on(kernels_.cuda, launch_.device) ? " is on the wrong device"
                        : !laid_out                                  ? " is not contiguous"
                        : !view.is_backed() ? " has no memory behind it: was its storage freed?"
                                            : nullptr;
    if (fault) throw std::invalid_argument(name + std::string(fault));
    return view.data();
  }

  const Kernels& kernels_;
  const Launch launch_;
};

}  // namespace pyrep
