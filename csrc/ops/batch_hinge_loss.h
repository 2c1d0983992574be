// sums[q] = sum over keys k != q of max(0, margin - scale * |query[q] - key[k]|^2)
#pragma once

#include "ops/distances.h"
#include "ops/hinge_loss.h"

namespace pyrep {

// Backward gives the queries' gradient. The keys' is the same call with the two sides swapped.
struct BatchHingeLoss {
  Distances distances;
  double scale, margin;
  void* sums;             // forward: [queries]
  const void* sums_grad;  // backward: one per query, or one per key if `swapped`
  bool swapped;
  void* queries_grad;    // backward: [queries, width]
  const void* key_rows;  // [keys, width], which the CPU can read in place of the panels
};

template <class Acc, class V>
PYREP_INLINE V batch_hinge_slack(const BatchHingeLoss& op, V distance) {
  return Acc(op.margin) - Acc(op.scale) * distance;
}

// A pair adds this times (query - key) to the query's gradient.
template <class Acc, class V>
PYREP_INLINE V batch_hinge_force(const BatchHingeLoss& op, V distance, V grad) {
  return batch_hinge_slack<Acc>(op, distance) <= 0 ? V{} : Acc(-2 * op.scale) * grad;
}

}  // namespace pyrep
