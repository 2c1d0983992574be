// out[r] = (x[r] - min x[r]) / (max x[r] - min x[r] + eps)
#pragma once

#include "common.h"

namespace pyrep {

struct Rescale {
  DType dtype;
  int64_t rows, width;
  double eps;
  const void* x;
  void* extremes;  // [rows] Extremes, from forward to backward
  void* out;       // in backward, its gradient
  void* x_grad;
};

template <class Acc>
struct Extremes {
  Acc low, high;
};

// These keep a NaN from either side.
template <class V>
PYREP_INLINE V lower(V a, V b) {
  return a < b ? a : a != a ? a : b;
}
template <class V>
PYREP_INLINE V higher(V a, V b) {
  return a > b ? a : a != a ? a : b;
}

// One row's arithmetic. Values that tie for an extreme share its gradient, as in torch.amin.
template <class Acc>
struct RescaledRow {
  Acc low, high, gain;
  Acc low_grad, high_grad;
};
constexpr int kRescaleSums = 4;

template <class Acc>
PYREP_INLINE RescaledRow<Acc> rescaled_row(const Rescale& op, Extremes<Acc> extremes) {
  return {extremes.low, extremes.high, 1 / (extremes.high - extremes.low + Acc(op.eps)), 0, 0};
}

template <class Acc, class V>
PYREP_INLINE V rescaled(const RescaledRow<Acc>& row, V x) {
  return (x - row.low) * row.gain;
}

// `one` is 1 for a value of the row, and 0 for padding, whose `grad` is 0 too.
template <class Acc, class V>
PYREP_INLINE void add_rescale_terms(const RescaledRow<Acc>& row, V x, V grad, V one, V* sums) {
  sums[0] += grad;
  sums[1] += one > 0 ? grad * rescaled(row, x) : V{};
  sums[2] += x == row.low ? one : V{};
  sums[3] += x == row.high ? one : V{};
}

template <class Acc>
PYREP_INLINE void share_extremes(RescaledRow<Acc>& row, const Acc* sums) {
  row.low_grad = (sums[1] - sums[0]) / sums[2];
  row.high_grad = -sums[1] / sums[3];
}

template <class Acc, class V>
PYREP_INLINE V rescale_gradient(const RescaledRow<Acc>& row, V x, V grad) {
  grad = x == row.low ? grad + row.low_grad : grad;
  return (x == row.high ? grad + row.high_grad : grad) * row.gain;
}

}  // namespace pyrep
