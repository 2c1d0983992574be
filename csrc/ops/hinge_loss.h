// loss[b] = E(pred, target) + max(0, margin - E(negative, anchor)),  E(x, y) = scale * |x - y|^2
#pragma once

#include "common.h"

namespace pyrep {

struct HingeLoss {
  DType dtype;
  int64_t width;  // slots * dims
  double scale, margin;
  const void *pred, *target, *negative;
  const void* anchor;  // null: the target, whose gradient then takes both terms
  void* slack;         // [rows] margin - E(negative, anchor), from forward to backward
  RowLosses losses;
  void *pred_grad, *target_grad, *negative_grad, *anchor_grad;  // null where not wanted
};

// max(0, slack), except that NaN stays NaN.
template <class V>
PYREP_INLINE V hinge(V slack) {
  return slack <= 0 ? V{} : slack;
}

template <class Acc>
PYREP_INLINE void finish_hinge_row(const HingeLoss& op, int64_t row, Acc near, Acc far) {
  const Acc slack = Acc(op.margin) - Acc(op.scale) * far;
  static_cast<Acc*>(op.slack)[row] = slack;
  static_cast<Acc*>(op.losses.rows)[row] = Acc(op.scale) * near + hinge(slack);
}

// pred_grad = pull * (pred - target), negative_grad = push * (negative - anchor)
template <class Acc>
struct HingeForces {
  Acc pull, push;
};

template <class Acc>
PYREP_INLINE HingeForces<Acc> hinge_forces(const HingeLoss& op, int64_t row) {
  const Acc pull = Acc(2 * op.scale) * row_gradient<Acc>(op.losses, row);
  return {pull, static_cast<const Acc*>(op.slack)[row] <= 0 ? Acc(0) : -pull};
}

}  // namespace pyrep
