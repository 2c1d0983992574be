// A convolution's ReLU, and the flags that carry it to backward.
#pragma once

#include "cpu/math.h"

namespace pyrep::PYREP_ISA {

template <class Acc>
class ConvOutputs {
  using V = Vec<Acc>;
  using Flags = typename VectorOf<int8_t, kLanes<Acc>>::Type;
  using Shorter = typename VectorOf<int16_t, 2 * kLanes<Acc>>::Type;  // GCC widens two steps at once lane by lane

 public:
  explicit ConvOutputs(const Conv2d& op) : relu_(op.layer.activation == Activation::relu), active_(op.active) {}

  template <class T, class Lanes>
  PYREP_ALWAYS void write(T* out, int64_t at, V value, Lanes lanes) const {
    store(out + at, relu_ ? activate<Math<Acc>>(Activation::relu, value) : value, lanes);
    if (!active_) return;
    const Flags flags = __builtin_convertvector(value <= 0, Flags) + 1;
    __builtin_memcpy(active_ + at, &flags, count_of(lanes));
  }

  template <class T, class Lanes>
  PYREP_ALWAYS V read_gradient(const T* grad, int64_t at, Lanes lanes) const {
    Flags flags = Flags{} + 1;
    if (active_) __builtin_memcpy(&flags, active_ + at, count_of(lanes));
    const auto passed = __builtin_convertvector(__builtin_convertvector(flags, Shorter), decltype(lane_indices(Acc{})));
    const V value = load(grad + at, lanes);
    return passed != 0 ? value : V{};
  }

 private:
  static int count_of(Whole) { return kLanes<Acc>; }
  static int count_of(int lanes) { return lanes; }

  const bool relu_;
  uint8_t* const active_;
};

}  // namespace pyrep::PYREP_ISA
