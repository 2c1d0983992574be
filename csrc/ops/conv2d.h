// A convolution, its bias and perhaps a ReLU. Images are [N, H, W, C], and the weight is used as [O, h, w, C].
#pragma once

#include "ops/layer.h"

namespace pyrep {

struct ConvAxis {
  int64_t size, kernel, stride, padding, outputs;
};

struct Conv2d : LayerCall {
  int64_t batch, channels;
  ConvAxis down, across;
  uint8_t* active;  // [outputs] where the ReLU let a value through; null if no backward needs it
  bool planar;      // the input and its gradient are [N, C, H, W]
};

}  // namespace pyrep
