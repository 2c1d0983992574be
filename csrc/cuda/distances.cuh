// A block takes a query and each of its threads a key, so a warp's reads of the keys coalesce.
#pragma once

#include "cuda/reduce.cuh"

namespace pyrep::cuda {

// Every distance comes from this one loop, so that equal keys tie exactly.
__device__ __forceinline__ float distance_to(const Distances& all, int64_t query, const float* other, int64_t step) {
  const float* values = static_cast<const float*>(all.queries) + query * all.width;
  float sum = 0;
  for (int64_t k = 0; k < all.width; ++k) {
    const float gap = values[k] - other[k * step];
    sum = fmaf(gap, gap, sum);
  }
  return sum;
}

__device__ __forceinline__ const float* key_values(const Distances& all, int64_t key) {
  return static_cast<const float*>(all.keys) + key_start(all.width, key);
}

__device__ __forceinline__ float key_distance(const Distances& all, int64_t query, int64_t key) {
  return distance_to(all, query, key_values(all, key), kKeyPanel);
}

}  // namespace pyrep::cuda
