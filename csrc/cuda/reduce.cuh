// Teams of threads that share a row, and sums across a team. Every order is fixed.
#pragma once

#include "cuda/launch.cuh"

namespace pyrep::cuda {

constexpr size_t kTeamSharedBytes = kBlock / kWarp * sizeof(double);

// A warp takes a short row, and a whole block a long one.
PYREP_INLINE int team_size(int64_t packs_per_row) { return packs_per_row >= 2 * kBlock ? kBlock : kWarp; }

PYREP_INLINE int64_t team_blocks(int64_t rows, int64_t packs_per_row) {
  return ceil_div(rows, kBlock / team_size(packs_per_row));
}

struct Team {
  int size, member;

  __device__ explicit Team(int threads) : size(threads), member(threadIdx.x % threads) {}

  // A team loops over rows together, so none of its members can miss a barrier or a shuffle.
  __device__ int64_t first_row() const { return int64_t(blockIdx.x) * (kBlock / size) + threadIdx.x / size; }
  __device__ int64_t row_step() const { return int64_t(gridDim.x) * (kBlock / size); }

  // Every member gets the same result.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    if (size == kWarp) return value;
    T* warps = shared_memory<T>();
    if (member % kWarp == 0) warps[member / kWarp] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < kBlock / kWarp; ++warp) value = combine(value, warps[warp]);
    __syncthreads();  // the next reduction writes to the same memory
    return value;
  }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  // Sums kCount series over a row. add(index, sums) adds one pack of terms to each. Floats carry
  // a stretch at a time and doubles carry the stretches, so the error does not grow with the row.
  template <int kPack, int kCount, class Add>
  __device__ void sum_series(int64_t width, float (&totals)[kCount], Add add) const {
    const int64_t step = size * kPack, stretch = 64 * step;
    double carried[kCount] = {};
    for (int64_t begin = member * kPack; begin < width; begin += stretch) {
      float sums[kCount] = {};
      const int64_t end = smaller(begin + stretch, width);
      for (int64_t i = begin; i < end; i += step) add(i, sums);
      for (int k = 0; k < kCount; ++k) carried[k] += sums[k];
    }
    for (int k = 0; k < kCount; ++k) totals[k] = sum(float(carried[k]));
  }
};

void reduce_losses(const RowLosses& losses, const Launch& launch);

}  // namespace pyrep::cuda
