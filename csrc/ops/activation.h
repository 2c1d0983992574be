// Activations and their gradients, for scalars and vectors alike. `Math` names the scalar type
// and supplies exp, expm1 and normal_cdf.
#pragma once

#include "common.h"

namespace pyrep {

// In the order of ACTIVATIONS in pyrep/ops/layers.py.
enum class Activation : int { none, relu, elu, silu, gelu, gelu_tanh, tanh, count };

template <class Math, class V>
PYREP_INLINE V sigmoid(V x) {
  return 1 / (1 + Math::exp(-x));
}

template <class Math, class V>
PYREP_INLINE V hyperbolic_tangent(V x) {
  const V shrunk = Math::expm1(x < 0 ? 2 * x : -2 * x);
  const V negative = shrunk / (2 + shrunk);
  return x < 0 ? negative : -negative;
}

// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

template <class Math, class V>
PYREP_INLINE V activate(Activation activation, V x) {
  using S = typename Math::Scalar;
  switch (activation) {
    case Activation::relu: return x <= 0 ? V{} : x;
    case Activation::elu: return x > 0 ? x : Math::expm1(x);
    case Activation::silu: return x * sigmoid<Math>(x);
    case Activation::gelu: return x * Math::normal_cdf(x);
    case Activation::gelu_tanh: return x * sigmoid<Math>(x * (S(kGeluLinear) + S(kGeluCubic) * x * x));
    case Activation::tanh: return hyperbolic_tangent<Math>(x);
    default: return x;
  }
}

template <class Math, class V>
PYREP_INLINE V activate_backward(Activation activation, V x, V grad) {
  using S = typename Math::Scalar;
  switch (activation) {
    case Activation::relu: return x <= 0 ? V{} : grad;
    case Activation::elu: return x > 0 ? grad : grad * Math::exp(x);
    case Activation::silu: {
      const V gate = sigmoid<Math>(x);
      return grad * gate * (1 + x * (1 - gate));
    }
    case Activation::gelu: {
      const V density = S(0.3989422804014327) * Math::exp(S(-0.5) * x * x);
      return grad * (Math::normal_cdf(x) + x * density);
    }
    case Activation::gelu_tanh: {
      const V gate = sigmoid<Math>(x * (S(kGeluLinear) + S(kGeluCubic) * x * x));
      return grad * (gate + gate * (1 - gate) * x * (S(kGeluLinear) + S(3 * kGeluCubic) * x * x));
    }
    case Activation::tanh: {
      const V y = hyperbolic_tangent<Math>(x);
      return grad * (1 - y * y);
    }
    default: return grad;
  }
}

}  // namespace pyrep
