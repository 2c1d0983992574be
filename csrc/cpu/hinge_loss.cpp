// Threads take runs of rows. Forward reads each input once, and so does backward.
#include "cpu/parallel.h"
#include "cpu/reduce.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class T>
struct Inputs {
  const T *pred, *target, *negative, *anchor;

  explicit Inputs(const HingeLoss& op)
      : pred(static_cast<const T*>(op.pred)),
        target(static_cast<const T*>(op.target)),
        negative(static_cast<const T*>(op.negative)),
        anchor(op.anchor ? static_cast<const T*>(op.anchor) : target) {}

  PYREP_ALWAYS auto near(int64_t at, auto lanes) const { return load(pred + at, lanes) - load(target + at, lanes); }
  PYREP_ALWAYS auto far(int64_t at, auto lanes) const { return load(negative + at, lanes) - load(anchor + at, lanes); }
};

template <class T>
void forward_rows(const HingeLoss op, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const Inputs<T> in(op);
  for (int64_t row = begin; row < end; ++row) {
    Acc squares[2];
    sum_series(op.width, squares, [&](int64_t i, auto lanes, Vec<Acc>* sums) PYREP_ALWAYS {
      const auto near = in.near(row * op.width + i, lanes), far = in.far(row * op.width + i, lanes);
      sums[0] += near * near;
      sums[1] += far * far;
    });
    finish_hinge_row(op, row, squares[0], squares[1]);
  }
}

template <class T>
void backward_rows(const HingeLoss op, int64_t begin, int64_t end) {
  const Inputs<T> in(op);
  for (int64_t row = begin; row < end; ++row) {
    const auto forces = hinge_forces<AccOf<T>>(op, row);
    const int64_t first = row * op.width;
    for_each_vector<T>(first, first + row_reach<T>(op.width, end - row), [&](int64_t at, auto lanes) PYREP_ALWAYS {
      const auto pull = forces.pull * in.near(at, lanes), push = forces.push * in.far(at, lanes);
      const auto write = [&](void* grad, auto value) PYREP_ALWAYS {
        if (grad) store(static_cast<T*>(grad) + at, value, lanes);
      };
      write(op.pred_grad, pull);
      write(op.target_grad, op.anchor ? -pull : -pull - push);
      write(op.negative_grad, push);
      write(op.anchor_grad, -push);
    });
  }
}

}  // namespace

void hinge_loss_forward(const HingeLoss& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.losses.count, op.width,
                  [&](int64_t begin, int64_t end) { forward_rows<T>(op, begin, end); });
    reduce_losses<AccOf<T>>(op.losses);
  });
}

void hinge_loss_backward(const HingeLoss& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.losses.count, op.width,
                  [&](int64_t begin, int64_t end) { backward_rows<T>(op, begin, end); });
  });
}

}  // namespace pyrep::PYREP_ISA
