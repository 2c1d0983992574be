// A forward pass that has been checked and laid out once, to be launched again on other tensors of the same kind.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "python/call.h"

namespace pyrep {

// Each visits every address that a forward pass reads or writes.
inline void for_each_address(Layer& layer, auto visit) {
  visit(layer.values.weight), visit(layer.values.bias), visit(layer.values.scale), visit(layer.values.shift);
}
inline void for_each_address(EdgeMessages& op, auto visit) {
  visit(op.z), visit(op.mask), visit(op.kept_nodes), visit(op.out);
  for (int l = 0; l < op.layer_count; ++l) for_each_address(op.layers[l], visit), visit(op.kept_edges[l]);
}
inline void for_each_address(Conv2d& op, auto visit) {
  visit(op.x), visit(op.active), visit(op.out), for_each_address(op.layer, visit);
}

class Shortcut {
 public:
  using Inputs = std::span<PyObject* const>;

  // While one of these lives, its shortcut hears of this thread's launches.
  struct Listening {
    Shortcut* const outer = listener_;
    explicit Listening(Shortcut& shortcut) { listener_ = &shortcut; }
    ~Listening() { listener_ = outer; }
  };

  template <class Args>
  static void announce(void (*kernel)(const Args&, const Launch&), Args& op) {
    if (!listener_ || op.backward) return;
    ++listener_->launches_;
    for_each_address(op, [](const void* address) {
      if (address) listener_->slots_.push_back({address});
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

  // False unless there was one launch, which used each of a call's inputs and its result once, and nothing else.
  bool bind(Inputs inputs, PyObject* result) {
    if (launches_ != 1 || slots_.size() != inputs.size() + 1) return false;
    for (size_t place = 0; place < slots_.size(); ++place) {
      const TensorView view(place < inputs.size() ? inputs[place] : result);
      const auto holds = [&](const Slot& slot) { return slot.heard == view.data(); };
      const auto slot = std::ranges::find_if(slots_, holds);
      if (slot == slots_.end() || slot->size || !view.size() || !view.is_dense()) return false;
      *slot = {slot->heard, place, view.dtype(), view.size()};
    }
    return true;
  }

  // False, with nothing done, if a tensor's values are not in memory as the kernel would read them.
  bool run(Inputs inputs, PyObject* result, int threads, Workspace workspace) const {
    if (slots_.size() != inputs.size() + 1) return false;
    std::vector<void*> addresses(slots_.size());
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      const TensorView view(slot.place < inputs.size() ? inputs[slot.place] : result);
      const bool is_alike = view.dtype() == slot.dtype && view.size() == slot.size && view.is_on(false, 0);
      if (!is_alike || !view.is_dense() || !view.is_backed()) return false;
      if (slot.place == inputs.size()) advise_huge_pages(view.data(), view.bytes());
      addresses[i] = view.data();
    }
    launch_(addresses.data(), workspace, {threads, 0, nullptr});
    return true;
  }

 private:
  // One of the launch's addresses, and the tensor that it belongs to.
  struct Slot {
    const void* heard;
    size_t place = 0;  // among the inputs, or just past them for the result
    DType dtype{};
    int64_t size = 0;
  };

  static inline thread_local Shortcut* listener_ = nullptr;
  int launches_ = 0;
  std::vector<Slot> slots_;
  std::function<void(void* const*, Workspace, const Launch&)> launch_;
};

}  // namespace pyrep
