// Types that every op and backend shares.
#pragma once

#include <cstdint>

// Shared maths has internal linkage: it is compiled once per instruction set, and the linker must
// never hand one set's copy to another.
#ifdef __CUDACC__
#define PYREP_INLINE static __host__ __device__ __forceinline__
#else
#define PYREP_INLINE static inline __attribute__((always_inline))
#endif

namespace pyrep {

enum class DType : uint8_t { f32, bf16, f16, f64, i64, byte, other };

// Where a kernel runs. CPU kernels read `threads`; CUDA kernels read the rest.
struct Launch {
  int threads;
  int device;
  void* stream;
};

// The type that sums are kept in, and that losses come back in.
PYREP_INLINE DType accumulator_of(DType dtype) { return dtype == DType::f64 ? dtype : DType::f32; }

PYREP_INLINE int64_t size_of(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  if (dtype == DType::f32) return 4;
  return dtype == DType::byte ? 1 : 2;
}

PYREP_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PYREP_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
PYREP_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
PYREP_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// One loss per row, and its reduction. All pointers are to the accumulator type.
struct RowLosses {
  int64_t count;
  double divisor;    // the row count for "mean", otherwise 1
  void* rows;        // forward: [count]
  void* total;       // forward: sum(rows) / divisor; null for "none"
  const void* grad;  // backward: [count] for "none", otherwise one value
  int64_t grad_step;
};

template <class Acc>
PYREP_INLINE Acc row_gradient(const RowLosses& losses, int64_t row) {
  return static_cast<const Acc*>(losses.grad)[row * losses.grad_step] / Acc(losses.divisor);
}

}  // namespace pyrep
