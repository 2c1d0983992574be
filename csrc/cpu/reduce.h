// Sums whose error does not grow with their length.
#pragma once

#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

// Sums kCount series over [0, size). add(index, lanes, sums) adds one vector of terms to each.
// Vectors carry a block at a time, and doubles carry the blocks.
template <class Acc, int kCount, class Add>
PYREP_INLINE void sum_series(int64_t size, Acc (&totals)[kCount], Add add) {
  constexpr int64_t kStep = kLanes<Acc>, kBlock = 256 * kStep;
  const auto sum_block = [&](int64_t at, int64_t end) PYREP_ALWAYS {
    Vec<Acc> even[kCount] = {}, odd[kCount] = {};  // two chains hide the latency of an add
    for (; at + 2 * kStep <= end; at += 2 * kStep) {
      add(at, Whole{}, even);
      add(at + kStep, Whole{}, odd);
    }
    for_each_vector<Acc>(at, end, [&](int64_t i, auto lanes) PYREP_ALWAYS { add(i, lanes, even); });
    for (int k = 0; k < kCount; ++k) totals[k] = sum_lanes<Acc>(even[k] + odd[k]);
  };
  if (size <= kStep) {
    Vec<Acc> sums[kCount] = {};
    add(0, int(size), sums);
    for (int k = 0; k < kCount; ++k) totals[k] = sum_lanes<Acc>(sums[k]);
    return;
  }
  if (size <= kBlock) return sum_block(0, size);
  double carried[kCount] = {};
  for (int64_t at = 0; at < size; at += kBlock) {
    sum_block(at, smaller(at + kBlock, size));
    for (int k = 0; k < kCount; ++k) carried[k] += totals[k];
  }
  for (int k = 0; k < kCount; ++k) totals[k] = Acc(carried[k]);
}

template <class Acc>
static void reduce_losses(const RowLosses& losses) {
  if (!losses.total) return;
  const Acc* rows = static_cast<const Acc*>(losses.rows);
  Acc total[1];
  sum_series(losses.count, total, [&](int64_t i, auto lanes, Vec<Acc>* sums) { sums[0] += load(rows + i, lanes); });
  *static_cast<Acc*>(losses.total) = total[0] / Acc(losses.divisor);
}

}  // namespace pyrep::PYREP_ISA
