// Packs of neighbouring values, moved with one instruction and computed in float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#include "cuda/launch.cuh"

namespace pyrep::cuda {

struct Math {
  using Scalar = float;
  PYREP_INLINE float root(float x) { return sqrtf(x); }
  PYREP_INLINE float exp(float x) { return expf(x); }
  PYREP_INLINE float expm1(float x) { return expm1f(x); }
  PYREP_INLINE float normal_cdf(float x) { return 0.5f * erfcf(-0.70710678f * x); }
};

template <int kSize>
struct Floats {
  float values[kSize];
  __device__ __forceinline__ float& operator[](int k) { return values[k]; }
  __device__ __forceinline__ float operator[](int k) const { return values[k]; }
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  using Element = T;
  using Values = Floats<kCount>;
  static constexpr int kSize = kCount;
  T elements[kCount];

  static __device__ __forceinline__ Values load(const void* tensor, int64_t at) {
    const Pack pack = *reinterpret_cast<const Pack*>(static_cast<const T*>(tensor) + at);
    Values values;
    for (int k = 0; k < kCount; ++k) values[k] = float(pack.elements[k]);
    return values;
  }

  // Stores value(k) for each k, unless the tensor is null.
  template <class Value>
  static __device__ __forceinline__ void store(void* tensor, int64_t at, Value value) {
    if (!tensor) return;
    Pack pack;
    for (int k = 0; k < kCount; ++k) pack.elements[k] = T(value(k));
    *reinterpret_cast<Pack*>(static_cast<T*>(tensor) + at) = pack;
  }
};

template <class T>
using WidePack = Pack<T, 16 / sizeof(T)>;

PYREP_INLINE bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

template <class Body>
void with_element(DType dtype, Body body) {
  if (dtype == DType::bf16) body(__nv_bfloat16{});
  else if (dtype == DType::f16) body(__half{});
  else body(float{});
}

// Calls `body` with the widest pack that suits rows of `width` in all of these tensors.
template <class Body>
void with_pack(DType dtype, int64_t width, std::initializer_list<const void*> tensors, Body body) {
  bool wide = width * size_of(dtype) % 16 == 0;
  for (const void* tensor : tensors) wide = wide && is_aligned(tensor);
  with_element(dtype, [&](auto element) {
    using T = decltype(element);
    if (wide) body(WidePack<T>{});
    else body(Pack<T, 1>{});
  });
}

}  // namespace pyrep::cuda
