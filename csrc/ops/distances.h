// Squared distances from every query to every key, for ops that never store them.
#pragma once

#include "common.h"

namespace pyrep {

constexpr int64_t kKeyPanel = 64;

struct Distances {
  DType dtype;  // f32 or f64
  int64_t query_count, key_count, width;
  const void* queries;  // [query_count, width]
  const void* keys;     // [panels, width, kKeyPanel], so that neighbouring lanes hold different keys
};

// The index of a key's first value. Its others follow at steps of kKeyPanel.
PYREP_INLINE int64_t key_start(const Distances& distances, int64_t key) {
  return key / kKeyPanel * kKeyPanel * distances.width + key % kKeyPanel;
}

}  // namespace pyrep
