// Threads take runs of rows. Forward takes both norms and the dot product in one pass, and keeps
// five numbers a row, from which backward is one more pass.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/reduce.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class T, class Acc>
PYREP_INLINE CosineSums<Acc> row_sums(const T* pred, const T* target, int64_t width, Acc pred_zoom, Acc target_zoom) {
  Acc totals[3];
  sum_series(width, totals, [&](int64_t i, auto lanes, Vec<Acc>* sums) PYREP_ALWAYS {
    const auto p = load(pred + i, lanes) * pred_zoom, t = load(target + i, lanes) * target_zoom;
    sums[0] += p * p;
    sums[1] += t * t;
    sums[2] += p * t;
  });
  return {totals[0], totals[1], totals[2], pred_zoom, target_zoom};
}

template <class T>
AccOf<T> row_zoom(const T* row, int64_t width) {
  Vec<AccOf<T>> peaks{};
  for_each_vector<T>(0, width, [&](int64_t i, auto lanes) {
    const auto value = load(row + i, lanes), magnitude = value < 0 ? -value : value;
    peaks = magnitude > peaks ? magnitude : peaks;
  });
  AccOf<T> peak = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  return zoom_for(peak);
}

template <class T>
void forward_rows(const CosineLoss op, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  for (int64_t row = begin; row < end; ++row) {
    const T* pred = static_cast<const T*>(op.pred) + row * op.width;
    const T* target = static_cast<const T*>(op.target) + row * op.width;
    auto sums = row_sums(pred, target, op.width, Acc(1), Acc(1));
    if (needs_zoom(sums)) sums = row_sums(pred, target, op.width, row_zoom(pred, op.width), row_zoom(target, op.width));
    finish_cosine_row<Math<Acc>>(op, row, sums);
  }
}

template <class T>
void backward_rows(const CosineLoss op, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  for (int64_t row = begin; row < end; ++row) {
    const auto kept = static_cast<const CosineRow<Acc>*>(op.kept)[row];
    const Acc grad = row_gradient<Acc>(op.losses, row), force = -grad * cosine_weight<Acc>(op, row);
    if (op.weight_grad) static_cast<Acc*>(op.weight_grad)[row] = -grad * kept.cosine;
    if (!op.pred_grad && !op.target_grad) continue;
    for_each_vector<T>(row * op.width, (row + 1) * op.width, [&](int64_t at, auto lanes) PYREP_ALWAYS {
      const auto p = load(static_cast<const T*>(op.pred) + at, lanes);
      const auto t = load(static_cast<const T*>(op.target) + at, lanes);
      if (T* to = static_cast<T*>(op.pred_grad))
        store(to + at, cosine_gradient(p, kept.pred, t, kept.target, force), lanes);
      if (T* to = static_cast<T*>(op.target_grad))
        store(to + at, cosine_gradient(t, kept.target, p, kept.pred, force), lanes);
    });
  }
}

}  // namespace

void cosine_loss_forward(const CosineLoss& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.losses.count, op.width,
                  [&](int64_t begin, int64_t end) { forward_rows<T>(op, begin, end); });
    reduce_losses<AccOf<T>>(op.losses);
  });
}

void cosine_loss_backward(const CosineLoss& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.losses.count, op.width,
                  [&](int64_t begin, int64_t end) { backward_rows<T>(op, begin, end); });
  });
}

}  // namespace pyrep::PYREP_ISA
