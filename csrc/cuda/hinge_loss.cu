// Forward gives each row to a team. Backward gives each pack of values to a thread.
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

template <class P>
struct Gaps {
  typename P::Values near, far;

  __device__ Gaps(const HingeLoss& op, int64_t at) : near(P::load(op.pred, at)), far(P::load(op.negative, at)) {
    const auto target = P::load(op.target, at), anchor = op.anchor ? P::load(op.anchor, at) : target;
    for (int k = 0; k < P::kSize; ++k) {
      near[k] -= target[k];
      far[k] -= anchor[k];
    }
  }
};

template <class P>
PYREP_KERNEL hinge_forward_kernel(const HingeLoss op) {
  const Team team(team_size(op.width / P::kSize));
  for (int64_t row = team.first_row(); row < op.losses.count; row += team.row_step()) {
    float squares[2];
    team.sum_series<P::kSize>(op.width, squares, [&](int64_t i, float* sums) {
      const Gaps<P> gaps(op, row * op.width + i);
      for (int k = 0; k < P::kSize; ++k) {
        sums[0] += gaps.near[k] * gaps.near[k];
        sums[1] += gaps.far[k] * gaps.far[k];
      }
    });
    if (team.member == 0) finish_hinge_row(op, row, squares[0], squares[1]);
  }
}

template <class P>
PYREP_KERNEL hinge_backward_kernel(const HingeLoss op) {
  const int64_t size = op.losses.count * op.width;
  for (int64_t at = grid_thread() * P::kSize; at < size; at += grid_threads() * P::kSize) {
    const auto forces = hinge_forces<float>(op, at / op.width);
    const Gaps<P> gaps(op, at);
    const auto pull = [&](int k) { return forces.pull * gaps.near[k]; };
    const auto push = [&](int k) { return forces.push * gaps.far[k]; };
    P::store(op.pred_grad, at, pull);
    P::store(op.target_grad, at, [&](int k) { return op.anchor ? -pull(k) : -pull(k) - push(k); });
    P::store(op.negative_grad, at, push);
    P::store(op.anchor_grad, at, [&](int k) { return -push(k); });
  }
}

template <class Body>
void with_pack(const HingeLoss& op, Body body) {
  cuda::with_pack(
      op.dtype, op.width,
      {op.pred, op.target, op.negative, op.anchor, op.pred_grad, op.target_grad, op.negative_grad, op.anchor_grad},
      body);
}

}  // namespace

void hinge_loss_forward(const HingeLoss& op, const Launch& launch) {
  with_pack(op, [&](auto pack) {
    const int64_t blocks = team_blocks(op.losses.count, op.width / pack.kSize);
    launch_kernel(hinge_forward_kernel<decltype(pack)>, launch, blocks, kTeamSharedBytes, op);
  });
  reduce_losses(op.losses, launch);
}

void hinge_loss_backward(const HingeLoss& op, const Launch& launch) {
  with_pack(op, [&](auto pack) {
    const int64_t blocks = ceil_div(op.losses.count * op.width, pack.kSize * kBlock);
    launch_kernel(hinge_backward_kernel<decltype(pack)>, launch, blocks, 0, op);
  });
}

}  // namespace pyrep::cuda
