// As much of CUDA as the kernels use, so that the real .cu files compile for the CPU. Tests only.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __align__(bytes)
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : "invalid device ordinal"; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

namespace shim {
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
uint64_t exchange(unsigned mask, uint64_t bits, int lane_xor);
}  // namespace shim

void __syncthreads();

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return uint64_t(static_cast<unsigned __int128>(a) * b >> 64); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_xor) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shim::exchange(mask, bits, lane_xor);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args), const Args& args) {
  static_assert(sizeof(Args) <= 4096, "too many bytes of kernel arguments");
  return shim::launch(*config, [&] { kernel(args); });
}
