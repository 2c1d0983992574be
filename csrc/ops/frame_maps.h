// A convolution of uint8 frames over 255, BatchNorm, a leaky ReLU, and a convolution over disjoint patches.
#pragma once

#include "ops/layer.h"

namespace pyrep {

struct FrameMaps {
  struct Weights {
    void* first;          // [hidden, channels, kernel, kernel], with an odd kernel and padding that keeps the size
    void *scale, *shift;  // [hidden]
    void* second;         // [outputs, hidden, patch, patch]
  };

  DType dtype;  // f32 or f64
  bool backward;
  int64_t batch, height, width, channels, hidden, kernel, outputs, patch;
  double slope, eps;
  const uint8_t *frames, *background;  // [batch, height, width, channels], and one such frame
  Weights values, grads;               // grads: null where not wanted
  void* moments;                       // [2, hidden]: the first convolution's means and variances
  void* out;                           // [batch, outputs, height / patch, width / patch], or its gradient
  Workspace workspace;
};

}  // namespace pyrep
