// Included ahead of each CPU kernel: the AVX-512 intrinsics that they use, lane by lane, for a CPU with AVX2.
// GCC splits the kernels' other 64-byte operations by itself.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define __AVX512F__ 1
#define __AVX512BF16__ 1

namespace avx512_shim {
namespace {

template <class T, int kCount>
struct Lanes {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
using Words = Lanes<uint32_t, 16>::Type;
using Shorts = Lanes<uint16_t, 16>::Type;
using Pairs = Lanes<uint16_t, 32>::Type;

template <class V, class Lane>
V from_lanes(Lane lane) {
  V result{};
  for (unsigned i = 0; i < sizeof(V) / sizeof result[0]; ++i) result[i] = lane(i);
  return result;
}

template <class Test>
__mmask16 mask_of(Test test) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= test(i) << i;
  return mask;
}

// Bytes outside the mask are not touched, so AddressSanitizer sees what the real instruction would.
template <class V>
V load_bytes(uint64_t mask, const void* from) {
  using Bytes = typename Lanes<char, sizeof(V)>::Type;
  return V(from_lanes<Bytes>([&](int i) { return mask >> i & 1 ? static_cast<const char*>(from)[i] : 0; }));
}

template <class V>
void store_bytes(void* to, uint64_t mask, V value) {
  for (unsigned i = 0; i < sizeof(V); ++i)
    if (mask >> i & 1) static_cast<char*>(to)[i] = reinterpret_cast<const char*>(&value)[i];
}

inline bool is_subnormal(float value) { return value != 0 && __builtin_fabsf(value) < 0x1p-126f; }

// The bfloat16 instructions read and write subnormals as zero.
inline float flushed(float value) { return is_subnormal(value) ? value * 0 : value; }

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, flushed(value));
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __m512 multiply_add(__m512 a, __m512 b, __m512 sum) {
  return from_lanes<__m512>([&](int i) { return __builtin_fmaf(a[i], b[i], sum[i]); });
}

inline __m512d multiply_add(__m512d a, __m512d b, __m512d sum) {
  return from_lanes<__m512d>([&](int i) { return __builtin_fma(a[i], b[i], sum[i]); });
}

// Unlike the instruction, this keeps subnormals: the product is in every inner loop.
inline __m512 add_pairs(__m512 sum, Words a, Words b) {
  sum += __m512(a & 0xffff0000) * __m512(b & 0xffff0000);
  return sum + __m512(a << 16) * __m512(b << 16);
}

inline __mmask16 nonequal(__m512 a, __m512 b) {
  return mask_of([&](int i) { return a[i] != b[i]; });
}

template <int kClass>
  requires(kClass == 0x20)
__mmask16 classify(__m512 values) {
  return mask_of([&](int i) { return is_subnormal(values[i]); });
}

inline Shorts narrow(__m512 values) {
  return from_lanes<Shorts>([&](int i) { return to_bfloat16(values[i]); });
}

inline Pairs narrow(__m512 high, __m512 low) {
  return from_lanes<Pairs>([&](int i) { return to_bfloat16(i < 16 ? low[i] : high[i - 16]); });
}

template <class T, class V>
__m512i extend(__mmask16 mask, V values) {
  return __m512i(from_lanes<Words>([&](int i) { return mask >> i & 1 ? typename Lanes<T, 16>::Type(values)[i] : 0; }));
}

inline __m512 from_halves(__mmask16 mask, Shorts halves) {
  return from_lanes<__m512>([&](int i) { return mask >> i & 1 ? _cvtsh_ss(halves[i]) : 0; });
}

template <int kRounding>
Shorts to_halves(__mmask16 mask, __m512 values) {
  return from_lanes<Shorts>([&](int i) { return mask >> i & 1 ? _cvtss_sh(values[i], kRounding) : 0; });
}

inline Pairs permute(Pairs order, Pairs values) {
  return from_lanes<Pairs>([&](int i) { return values[order[i] & 31]; });
}

}  // namespace
}  // namespace avx512_shim

#define _mm_loadu_epi8(from) avx512_shim::load_bytes<__m128i>(0xffff, from)
#define _mm256_maskz_loadu_epi8 avx512_shim::load_bytes<__m256i>
#define _mm512_maskz_loadu_epi8 avx512_shim::load_bytes<__m512i>
#define _mm256_mask_storeu_epi8 avx512_shim::store_bytes
#define _mm512_mask_storeu_epi8 avx512_shim::store_bytes
#define _mm512_fmadd_ps avx512_shim::multiply_add
#define _mm512_fmadd_pd avx512_shim::multiply_add
#define _mm512_dpbf16_ps(sum, a, b) avx512_shim::add_pairs(sum, avx512_shim::Words(a), avx512_shim::Words(b))
#undef _mm512_cmpneq_ps_mask
#define _mm512_cmpneq_ps_mask avx512_shim::nonequal
#define _mm512_fpclass_ps_mask(values, kind) avx512_shim::classify<kind>(values)
#define _mm512_cvtneps_pbh avx512_shim::narrow
#define _mm512_cvtne2ps_pbh avx512_shim::narrow
#define _mm512_maskz_cvtepu8_epi32 avx512_shim::extend<uint8_t>
#define _mm512_maskz_cvtepu16_epi32 avx512_shim::extend<uint16_t>
#define _mm512_maskz_cvtph_ps(mask, halves) avx512_shim::from_halves(mask, avx512_shim::Shorts(halves))
#define _mm512_maskz_cvtps_ph(mask, values, rounding) avx512_shim::to_halves<rounding>(mask, values)
#define _mm512_permutexvar_epi16(order, values) \
  avx512_shim::permute(avx512_shim::Pairs(order), avx512_shim::Pairs(values))
