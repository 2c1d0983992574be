// The one way that kernels start: on the caller's device and stream, with every error checked.
// Nothing under cuda/ allocates, synchronises or uses atomics.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace pyrep::cuda {

PYREP_CUDA_KERNELS(PYREP_DECLARE_KERNEL)

constexpr int kWarp = 32;
constexpr int kBlock = 256;
// Many waves of any GPU. Kernels loop over whatever lies past their grid.
constexpr int64_t kMaxBlocks = 1 << 16;

// Asking for only two resident blocks stops ptxas from spilling registers to fit more.
#define PYREP_KERNEL __global__ void __launch_bounds__(kBlock, 2)

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

template <class Args>
void launch_kernel(void (*kernel)(Args), const Launch& launch, int64_t blocks, size_t shared_bytes, const Args& args) {
  if (blocks == 0) return;
  const DeviceGuard guard(launch.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(smaller(blocks, kMaxBlocks)));
  config.blockDim = dim3(kBlock);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaLaunchKernelEx(&config, kernel, args));
}

// The block's `shared_bytes`.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) double block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

__device__ __forceinline__ int64_t grid_thread() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
__device__ __forceinline__ int64_t grid_threads() { return int64_t(gridDim.x) * kBlock; }

}  // namespace pyrep::cuda
