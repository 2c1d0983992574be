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

// Fills the panels. What lies past the last key is left as it is, unless a backend reads it.
struct PackKeys {
  DType dtype;
  int64_t count, width;
  const void* keys;  // [count, width]
  void* panels;
};

// The index of a key's first value. Its others follow at steps of kKeyPanel.
PYREP_INLINE int64_t key_start(int64_t width, int64_t key) {
  return key / kKeyPanel * kKeyPanel * width + key % kKeyPanel;
}

}  // namespace pyrep
