// Turns lists of tensors into pairs that can be updated in any order, or at once.
#pragma once

#include <algorithm>
#include <vector>

#include "python/call.h"

namespace pyrep {

// Checking a tensor's storage takes calls into Python. A plan that is used again skips them for
// each tensor that is still the same object, at the same address.
class EmaPlan {
 public:
  std::vector<EmaPair> pairs;
  int device = 0;

  // False unless all are plain, dense tensors on one device, with each pair laid out alike.
  bool read(const Kernels& kernels, PyObject* targets, PyObject* sources, PyObject* masters) {
    const Py_ssize_t count = PyList_GET_SIZE(targets);
    if (PyList_GET_SIZE(sources) != count || (masters && PyList_GET_SIZE(masters) != count)) return false;
    bool changed = Py_ssize_t(seen_.size()) != count;
    std::vector<Seen> now;
    now.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* master = masters && PyList_GET_ITEM(masters, i) != Py_None ? PyList_GET_ITEM(masters, i) : nullptr;
      now.push_back({{PyList_GET_ITEM(targets, i), PyList_GET_ITEM(sources, i), master}, {}});
      Seen& seen = now.back();
      if (!describe(kernels, seen, i == 0)) return false;
      if (i < Py_ssize_t(seen_.size()) && seen == seen_[i]) continue;
      changed = true;
      for (PyObject* object : seen.objects)
        if (object && !TensorView(object).is_backed()) return false;
    }
    if (changed) {
      pairs = independent_pairs(now);
      seen_ = std::move(now);
    }
    return true;
  }

 private:
  struct Seen {
    PyObject* objects[3];  // target, source and master; only ever compared
    EmaPair pair;

    bool same_memory(const Seen& other) const {
      return pair.target == other.pair.target && pair.source == other.pair.source && pair.size == other.pair.size &&
             pair.dtype == other.pair.dtype;
    }
    bool operator==(const Seen& other) const {
      return std::equal(objects, objects + 3, other.objects) && same_memory(other) && pair.master == other.pair.master;
    }
  };

  bool describe(const Kernels& kernels, Seen& seen, bool first) {
    for (PyObject* object : seen.objects)
      if (object && !Py_IS_TYPE(object, torch.tensor) && !Py_IS_TYPE(object, torch.parameter)) return false;
    try {
      const TensorView target(seen.objects[0]);
      if (first) device = target.device();
      const auto matches = [&](const TensorView& view, DType dtype) {
        return view.dtype() == dtype && view.is_on(kernels.cuda, device) && view.has_layout_of(target);
      };
      const TensorView source(seen.objects[1]);
      const DType dtype = target.dtype();
      seen.pair = {target.data(), source.data(), nullptr, target.size(), dtype};
      if (seen.objects[2]) {
        const TensorView master(seen.objects[2]);
        if (size_of(dtype) != 2 || !matches(master, DType::f32)) return false;
        seen.pair.master = static_cast<float*>(master.data());
      }
      return has_kernels(kernels, dtype) && target.is_dense() && target.is_on(kernels.cuda, device) &&
             matches(source, dtype);
    } catch (const PythonError&) {
      PyErr_Clear();  // sparse, meta and the like, which Python then explains
      return false;
    }
  }

  // Drops empty pairs and repeats, such as tied weights. Any other overlap has no single meaning.
  static std::vector<EmaPair> independent_pairs(const std::vector<Seen>& all) {
    struct Span {
      uintptr_t begin, end;
      size_t index;
      bool written;
    };
    std::vector<Span> spans;
    spans.reserve(3 * all.size());
    std::vector<bool> dropped(all.size());
    for (size_t i = 0; i < all.size(); ++i) {
      const EmaPair& pair = all[i].pair;
      const auto add = [&](const void* data, DType dtype, bool written) {
        const auto begin = reinterpret_cast<uintptr_t>(data);
        if (data) spans.push_back({begin, begin + pair.size * size_of(dtype), i, written});
      };
      dropped[i] = pair.size == 0 || pair.target == pair.source;
      if (dropped[i]) continue;
      add(pair.target, pair.dtype, true);
      add(pair.source, pair.dtype, false);
      add(pair.master, DType::f32, true);
    }
    std::stable_sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.begin < b.begin; });
    Span furthest{}, furthest_written{};
    for (const Span& span : spans) {
      if (dropped[span.index]) continue;
      const Span& earlier = span.written ? furthest : furthest_written;
      if (span.begin < earlier.end) {
        if (span.index == earlier.index || !all[span.index].same_memory(all[earlier.index]))
          throw std::invalid_argument(
              "pairs " + std::to_string(earlier.index) + " and " + std::to_string(span.index) +
              " overlap in memory: a target may not share memory with a source or another target");
        dropped[span.index] = true;
        continue;
      }
      if (span.end > furthest.end) furthest = span;
      if (span.written) furthest_written = span;
    }
    std::vector<EmaPair> kept;
    kept.reserve(all.size());
    for (size_t i = 0; i < all.size(); ++i)
      if (!dropped[i]) kept.push_back(all[i].pair);
    return kept;
  }

  std::vector<Seen> seen_;
};

}  // namespace pyrep
