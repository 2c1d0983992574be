// A team takes each row, forward and backward.
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

template <class P>
PYREP_KERNEL rescale_forward_kernel(const Rescale op) {
  const Team team(team_size(op.width / P::kSize));
  for (int64_t r = team.first_row(); r < op.rows; r += team.row_step()) {
    const int64_t begin = r * op.width + team.member * P::kSize, end = (r + 1) * op.width, step = team.size * P::kSize;
    Extremes<float> found{INFINITY, -INFINITY};
    for (int64_t at = begin; at < end; at += step) {
      const auto x = P::load(op.x, at);
      for (int k = 0; k < P::kSize; ++k) found = {lower(found.low, x[k]), higher(found.high, x[k])};
    }
    found.low = team.reduce(found.low, [](float a, float b) { return lower(a, b); });
    found.high = team.reduce(found.high, [](float a, float b) { return higher(a, b); });
    if (team.member == 0) static_cast<Extremes<float>*>(op.extremes)[r] = found;
    const auto row = rescaled_row(op, found);
    for (int64_t at = begin; at < end; at += step) {
      const auto x = P::load(op.x, at);
      P::store(op.out, at, [&](int k) { return rescaled(row, x[k]); });
    }
  }
}

template <class P>
PYREP_KERNEL rescale_backward_kernel(const Rescale op) {
  const Team team(team_size(op.width / P::kSize));
  for (int64_t r = team.first_row(); r < op.rows; r += team.row_step()) {
    const int64_t first = r * op.width;
    auto row = rescaled_row(op, static_cast<const Extremes<float>*>(op.extremes)[r]);
    float totals[kRescaleSums];
    team.sum_series<P::kSize>(op.width, totals, [&](int64_t i, float* sums) {
      const auto x = P::load(op.x, first + i), grad = P::load(op.out, first + i);
      for (int k = 0; k < P::kSize; ++k) add_rescale_terms(row, x[k], grad[k], 1.f, sums);
    });
    share_extremes(row, totals);
    for (int64_t i = team.member * P::kSize; i < op.width; i += team.size * P::kSize) {
      const auto x = P::load(op.x, first + i), grad = P::load(op.out, first + i);
      P::store(op.x_grad, first + i, [&](int k) { return rescale_gradient(row, x[k], grad[k]); });
    }
  }
}

}  // namespace

void rescale(const Rescale& op, const Launch& launch) {
  with_pack(op.dtype, op.width, {op.x, op.out, op.x_grad}, [&](auto pack) {
    using P = decltype(pack);
    launch_kernel(op.x_grad ? rescale_backward_kernel<P> : rescale_forward_kernel<P>, launch,
                  team_blocks(op.rows, op.width / P::kSize), kTeamSharedBytes, op);
  });
}

}  // namespace pyrep::cuda
