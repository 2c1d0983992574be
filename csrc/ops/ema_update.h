// target = decay * target + (1 - decay) * source, over many tensors.
#pragma once

#include "common.h"

namespace pyrep {

struct EmaPair {
  void* target;
  const void* source;
  float* master;  // a 16-bit target's unrounded value, or null
  int64_t size;
  DType dtype;
};

struct EmaUpdate {
  const EmaPair* pairs;  // none is empty, and nothing that one writes is used by another
  int64_t count;
  double decay;
  const double* device_decay;  // read in place of `decay` where given, so that graphs can vary it
};

template <class Acc>
struct EmaWeights {
  Acc decay, rate;  // rate = 1 - decay, taken before rounding
  bool copies;

  PYREP_INLINE EmaWeights of(double decay) { return {Acc(decay), Acc(1 - decay), decay == 0}; }
};

// Stepping from the nearer end leaves equal values exactly as they are, and is exact at both ends.
template <class V, class Acc>
PYREP_INLINE V ema_blend(V target, V source, EmaWeights<Acc> weights) {
  const auto [decay, rate, copies] = weights;
  if (rate == 0) return target;
  if (copies) return source;
  return decay > rate ? target + rate * (source - target) : source - decay * (source - target);
}

// A master counts only while it rounds to the target. Otherwise the target has been overwritten.
template <class V>
PYREP_INLINE V ema_start(V target, V master, V rounded_master) {
  return rounded_master == target ? master : target;
}

}  // namespace pyrep
