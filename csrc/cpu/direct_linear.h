// `Linear` for one tile of so few rows that packing the weight would take longer than using it.
// There is a single part, whose threads share out the weight within each product.
#pragma once

#include "cpu/linear.h"
#include "cpu/phases.h"

namespace pyrep::PYREP_ISA {

template <class T>
struct Matrix {
  T* data;
  int64_t step;
  Matrix(T* first, int64_t row_step) : data(first), step(row_step) {}
};

template <class Acc>
class DirectLinear {
  using V = Vec<Acc>;
  static constexpr int kRows = 3, kColumns = 4;  // of a tile of gradients, whose columns are vectors
  // Tiles go back to the same piece of a matrix while it is in the first cache. A piece is a band of rows
  // by a block of columns, or a tile's rows by a run.
  static constexpr int64_t kBand = 20 * kRows, kBlock = kColumns * kCacheLine / sizeof(Acc), kRun = 4096 / sizeof(Acc);

 public:
  DirectLinear() = default;
  DirectLinear(const Layer& layer, DType dtype, int64_t first_column, int64_t inputs, int threads)
      : layer_(&layer), dtype_(dtype), first_column_(first_column), inputs_(inputs), threads_(threads) {}

  void prepare(const Parts&) const {}

  void forward(const Rows<Acc>& x, int64_t count, Panels<Acc> start, const Rows<Acc>& y, PairScratch<Acc>) const {
    share(layer_->width, kCacheLine / sizeof(Acc), count, [&](int64_t begin, int64_t end) {
      weight().with_pointer(first_column_, [&](const auto* weight) {
        for (int64_t column = begin; column < end; column += kStreamed) {
          decltype(weight) outputs[kStreamed];
          for (int c = 0; c < kStreamed; ++c)
            outputs[c] = weight + smaller(column + c, layer_->width - 1) * layer_->inputs;
          for (int64_t first = 0; first < inputs_; first += kRun) {
            const Run run{first, first, smaller(kRun, inputs_ - first)};
            const Panels<Acc> from = first ? Panels<Acc>(y) : start;
            // The last tile may reach into the padding.
            for (int64_t row = 0; row < count; row += kHeld)
              dot_tile(x.from(row), count - row, outputs, &run, &run + 1, [&](int r, int c, Acc product) PYREP_ALWAYS {
                y[row + r][column + c] = product + (from.data ? from.data[(row + r) * from.row_step + column + c] : 0);
              });
          }
        }
      });
    });
  }

  void input_gradient(const Rows<Acc>& y_grad, int64_t count, Panels<Acc> start, const Rows<Acc>& x_grad,
                      PairScratch<Acc>) const {
    share(inputs_, kColumns * kLanes<Acc>, count, [&](int64_t begin, int64_t end) {
      weight().with_pointer(first_column_, [&](const auto* weight) {
        for (int64_t first = 0; first < layer_->width; first += kBand)
          for (int64_t column = begin; column < end; column += kBlock)
            for (int64_t row = 0; row < count; row += kRows)
              mix_rows<kRows>(count - row, smaller(kBand, layer_->width - first), {y_grad[row] + first, y_grad.step, 1},
                              Matrix(weight + first * layer_->inputs, layer_->inputs),
                              (first ? Panels<Acc>(x_grad) : start).from(row, 0), Matrix(x_grad[row], x_grad.step),
                              column, smaller(end, column + kBlock));
      });
    });
  }

  // Writes the whole gradient, since no other tile follows.
  void add_weight_gradient(const Rows<Acc>& y_grad, const Rows<Acc>& x, int64_t count, PairScratch<Acc>) {
    if (!layer_->grads.weight) return;
    share(layer_->width, kRows, count, [&](int64_t begin, int64_t end) {
      gradient().with_pointer(first_column_, [&](auto* grad) {
        for (int64_t first = begin; first < end; first += kBand)
          for (int64_t column = 0; column < inputs_; column += 2 * kBlock)
            for (int64_t row = first; row < smaller(end, first + kBand); row += kRows)
              mix_rows<kRows>(end - row, count, {y_grad.data + row, 1, y_grad.step}, Matrix(x.data, x.step), {},
                              Matrix(grad + row * layer_->inputs, layer_->inputs), column,
                              smaller(inputs_, column + 2 * kBlock));
      });
    });
    written_ = true;
  }

  void close_weight_gradient() const {
    if (!layer_->grads.weight || written_) return;
    for (int64_t row = 0; row < layer_->width; ++row) gradient().clear(row * layer_->inputs + first_column_, inputs_);
  }

  void write_weight_gradient(const Parts&) const {}

 private:
  Tensor<Acc> weight() const { return {layer_->values.weight, dtype_}; }
  Tensor<Acc> gradient() const { return {layer_->grads.weight, dtype_}; }

  // Calls body(begin, end) on each thread's whole units of [0, size).
  template <class Body>
  void share(int64_t size, int64_t unit, int64_t count, Body body) const {
    const int64_t units = ceil_div(size, unit);
    const double work = double(count + 8) * inputs_ * layer_->width;  // reading a weight costs as much as 8 uses
    const int parts = part_count({threads_, 0, nullptr}, units, work, kWorkPerThread / 2);
    for_each_part(parts, [&](int part) {
      body(unit * part_start(units, part, parts), smaller(size, unit * part_start(units, part + 1, parts)));
    });
  }

  // out = start + a b, for up to kCount rows, along the columns from `begin` to `end`.
  template <int kCount, class From, class To>
  PYREP_ALWAYS static void mix_rows(int64_t rows, int64_t depth, const Strided<Acc> a, const Matrix<From> b,
                                    const Panels<Acc> start, const Matrix<To> out, int64_t begin, int64_t end) {
    if constexpr (kCount > 1)
      if (rows < kCount) return mix_rows<kCount - 1>(rows, depth, a, b, start, out, begin, end);
    const auto tile = [&]<int kVectors>(int64_t column, auto lanes) PYREP_ALWAYS {
      V sums[kCount][kVectors] = {};
      for (int64_t k = 0; k < depth; ++k) {
        V left[kCount];
#pragma GCC unroll 3
        for (int r = 0; r < kCount; ++r) left[r] = splat(a.data[r * a.row_step + k * a.depth_step]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const V right = load(b.data + k * b.step + column + v * kLanes<Acc>, lanes);
#pragma GCC unroll 3
          for (int r = 0; r < kCount; ++r) sums[r][v] += left[r] * right;
        }
      }
#pragma GCC unroll 3
      for (int r = 0; r < kCount; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = column + v * kLanes<Acc>;
          if (start.data) sums[r][v] += load(start.data + r * start.row_step + at);
          store(out.data + r * out.step + at, sums[r][v], lanes);
        }
    };
    for (; begin + kColumns * kLanes<Acc> <= end; begin += kColumns * kLanes<Acc>)
      tile.template operator()<kColumns>(begin, Whole{});
    for_each_vector<Acc>(begin, end,
                         [&](int64_t i, auto lanes) PYREP_ALWAYS { tile.template operator()<1>(i, lanes); });
  }

  const Layer* layer_ = nullptr;
  DType dtype_{};
  int64_t first_column_ = 0, inputs_ = 0;
  int threads_ = 1;
  bool written_ = false;
};

}  // namespace pyrep::PYREP_ISA
