// out = x W^T + bias, for weights that are much larger than the rows they meet.
#pragma once

#include "ops/layer.h"

namespace pyrep {

struct WideLinear : LayerCall {
  int64_t rows;
};

}  // namespace pyrep
