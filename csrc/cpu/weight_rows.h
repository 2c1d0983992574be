// Reads rows of a layer's weight, and writes their gradients, in the order in which the kernels use them.
#pragma once

#include "cpu/planes.h"

namespace pyrep::PYREP_ISA {

template <class Acc>
class WeightRows {
 public:
  WeightRows() = default;
  // Covers `inputs` columns, from `first_column`. A weight in planes must be covered whole.
  WeightRows(const Layer& layer, DType dtype, int64_t first_column, int64_t inputs, Arena& own)
      : layer_(&layer), dtype_(dtype), first_column_(first_column), inputs_(inputs) {
    has_planes_ = layer.planes > 1 && layer.planes < inputs;
    if (has_planes_) planes_ = own.take<Acc>(inputs + kLanes<Acc>);
  }

  void read(int64_t row, Acc* to) const {
    Tensor<Acc>{layer_->values.weight, dtype_}.read(offset(row), inputs_, has_planes_ ? planes_ : to);
    if (has_planes_) write_planes(planes_, inputs_ / layer_->planes, layer_->planes, to);
  }

  void prefetch(int64_t row) const { Tensor<Acc>{layer_->values.weight, dtype_}.prefetch(offset(row), inputs_); }

  // Up to a vector past the end of `from` is read.
  void write_gradient(int64_t row, const Acc* from) const {
    const Tensor<Acc> grad{layer_->grads.weight, dtype_};
    if (!has_planes_) return grad.write(offset(row), inputs_, from);
    grad.with_pointer(offset(row), [&](auto* to) { write_planes(from, layer_->planes, inputs_ / layer_->planes, to); });
  }

 private:
  int64_t offset(int64_t row) const { return row * layer_->inputs + first_column_; }

  const Layer* layer_ = nullptr;
  DType dtype_{};
  int64_t first_column_ = 0, inputs_ = 0;
  bool has_planes_ = false;
  Acc* planes_ = nullptr;
};

}  // namespace pyrep::PYREP_ISA
