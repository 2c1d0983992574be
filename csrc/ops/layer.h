// A linear layer and what follows it, as the networks' kernels take them.
#pragma once

#include "ops/activation.h"

namespace pyrep {

// Any of them but the weight may be null.
struct LayerTensors {
  void *weight, *bias, *scale, *shift;
};

struct Layer {
  int64_t inputs, width;
  Activation activation;
  bool normalised;
  double eps;
  LayerTensors values, grads;  // grads: null where not wanted
  int64_t planes;              // if not 0, a row of the weight is [planes, n] in memory, and is used as [n, planes]
};

// Memory that lives until the call returns.
struct Workspace {
  void* (*allocate)(void* owner, int64_t bytes);
  void* owner;
};

// One layer alone. Its weights may have a wider dtype than its input, as they do under autocast.
struct LayerCall {
  DType dtype, weight_dtype;
  bool backward;
  Layer layer;
  const void* x;
  void* out;  // in backward, its gradient
  void* x_grad;
  Workspace workspace;
};

}  // namespace pyrep
