// Reads rows of a layer's weight, and writes their gradients, in the order in which the kernels use them.
#pragma once

#include "cpu/planes.h"

namespace pyrep::PYREP_ISA {

template <class Acc>
class WeightRows {
 public:
  WeightRows() = default;
  // Covers `inputs` columns, from `first_column`. A weight in planes must be covered whole.
  WeightRows(const Layer& layer, DType dtype, int64_t first_column, int64_t inputs)
      : layer_(&layer), dtype_(dtype), first_column_(first_column), inputs_(inputs) {
    has_planes_ = layer.planes > 1 && layer.planes < inputs;
  }

  // Up to a vector past the end of `to` is written.
  void read(int64_t row, Acc* to) const {
    const Tensor<Acc> weight{layer_->values.weight, dtype_};
    if (!has_planes_) return weight.read(offset(row), inputs_, to);
    weight.with_pointer(offset(row),
                        [&](const auto* from) { read_planes(from, layer_->planes, inputs_ / layer_->planes, to); });
  }

  // The weight itself, or no rows if it must be read into another type or order.
  Rows<Acc> in_place() const { return rows_of(layer_->values.weight); }
  Rows<Acc> gradient_in_place() const { return rows_of(layer_->grads.weight); }

  void prefetch(int64_t row) const { Tensor<Acc>{layer_->values.weight, dtype_}.prefetch(offset(row), inputs_); }

  // Up to a vector past the end of `from` is read.
  void write_gradient(int64_t row, const Acc* from) const {
    const Tensor<Acc> grad{layer_->grads.weight, dtype_};
    if (!has_planes_) return grad.write(offset(row), inputs_, from);
    grad.with_pointer(offset(row), [&](auto* to) { write_planes(from, layer_->planes, inputs_ / layer_->planes, to); });
  }

 private:
  Rows<Acc> rows_of(void* matrix) const {
    Rows<Acc> rows;
    if (has_planes_ || size_of(dtype_) != sizeof(Acc)) return rows;
    rows.data = static_cast<Acc*>(matrix) + first_column_;
    rows.width = inputs_;
    rows.step = layer_->inputs;
    return rows;
  }

  int64_t offset(int64_t row) const { return row * layer_->inputs + first_column_; }

  const Layer* layer_ = nullptr;
  DType dtype_{};
  int64_t first_column_ = 0, inputs_ = 0;
  bool has_planes_ = false;
};

}  // namespace pyrep::PYREP_ISA
