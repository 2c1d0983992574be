// For each query, how many keys are closer than its match, and how many are exactly as close.
#pragma once

#include "ops/distances.h"

namespace pyrep {

struct CountCloser {
  Distances distances;
  const void* matches;  // [queries, width]
  int64_t* counts;      // [queries, 2]: closer, tied
};

}  // namespace pyrep
