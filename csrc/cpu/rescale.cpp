// Threads take runs of rows, and pass over each twice while it is in cache.
#include "cpu/parallel.h"
#include "cpu/reduce.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class T>
Extremes<AccOf<T>> extremes_of(const T* x, int64_t width) {
  using V = Vec<AccOf<T>>;
  const V first = splat(load(x, 1)[0]);
  V low = first, high = first, spoiled{};  // NaNs are kept apart, so that the loop has plain minima and maxima
  for_each_vector<T>(0, width, [&](int64_t i, auto lanes) PYREP_ALWAYS {
    const V value = only(splat(AccOf<T>(1)), lanes) > 0 ? load(x + i, lanes) : first;
    low = value < low ? value : low;
    high = value > high ? value : high;
    spoiled = value != value ? value : spoiled;
  });
  const auto nan = sum_lanes<AccOf<T>>(spoiled);
  return {nan + join_lanes<AccOf<T>>(low, [](auto a, auto b) PYREP_ALWAYS { return a < b ? a : b; }),
          nan + join_lanes<AccOf<T>>(high, [](auto a, auto b) PYREP_ALWAYS { return a > b ? a : b; })};
}

template <class T>
void forward_rows(const Rescale op, int64_t begin, int64_t end) {
  for (int64_t r = begin; r < end; ++r) {
    const T* x = static_cast<const T*>(op.x) + r * op.width;
    T* out = static_cast<T*>(op.out) + r * op.width;
    const auto row = rescaled_row(op, static_cast<Extremes<AccOf<T>>*>(op.extremes)[r] = extremes_of(x, op.width));
    for_each_vector<T>(0, row_reach<T>(op.width, end - r), [&](int64_t i, auto lanes) PYREP_ALWAYS {
      store(out + i, rescaled(row, load(x + i, lanes)), lanes);
    });
  }
}

template <class T>
void backward_rows(const Rescale op, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  for (int64_t r = begin; r < end; ++r) {
    const T *x = static_cast<const T*>(op.x) + r * op.width, *grad = static_cast<const T*>(op.out) + r * op.width;
    T* x_grad = static_cast<T*>(op.x_grad) + r * op.width;
    auto row = rescaled_row(op, static_cast<const Extremes<Acc>*>(op.extremes)[r]);
    Acc totals[kRescaleSums];
    sum_series(op.width, totals, [&](int64_t i, auto lanes, Vec<Acc>* sums) PYREP_ALWAYS {
      add_rescale_terms(row, load(x + i, lanes), load(grad + i, lanes), only(splat(Acc(1)), lanes), sums);
    });
    share_extremes(row, totals);
    for_each_vector<T>(0, row_reach<T>(op.width, end - r), [&](int64_t i, auto lanes) PYREP_ALWAYS {
      store(x_grad + i, rescale_gradient(row, load(x + i, lanes), load(grad + i, lanes)), lanes);
    });
  }
}

}  // namespace

void rescale(const Rescale& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.rows, op.width, [&](int64_t begin, int64_t end) {
      (op.x_grad ? backward_rows<T> : forward_rows<T>)(op, begin, end);
    });
  });
}

}  // namespace pyrep::PYREP_ISA
