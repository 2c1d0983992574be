// The functions that the shared maths asks of a backend: vectorised for float, libm for double.
#pragma once

#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

template <class Acc>
struct Math;

template <>
struct Math<float> {
  using Scalar = float;
  using V = Vec<float>;

  PYREP_INLINE float root(float x) { return __builtin_sqrtf(x); }

  // e^x = power * (1 + excess), with x reduced to |r| <= ln(2) / 2. NaN stays NaN.
  struct Split {
    V power, excess;
  };
  PYREP_INLINE Split split(V x) {
    const V bounded = x < -87 ? splat(-87.f) : x > 88 ? splat(88.f) : x;
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const V shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
    const V r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    const V tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return {V(Words(shifted) << 23), r + r * r * (0.5f + r * (1 / 6.f + r * tail))};
  }

  PYREP_INLINE V exp(V x) {
    const auto [power, excess] = split(x);
    return x < -87 ? V{} : x > 88 ? splat(__builtin_inff()) : power + power * excess;
  }

  PYREP_INLINE V expm1(V x) {
    const auto [power, excess] = split(x);
    return (power - 1) + power * excess;
  }

  // Abramowitz and Stegun, formula 7.1.26: the absolute error is below 1e-7.
  PYREP_INLINE V normal_cdf(V x) {
    const V t = 1 / (1 + 0.23164189f * (x < 0 ? -x : x));
    const V series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const V tail = 0.5f * t * series * exp(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
  }
};

template <>
struct Math<double> {
  using Scalar = double;
  using V = Vec<double>;

  template <class Function>
  __attribute__((noinline)) static V per_lane(V x, Function function) {
    for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = function(x[lane]);
    return x;
  }

  PYREP_INLINE double root(double x) { return __builtin_sqrt(x); }
  PYREP_INLINE V exp(V x) {
    return per_lane(x, [](double y) { return __builtin_exp(y); });
  }
  PYREP_INLINE V expm1(V x) {
    return per_lane(x, [](double y) { return __builtin_expm1(y); });
  }
  PYREP_INLINE V normal_cdf(V x) {
    return per_lane(x, [](double y) { return 0.5 * __builtin_erfc(-0.7071067811865476 * y); });
  }
};

}  // namespace pyrep::PYREP_ISA
