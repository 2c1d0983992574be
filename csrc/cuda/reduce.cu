// One block adds up the rows' losses.
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

PYREP_KERNEL total_kernel(const RowLosses losses) {
  float total[1];
  Team(kBlock).sum_series<1>(losses.count, total,
                             [&](int64_t i, float* sums) { sums[0] += static_cast<const float*>(losses.rows)[i]; });
  if (threadIdx.x == 0) *static_cast<float*>(losses.total) = total[0] / float(losses.divisor);
}

}  // namespace

void reduce_losses(const RowLosses& losses, const Launch& launch) {
  if (losses.total) launch_kernel(total_kernel, launch, 1, kTeamSharedBytes, losses);
}

}  // namespace pyrep::cuda
