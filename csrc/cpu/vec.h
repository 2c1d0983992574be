// The vector type of the instruction set being compiled, with loads and stores for every dtype.
// Files under cpu/ use no standard-library templates, and keep to the namespace PYREP_ISA.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define PYREP_ALWAYS __attribute__((always_inline))

namespace pyrep::PYREP_ISA {

PYREP_CPU_KERNELS(PYREP_DECLARE_KERNEL)

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

// How many vectors wide a tile of accumulators can be: AVX-512 and NEON have 32 registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif

enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::Type;
using Words = Vec<uint32_t>;
using Shorts = VectorOf<uint16_t, kVectorBytes / 2>::Type;

// How a dtype is computed (Acc), and what one vector's worth of it is in memory (Raw).
template <class T>
struct Storage {
  using Acc = T;
  using Raw = Vec<T>;
};
struct SixteenBits {
  using Acc = float;
  using Raw = Shorts;
};
template <>
struct Storage<BFloat16> : SixteenBits {};
template <>
struct Storage<Half> : SixteenBits {};

template <class T>
using AccOf = typename Storage<T>::Acc;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(AccOf<T>);

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
PYREP_INLINE void with_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::bf16: return body(BFloat16{});
    case DType::f16: return body(Half{});
    default: return body(double{});
  }
}

template <class Acc>
PYREP_INLINE Vec<Acc> splat(Acc value) {
  return value - Vec<Acc>{};  // subtracting zero is exact, so this compiles to a broadcast
}

PYREP_INLINE Words extend(Shorts shorts) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(shorts)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

PYREP_INLINE Vec<float> widen(Vec<float> raw, float) { return raw; }
PYREP_INLINE Vec<double> widen(Vec<double> raw, double) { return raw; }
PYREP_INLINE Vec<float> widen(Shorts raw, BFloat16) { return Vec<float>(extend(raw) << 16); }
PYREP_INLINE Vec<float> widen(Shorts raw, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(raw));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(raw));
#else
  const Words bits = extend(raw), magnitude = (bits & 0x7fff) << 13;
  const Words finite = Words(Vec<float>(magnitude) * 0x1p112f);
  return Vec<float>((bits & 0x8000) << 16 | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
#endif
}

// All narrowing rounds to nearest, ties to even.
PYREP_INLINE Vec<float> narrow(Vec<float> value, float) { return value; }
PYREP_INLINE Vec<double> narrow(Vec<double> value, double) { return value; }
PYREP_INLINE Shorts narrow(Vec<float> value, BFloat16) {
#if defined(__AVX512BF16__)
  // The instruction flushes subnormals, which are rare enough to leave to the general code.
  if (!_mm512_fpclass_ps_mask(value, 0x20)) return Shorts(_mm512_cvtneps_pbh(value));
#endif
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value != value ? Words{} + 0x7fc0 : rounded, Shorts);
}
PYREP_INLINE Shorts narrow(Vec<float> value, Half) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = Words(value) & 0x7fffffff;
  const Words subnormal = Words(Vec<float>(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words huge = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = magnitude >= 0x47800000 ? huge : magnitude < 0x38800000 ? subnormal : normal;
  return __builtin_convertvector(bits | (Words(value) >> 16 & 0x8000), Shorts);
#endif
}

// Each lane's index, in an integer as wide as Acc.
PYREP_INLINE Vec<int32_t> lane_indices(float) {
  Vec<int32_t> indices{};
  for (int lane = 0; lane < kLanes<float>; ++lane) indices[lane] = lane;
  return indices;
}
PYREP_INLINE Vec<int64_t> lane_indices(double) {
  Vec<int64_t> indices{};
  for (int lane = 0; lane < kLanes<double>; ++lane) indices[lane] = lane;
  return indices;
}

// Loads and stores take either Whole, or a count of lanes. Lanes past the count load as zero, and
// their memory is not touched.
struct Whole {};

template <class T>
PYREP_INLINE Vec<AccOf<T>> load(const T* from, Whole = {}) {
  typename Storage<T>::Raw raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return widen(raw, T{});
}

template <class T>
PYREP_INLINE void store(T* to, Vec<AccOf<T>> value, Whole = {}) {
  using Raw = typename Storage<T>::Raw;
  // Not memcpy: that could alias anything, and the compiler would reload every pointer after it.
  typedef Raw Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = narrow(value, T{});
}

template <class T>
PYREP_INLINE Vec<AccOf<T>> load(const T* from, int lanes) {
  using Raw = typename Storage<T>::Raw;
#if defined(__AVX512F__)
  const uint64_t bytes = _bzhi_u64(~uint64_t{0}, lanes * sizeof(T));
  if constexpr (sizeof(T) == 2) return widen(Raw(_mm256_maskz_loadu_epi8(bytes, from)), T{});
  else return Raw(_mm512_maskz_loadu_epi8(bytes, from));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(lane_indices(T{}) < lanes));
#endif
  Raw raw{};
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < lanes) __builtin_memcpy(reinterpret_cast<T*>(&raw) + lane, from + lane, sizeof(T));
  return widen(raw, T{});
#endif
}

template <class T>
PYREP_INLINE void store(T* to, Vec<AccOf<T>> value, int lanes) {
  const auto raw = narrow(value, T{});
#if defined(__AVX512F__)
  const uint64_t bytes = _bzhi_u64(~uint64_t{0}, lanes * sizeof(T));
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi8(to, bytes, __m256i(raw));
  else _mm512_mask_storeu_epi8(to, bytes, __m512i(raw));
#else
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < lanes) __builtin_memcpy(to + lane, reinterpret_cast<const T*>(&raw) + lane, sizeof(T));
#endif
}

// Zeroes the lanes past a count.
template <class V>
PYREP_INLINE V only(V value, Whole) {
  return value;
}
template <class V>
PYREP_INLINE V only(V value, int lanes) {
  return lane_indices(value[0]) < lanes ? value : V{};
}

// Calls body(index, lanes) for each vector in [begin, end).
template <class T, class Body>
PYREP_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t at = begin;
  for (; at + kLanes<T> <= end; at += kLanes<T>) body(at, Whole{});
  if (at < end) body(at, int(end - at));
}

// Folds the lanes into one, by halves.
template <class Acc, class V, class Join>
PYREP_INLINE Acc join_lanes(V value, Join join) {
  if constexpr (sizeof value == 2 * sizeof(Acc)) {
    return join(Acc(value[0]), Acc(value[1]));
  } else {
    union {
      V whole;
      typename VectorOf<Acc, sizeof(V) / 2>::Type halves[2];
    } split{value};
    return join_lanes<Acc>(join(split.halves[0], split.halves[1]), join);
  }
}

template <class Acc, class V>
PYREP_INLINE Acc sum_lanes(V value) {
  return join_lanes<Acc>(value, [](auto a, auto b) PYREP_ALWAYS { return a + b; });
}

}  // namespace pyrep::PYREP_ISA
