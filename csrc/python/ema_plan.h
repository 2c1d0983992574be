// Turns lists of tensors into pairs that can be updated in any order, or at once.
#pragma once

#include <algorithm>
#include <vector>

#include "python/call.h"

namespace pyrep {

// Checking storages and overlaps takes longer than updating small tensors. So a plan does that once,
// and from then on only takes tensors of the same sizes and dtypes at the same addresses.
class EmaPlan {
 public:
  // `same_objects` promises that the tensors will be the very same each time, not just other views.
  explicit EmaPlan(bool same_objects) : same_objects_(same_objects) {}

  std::vector<EmaPair> pairs;
  int device = 0;

  // False unless all are plain, dense tensors on one device, with each pair laid out alike.
  bool read(const Kernels& kernels, PyObject* targets, PyObject* sources, PyObject* masters) {
    const Py_ssize_t count = PyList_GET_SIZE(targets);
    if (PyList_GET_SIZE(sources) != count || (masters && PyList_GET_SIZE(masters) != count)) return false;
    const bool reused = !seen_.empty();
    if (reused && Py_ssize_t(seen_.size()) != count) return false;
    std::vector<EmaPair> all;
    all.reserve(reused ? 0 : count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* master = masters && PyList_GET_ITEM(masters, i) != Py_None ? PyList_GET_ITEM(masters, i) : nullptr;
      PyObject* const objects[] = {PyList_GET_ITEM(targets, i), PyList_GET_ITEM(sources, i), master};
      EmaPair pair;
      if (!describe(kernels, objects, i == 0, pair)) return false;
      if (reused && !(same_memory(pair, seen_[i]) && pair.master == seen_[i].master)) return false;
      if (reused && same_objects_) continue;
      for (PyObject* object : objects)
        if (object && (reused ? is_lazily_negated(object) : !TensorView(object).is_backed())) return false;
      if (!reused) all.push_back(pair);
    }
    if (!reused) {
      pairs = independent_pairs(all);
      seen_ = std::move(all);
    }
    return true;
  }

 private:
  static bool same_memory(const EmaPair& a, const EmaPair& b) {
    return a.target == b.target && a.source == b.source && a.size == b.size && a.dtype == b.dtype;
  }

  bool describe(const Kernels& kernels, PyObject* const (&objects)[3], bool first, EmaPair& pair) {
    for (PyObject* object : objects)
      if (object && !is_plain(object)) return false;
    try {
      const TensorView target(objects[0]);
      if (first) device = target.device();
      const auto matches = [&](const TensorView& view, DType dtype) {
        return view.dtype() == dtype && view.is_on(kernels.cuda, device) && view.has_layout_of(target);
      };
      const TensorView source(objects[1]);
      const DType dtype = target.dtype();
      pair = {target.data(), source.data(), nullptr, target.size(), dtype};
      if (objects[2]) {
        const TensorView master(objects[2]);
        if (size_of(dtype) != 2 || !matches(master, DType::f32)) return false;
        pair.master = static_cast<float*>(master.data());
      }
      return has_kernels(kernels, dtype) && target.is_dense() && target.is_on(kernels.cuda, device) &&
             matches(source, dtype);
    } catch (const PythonError&) {
      PyErr_Clear();  // sparse, meta and the like, which Python then explains
      return false;
    }
  }

  // Drops empty pairs and repeats, such as tied weights. Any other overlap has no single meaning.
  static std::vector<EmaPair> independent_pairs(const std::vector<EmaPair>& all) {
    struct Span {
      uintptr_t begin, end;
      size_t index;
      bool written;
    };
    std::vector<Span> spans;
    spans.reserve(3 * all.size());
    std::vector<bool> dropped(all.size());
    for (size_t i = 0; i < all.size(); ++i) {
      const EmaPair& pair = all[i];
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
        if (span.index == earlier.index || !same_memory(all[span.index], all[earlier.index]))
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
      if (!dropped[i]) kept.push_back(all[i]);
    return kept;
  }

  const bool same_objects_;
  std::vector<EmaPair> seen_;
};

}  // namespace pyrep
