// A block takes each query, and its threads count their own keys.
#include "cuda/distances.cuh"

namespace pyrep::cuda {
namespace {

PYREP_KERNEL count_closer_kernel(const CountCloser op) {
  const Distances& all = op.distances;
  const Team block(kBlock);
  for (int64_t query = blockIdx.x; query < all.query_count; query += gridDim.x) {
    const float bar = distance_to(all, query, static_cast<const float*>(op.matches) + query * all.width, 1);
    int64_t closer = 0, tied = 0;
    for (int64_t key = threadIdx.x; key < all.key_count; key += kBlock) {
      const float distance = key_distance(all, query, key);
      closer += distance < bar;
      tied += distance == bar;
    }
    closer = block.sum(closer);
    tied = block.sum(tied);
    if (threadIdx.x == 0) {
      op.counts[2 * query] = closer;
      op.counts[2 * query + 1] = tied;
    }
  }
}

}  // namespace

void count_closer(const CountCloser& op, const Launch& launch) {
  launch_kernel(count_closer_kernel, launch, op.distances.query_count, kTeamSharedBytes, op);
}

}  // namespace pyrep::cuda
