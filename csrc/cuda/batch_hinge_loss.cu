// A block takes each query. In backward its threads put a stretch of keys' forces in shared
// memory, and then its warps take the dimensions in turn and sum along that stretch.
#include "cuda/distances.cuh"

namespace pyrep::cuda {
namespace {

constexpr int kKeyStretch = 4 * kBlock;

PYREP_KERNEL batch_hinge_forward_kernel(const BatchHingeLoss op) {
  const Distances& all = op.distances;
  for (int64_t query = blockIdx.x; query < all.query_count; query += gridDim.x) {
    float total[1];
    Team(kBlock).sum_series<1>(all.key_count, total, [&](int64_t key, float* sums) {
      if (key != query) sums[0] += hinge(batch_hinge_slack<float>(op, key_distance(all, query, key)));
    });
    if (threadIdx.x == 0) static_cast<float*>(op.sums)[query] = total[0];
  }
}

PYREP_KERNEL batch_hinge_backward_kernel(const BatchHingeLoss op) {
  const Distances& all = op.distances;
  const Team warp(kWarp);
  float* forces = shared_memory<float>();
  for (int64_t query = blockIdx.x; query < all.query_count; query += gridDim.x) {
    const float* values = static_cast<const float*>(all.queries) + query * all.width;
    float* out = static_cast<float*>(op.queries_grad) + query * all.width;
    for (int64_t first = 0; first < all.key_count; first += kKeyStretch) {
      const int count = int(smaller(kKeyStretch, all.key_count - first));
      for (int i = threadIdx.x; i < count; i += kBlock) {
        const int64_t key = first + i;
        const float grad = static_cast<const float*>(op.sums_grad)[op.swapped ? key : query];
        forces[i] = key == query ? 0 : batch_hinge_force<float>(op, key_distance(all, query, key), grad);
      }
      __syncthreads();
      for (int64_t k = threadIdx.x / kWarp; k < all.width; k += kBlock / kWarp) {
        float sum = 0;
        for (int i = warp.member; i < count; i += kWarp)
          sum += forces[i] * (values[k] - key_values(all, first + i)[k * kKeyPanel]);
        sum = warp.sum(sum);
        if (warp.member == 0) out[k] = first ? out[k] + sum : sum;
      }
      __syncthreads();
    }
  }
}

}  // namespace

void batch_hinge_loss_forward(const BatchHingeLoss& op, const Launch& launch) {
  launch_kernel(batch_hinge_forward_kernel, launch, op.distances.query_count, kTeamSharedBytes, op);
}

void batch_hinge_loss_backward(const BatchHingeLoss& op, const Launch& launch) {
  launch_kernel(batch_hinge_backward_kernel, launch, op.distances.query_count, kKeyStretch * sizeof(float), op);
}

}  // namespace pyrep::cuda
