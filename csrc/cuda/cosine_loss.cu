// A team takes each row, forward and backward.
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

template <class P>
__device__ CosineSums<float> row_sums(const CosineLoss& op, const Team& team, int64_t row, float pred_zoom,
                                      float target_zoom) {
  float totals[3];
  team.sum_series<P::kSize>(op.width, totals, [&](int64_t i, float* sums) {
    const auto pred = P::load(op.pred, row * op.width + i), target = P::load(op.target, row * op.width + i);
    for (int k = 0; k < P::kSize; ++k) {
      const float p = pred[k] * pred_zoom, t = target[k] * target_zoom;
      sums[0] += p * p;
      sums[1] += t * t;
      sums[2] += p * t;
    }
  });
  return {totals[0], totals[1], totals[2], pred_zoom, target_zoom};
}

template <class P>
__device__ float row_zoom(const void* tensor, int64_t width, const Team& team, int64_t row) {
  float peak = 0;
  for (int64_t i = team.member * P::kSize; i < width; i += team.size * P::kSize) {
    const auto values = P::load(tensor, row * width + i);
    for (int k = 0; k < P::kSize; ++k) peak = fmaxf(peak, fabsf(values[k]));
  }
  return zoom_for(team.reduce(peak, [](float a, float b) { return fmaxf(a, b); }));
}

template <class P>
PYREP_KERNEL cosine_forward_kernel(const CosineLoss op) {
  const Team team(team_size(op.width / P::kSize));
  for (int64_t row = team.first_row(); row < op.losses.count; row += team.row_step()) {
    auto sums = row_sums<P>(op, team, row, 1, 1);
    if (needs_zoom(sums)) {
      const float pred_zoom = row_zoom<P>(op.pred, op.width, team, row);
      sums = row_sums<P>(op, team, row, pred_zoom, row_zoom<P>(op.target, op.width, team, row));
    }
    if (team.member == 0) finish_cosine_row<Math>(op, row, sums);
  }
}

template <class P>
PYREP_KERNEL cosine_backward_kernel(const CosineLoss op) {
  const Team team(team_size(op.width / P::kSize));
  for (int64_t row = team.first_row(); row < op.losses.count; row += team.row_step()) {
    const auto kept = static_cast<const CosineRow<float>*>(op.kept)[row];
    const float grad = row_gradient<float>(op.losses, row), force = -grad * cosine_weight<float>(op, row);
    if (op.weight_grad && team.member == 0) static_cast<float*>(op.weight_grad)[row] = -grad * kept.cosine;
    if (!op.pred_grad && !op.target_grad) continue;
    for (int64_t i = team.member * P::kSize; i < op.width; i += team.size * P::kSize) {
      const int64_t at = row * op.width + i;
      const auto p = P::load(op.pred, at), t = P::load(op.target, at);
      P::store(op.pred_grad, at, [&](int k) { return cosine_gradient(p[k], kept.pred, t[k], kept.target, force); });
      P::store(op.target_grad, at, [&](int k) { return cosine_gradient(t[k], kept.target, p[k], kept.pred, force); });
    }
  }
}

void launch_rows(const CosineLoss& op, const Launch& launch, bool backward) {
  with_pack(op.dtype, op.width, {op.pred, op.target, op.pred_grad, op.target_grad}, [&](auto pack) {
    using P = decltype(pack);
    launch_kernel(backward ? cosine_backward_kernel<P> : cosine_forward_kernel<P>, launch,
                  team_blocks(op.losses.count, op.width / P::kSize), kTeamSharedBytes, op);
  });
}

}  // namespace

void cosine_loss_forward(const CosineLoss& op, const Launch& launch) {
  launch_rows(op, launch, false);
  reduce_losses(op.losses, launch);
}

void cosine_loss_backward(const CosineLoss& op, const Launch& launch) { launch_rows(op, launch, true); }

}  // namespace pyrep::cuda
