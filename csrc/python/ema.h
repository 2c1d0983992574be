// The momentum update, from lists of tensors to its argument struct.
#pragma once

#include "python/ema_plan.h"
#include "python/objects.h"

namespace pyrep::bound {

// Uses the first plan that fits. False, with nothing changed, if none does or one launch is not enough.
inline bool ema_update(const Kernels& kernels, int64_t context, const py::tuple& plans, const py::list& targets,
                       const py::list& sources, const std::optional<py::list>& masters, double decay,
                       Object device_decay) {
  const auto found = std::find_if(plans.begin(), plans.end(), [&](py::handle plan) {
    return plan.cast<EmaPlan&>().read(kernels, targets.ptr(), sources.ptr(), masters ? masters->ptr() : nullptr);
  });
  if (found == plans.end()) return false;
  const EmaPlan& plan = found->cast<EmaPlan&>();
  EmaUpdate op{plan.pairs.data(), int64_t(plan.pairs.size()), decay, nullptr};
  if (op.count && device_decay != Py_None)
    op.device_decay =
        static_cast<double*>(Call(kernels, context, targets[0].ptr()).in("decay", device_decay, DType::f64, {}));
  Call::run(kernels.ema_update, op, make_launch(kernels, context, plan.device));
  return true;
}

// Whether the dicts' values, in order, are still exactly these objects.
inline bool dicts_hold(const py::list& dicts, const py::list& values) {
  Py_ssize_t count = 0;
  for (const py::handle dict : dicts) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value); ++count)
      if (count == PyList_GET_SIZE(values.ptr()) || value != PyList_GET_ITEM(values.ptr(), count)) return false;
  }
  return count == PyList_GET_SIZE(values.ptr());
}

}  // namespace pyrep::bound
