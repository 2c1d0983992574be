// loss[r] = -weight[r] * dot(pred / max(|pred|, eps), target / max(|target|, eps))
#pragma once

#include "common.h"

namespace pyrep {

struct CosineLoss {
  DType dtype;
  int64_t width;
  double eps;
  const void *pred, *target;
  const void* weight;  // [rows] in the accumulator type, or null
  void* kept;          // [rows] CosineRow, from forward to backward
  RowLosses losses;
  void *pred_grad, *target_grad, *weight_grad;  // null where not wanted
};

template <class Acc>
struct CosineSide {
  Acc inverse;  // 1 / max(norm, eps)
  Acc radial;   // the cosine, or 0 where eps took the norm's place and so its gradient
};

template <class Acc>
struct CosineRow {
  CosineSide<Acc> pred, target;
  Acc cosine;
};
constexpr int64_t kCosineRowValues = 5;

// Sums over a row whose two sides were first multiplied by their zooms.
template <class Acc>
struct CosineSums {
  Acc pred_square, target_square, dot;
  Acc pred_zoom, target_zoom;
};

// Outside this range squares may have overflowed or vanished, and the row is summed again, zoomed.
template <class Acc>
PYREP_INLINE bool needs_zoom(const CosineSums<Acc>& sums) {
  const Acc low = Acc(1e-24), high = Acc(1e30);
  return sums.pred_square < low || sums.pred_square > high || sums.target_square < low || sums.target_square > high;
}

template <class Acc>
PYREP_INLINE Acc zoom_for(Acc largest) {
  const Acc limit = Acc(sizeof(Acc) == 4 ? 1e30 : 1e300);
  return largest > limit ? 1 / limit : largest < 1 / limit ? limit : 1 / largest;
}

template <class Acc>
PYREP_INLINE Acc cosine_weight(const CosineLoss& op, int64_t row) {
  return op.weight ? static_cast<const Acc*>(op.weight)[row] : Acc(1);
}

template <class Math, class Acc>
PYREP_INLINE void finish_cosine_row(const CosineLoss& op, int64_t row, CosineSums<Acc> sums) {
  const Acc eps = Acc(op.eps);
  const Acc pred_norm = Math::root(sums.pred_square), target_norm = Math::root(sums.target_square);
  const bool pred_small = pred_norm < eps * sums.pred_zoom;
  const bool target_small = target_norm < eps * sums.target_zoom;
  const Acc pred_inverse = 1 / (pred_small ? eps * sums.pred_zoom : pred_norm);
  const Acc target_inverse = 1 / (target_small ? eps * sums.target_zoom : target_norm);
  const Acc cosine = sums.dot * pred_inverse * target_inverse;
  static_cast<CosineRow<Acc>*>(op.kept)[row] = {
      {pred_small ? 1 / eps : pred_inverse * sums.pred_zoom, pred_small ? 0 : cosine},
      {target_small ? 1 / eps : target_inverse * sums.target_zoom, target_small ? 0 : cosine},
      cosine};
  static_cast<Acc*>(op.losses.rows)[row] = -cosine_weight<Acc>(op, row) * cosine;
}

// The gradient of one side, where `force` is the gradient of the row's cosine.
template <class V, class Acc>
PYREP_INLINE V cosine_gradient(V own, CosineSide<Acc> own_side, V other, CosineSide<Acc> other_side, Acc force) {
  const V tangent = other * other_side.inverse - own * own_side.inverse * own_side.radial;
  return tangent * force * own_side.inverse;
}

}  // namespace pyrep
