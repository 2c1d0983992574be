// A pass that has been checked and laid out once, to be launched again on other tensors of the same kind.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "python/objects.h"

namespace pyrep {

// Each visits every address that a pass reads or writes.
inline void for_each_address(Layer& layer, auto visit) {
  for (LayerTensors* each : {&layer.values, &layer.grads})
    visit(each->weight), visit(each->bias), visit(each->scale), visit(each->shift);
}
inline void for_each_address(EdgeMessages& op, auto visit) {
  visit(op.z), visit(op.mask), visit(op.kept_nodes), visit(op.out), visit(op.z_grad);
  for (int l = 0; l < op.layer_count; ++l) for_each_address(op.layers[l], visit), visit(op.kept_edges[l]);
}
inline void for_each_address(Conv2d& op, auto visit) {
  visit(op.x), visit(op.active), visit(op.out), visit(op.x_grad), for_each_address(op.layer, visit);
}

class Shortcut {
 public:
  // While one of these lives, its shortcut hears of this thread's launches.
  struct Listening {
    Shortcut* const outer = listener_;
    explicit Listening(Shortcut& shortcut) { listener_ = &shortcut; }
    ~Listening() { listener_ = outer; }
  };

  template <class Args>
  static void announce(void (*kernel)(const Args&, const Launch&), Args& op) {
    if (!listener_) return;
    ++listener_->launches_;
    for_each_address(op, [](const void* address) {
      if (address) listener_->heard_.push_back(address);
    });
    listener_->launch_ = [kernel, op](void* const* addresses, Workspace workspace, const Launch& launch) {
      Args again = op;
      again.workspace = workspace;
      for_each_address(again, [&]<class T>(T*& address) {
        if (address) address = static_cast<T*>(*addresses++);
      });
      Call::run(kernel, again, launch);
    };
  }

  // False unless there was one launch, which used each input and each result once, and nothing else. Any may be None.
  bool bind(const py::tuple& inputs, const py::list& results) {
    if (launches_ != 1) return false;
    for (const py::handle input : inputs)
      if (!bind(input, inputs_.emplace_back())) return false;
    for (const py::handle tensor : results) {
      Result& result = results_.emplace_back();
      if (!bind(tensor, result)) return false;
      if (tensor.is_none()) continue;
      result.shape = py::tuple(tensor.attr("shape"));
      result.strides = tensor.attr("stride")();
      if (result.dtype != inputs_[0].dtype) result.options["dtype"] = tensor.attr("dtype");
    }
    return inputs_[0].size && std::ranges::none_of(heard_, std::identity());
  }

  // The results. None, with nothing done, if an input's values are not in memory as the kernel would read them.
  py::object run(const py::tuple& inputs, int threads, Workspace workspace) const {
    if (inputs.size() != inputs_.size()) return py::none();
    std::vector<void*> addresses(heard_.size());
    for (size_t i = 0; i < inputs_.size(); ++i)
      if (!place(inputs[i], inputs_[i], addresses)) return py::none();
    const py::object allocate = inputs[0].attr(py::handle(torch.new_empty_strided));
    py::list results;
    for (const Result& result : results_) {
      const py::object tensor = result.size ? result.allocated(allocate) : py::none();
      if (!place(tensor, result, addresses)) return py::none();
      if (result.size) advise_huge_pages(addresses[result.slot], result.size * size_of(result.dtype));
      results.append(tensor);
    }
    launch_(addresses.data(), workspace, {threads, 0, nullptr});
    return results;
  }

 private:
  // A tensor, and which of the launch's addresses is its own. None has no size.
  struct Operand {
    size_t slot = 0;
    DType dtype{};
    int64_t size = 0;
    bool is_contiguous = false;
  };
  struct Result : Operand {
    py::object shape, strides;
    py::dict options;

    py::object allocated(py::handle allocate) const {
      PyObject* const arguments[] = {shape.ptr(), strides.ptr()};
      return py::reinterpret_borrow<py::object>(
          Owned(PyObject_VectorcallDict(allocate.ptr(), arguments, 2, options.ptr())).object);
    }
  };

  bool bind(py::handle tensor, Operand& operand) {
    if (tensor.is_none()) return true;
    const TensorView view(tensor.ptr());
    const auto slot = std::ranges::find(heard_, view.data());
    if (!view.data() || slot == heard_.end() || !view.size() || !view.is_dense()) return false;
    if (std::ranges::count(heard_, view.data()) > 1) return false;
    operand = {size_t(slot - heard_.begin()), view.dtype(), view.size(), view.is_contiguous()};
    *slot = nullptr;
    return true;
  }

  static bool place(py::handle tensor, const Operand& operand, std::vector<void*>& addresses) {
    if (tensor.is_none()) return !operand.size;
    const TensorView view(tensor.ptr());
    const bool is_alike = view.dtype() == operand.dtype && view.size() == operand.size && view.is_on(false, 0);
    const bool is_laid_out = operand.is_contiguous ? view.is_contiguous() : view.is_dense();
    if (!operand.size || !is_alike || !is_laid_out || !view.is_backed()) return false;
    addresses[operand.slot] = view.data();
    return true;
  }

  static inline thread_local Shortcut* listener_ = nullptr;
  int launches_ = 0;
  std::vector<const void*> heard_;  // each is cleared once a tensor has claimed it
  std::vector<Operand> inputs_;
  std::vector<Result> results_;
  std::function<void(void* const*, Workspace, const Launch&)> launch_;
};

}  // namespace pyrep
