// Which of the compiled backends this machine can run. Compiled for the baseline instruction set.
#pragma once

#include <vector>

#include "kernels.h"

namespace pyrep {

namespace baseline {
Kernels kernels(const char* name);
}
namespace avx2 {
Kernels kernels(const char* name);
}
namespace avx512 {
Kernels kernels(const char* name);
}
namespace avx512_bf16 {
Kernels kernels(const char* name);
}
namespace cuda {
Kernels kernels();
}

// Slowest first. Each test covers the flags that CMakeLists.txt gives that set.
inline std::vector<Kernels> cpu_backends() {
#if defined(__aarch64__)
  return {baseline::kernels("neon")};
#else
  std::vector<Kernels> found{baseline::kernels("baseline")};
#define HAS __builtin_cpu_supports
#ifdef PYREP_WITH_avx2
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (!(HAS("avx2") && HAS("fma"))) return found;
  found.push_back(avx2::kernels("avx2"));
#endif
#ifdef PYREP_WITH_avx512
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("bmi2"))) return found;
  found.push_back(avx512::kernels("avx512"));
#endif
#ifdef PYREP_WITH_avx512_bf16
  if (HAS("avx512bf16")) found.push_back(avx512_bf16::kernels("avx512_bf16"));
#endif
#undef HAS
  return found;
#endif
}

}  // namespace pyrep
