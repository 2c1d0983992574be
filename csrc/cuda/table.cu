#include "cuda/launch.cuh"

namespace pyrep::cuda {

Kernels kernels() {
  Kernels table{};
  table.name = "cuda";
  table.cuda = true;
  PYREP_CUDA_KERNELS(PYREP_ASSIGN_KERNEL)
  return table;
}

}  // namespace pyrep::cuda
