// What follows a layer's matrix product, over a tile of edges: LayerNorm and the activation.
#pragma once

#include "cpu/math.h"
#include "cpu/rows.h"

namespace pyrep::PYREP_ISA {

constexpr int kEdgeTile = 96;

// Finds an edge's row: its own in the tile, or that of one of its nodes.
template <class Acc>
struct EdgeRows {
  Acc* data = nullptr;
  int64_t step = 0;
  const int64_t* nodes = nullptr;

  EdgeRows() = default;
  EdgeRows(const Rows<Acc>& rows, const int64_t* node_of_edge = nullptr)
      : data(rows.data), step(rows.step), nodes(node_of_edge) {}

  PYREP_ALWAYS Acc* operator[](int edge) const { return data + (nodes ? nodes[edge] : edge) * step; }
};

// Where a stage reads and writes. Rows without data are skipped.
template <class Acc>
struct StageRows {
  EdgeRows<Acc> input, addend;  // the stage's input is their sum
  EdgeRows<Acc> out;            // added to, if it is by node
  EdgeRows<Acc> out_grad;
  EdgeRows<Acc> input_grad, addend_grad;  // added to, if there is an addend
};

template <class Acc>
class Stage {
  using V = Vec<Acc>;

 public:
  Stage() = default;
  Stage(const Layer& layer, Arena& own) : layer_(&layer), values_(own, kRowCount, layer.width) {}

  Acc* bias() const { return values_[kBias]; }
  Acc* bias_grad() const { return values_[kBiasGrad]; }

  void prepare(DType dtype) const {
    values_.clear(kRowCount);
    values_.fill(kScale, 1);
    const LayerTensors& from = layer_->values;
    if (from.bias) Tensor<Acc>{from.bias, dtype}.read(0, layer_->width, bias());
    if (from.scale) Tensor<Acc>{from.scale, dtype}.read(0, layer_->width, values_[kScale]);
    if (from.shift) Tensor<Acc>{from.shift, dtype}.read(0, layer_->width, values_[kShift]);
  }

  void write_gradients(DType dtype, const Parts& parts) const {
    const LayerTensors& to = layer_->grads;
    if (to.bias) parts.write_total<Acc>(bias_grad(), layer_->width, {to.bias, dtype}, 0);
    if (to.scale) parts.write_total<Acc>(values_[kScaleGrad], layer_->width, {to.scale, dtype}, 0);
    if (to.shift) parts.write_total<Acc>(values_[kShiftGrad], layer_->width, {to.shift, dtype}, 0);
  }

  void forward(const StageRows<Acc>& rows, int count) {
    specialise(rows, [&]<Activation kActivation, bool kAddend>() {
      if (!layer_->normalised) return forward_rows<kActivation, kAddend, false>(rows, count);
      measure<kAddend>(rows, count);
      forward_rows<kActivation, kAddend, true>(rows, count);
    });
  }

  // Also adds the stage's output to `rows.out`, if given, since it is at hand.
  void backward(const StageRows<Acc>& rows, int count) {
    specialise(rows, [&]<Activation kActivation, bool kAddend>() {
      if (!layer_->normalised) return backward_plain<kActivation, kAddend>(rows, count);
      measure<kAddend>(rows, count);
      backward_normalised<kActivation, kAddend>(rows, count);
    });
  }

 private:
  enum Row {
    kBias,
    kScale,
    kShift,
    kBiasGrad,
    kScaleGrad,
    kShiftGrad,
    kTileScaleGrad,
    kTileShiftGrad,
    kNormalGrad,
    kRowCount
  };

  // Only ReLU is cheap enough to gain from its own loops. `count` stands for all the others.
  template <class Body>
  void specialise(const StageRows<Acc>& rows, Body body) const {
    const bool relu = layer_->activation == Activation::relu, addend = rows.addend.data;
    if (relu && addend) body.template operator()<Activation::relu, true>();
    else if (relu) body.template operator()<Activation::relu, false>();
    else if (addend) body.template operator()<Activation::count, true>();
    else body.template operator()<Activation::count, false>();
  }

  template <Activation kActivation>
  Activation activation() const {
    return kActivation == Activation::count ? layer_->activation : kActivation;
  }

  template <bool kAddend>
  PYREP_ALWAYS static auto input_of(const StageRows<Acc>& rows, int edge) {
    return [input = rows.input[edge], addend = kAddend ? rows.addend[edge] : nullptr](int64_t i)
               PYREP_ALWAYS { return kAddend ? load(input + i) + load(addend + i) : load(input + i); };
  }

  template <bool kAddend>
  PYREP_ALWAYS static auto gradient_writer(const StageRows<Acc>& rows, int edge) {
    return [input = rows.input_grad[edge], addend = kAddend ? rows.addend_grad[edge] : nullptr](int64_t i, V grad)
               PYREP_ALWAYS {
                 store(input + i, kAddend ? load(input + i) + grad : grad);
                 if (kAddend) store(addend + i, load(addend + i) + grad);
               };
  }

  // Means and inverse deviations, in two passes, and four edges at a time to hide latency.
  template <bool kAddend>
  __attribute__((noinline)) void measure(const StageRows<Acc> rows, int count) {
    constexpr int kRows = 4;
    const int64_t width = layer_->width;
    const Acc share = Acc(1) / width, eps = Acc(layer_->eps);
    for (int first = 0; first < count; first += kRows) {
      const auto row = [&](int r) { return input_of<kAddend>(rows, int(smaller(first + r, count - 1))); };
      const decltype(row(0)) input[kRows] = {row(0), row(1), row(2), row(3)};
      V sums[kRows] = {}, squares[kRows] = {};
      Acc means[kRows];
      for_each_vector<Acc>(0, width, [&](int64_t i, auto lanes) PYREP_ALWAYS {
        for (int r = 0; r < kRows; ++r) sums[r] += only(input[r](i), lanes);
      });
      for (int r = 0; r < kRows; ++r) means[r] = sum_lanes<Acc>(sums[r]) * share;
      for_each_vector<Acc>(0, width, [&](int64_t i, auto lanes) PYREP_ALWAYS {
        for (int r = 0; r < kRows; ++r) {
          const V centred = only(input[r](i) - means[r], lanes);
          squares[r] += centred * centred;
        }
      });
      for (int r = 0; r < kRows; ++r) {
        means_[first + r] = means[r];
        inverses_[first + r] = sum_lanes<Acc>(squares[r]) * share + eps;
      }
    }
    for (int edge = 0; edge < count; ++edge) inverses_[edge] = 1 / Math<Acc>::root(inverses_[edge]);
  }

  template <Activation kActivation, bool kAddend, bool kNormalised>
  __attribute__((noinline)) void forward_rows(const StageRows<Acc> rows, int count) const {
    const Activation function = activation<kActivation>();
    const int64_t width = layer_->width;
    const Acc *scale = values_[kScale], *shift = values_[kShift];
    for (int edge = 0; edge < count; ++edge) {
      const auto input = input_of<kAddend>(rows, edge);
      const Acc mean = kNormalised ? means_[edge] : 0, inverse = kNormalised ? inverses_[edge] : 0;
      Acc* out = rows.out[edge];
      for (int64_t i = 0; i < width; i += kLanes<Acc>) {
        V x = input(i);
        if (kNormalised) x = (x - mean) * inverse * load(scale + i) + load(shift + i);
        x = activate<Math<Acc>>(function, x);
        store(out + i, rows.out.nodes ? load(out + i) + x : x);
      }
    }
  }

  template <Activation kActivation, bool kAddend>
  __attribute__((noinline)) void backward_plain(const StageRows<Acc> rows, int count) const {
    const Activation function = activation<kActivation>();
    const int64_t width = layer_->width;
    for (int edge = 0; edge < count; ++edge) {
      const auto input = input_of<kAddend>(rows, edge);
      const auto write = gradient_writer<kAddend>(rows, edge);
      const Acc* out_grad = rows.out_grad[edge];
      Acc* out = rows.out[edge];
      for (int64_t i = 0; i < width; i += kLanes<Acc>) {
        const V x = input(i);
        if (out) store(out + i, load(out + i) + activate<Math<Acc>>(function, x));
        write(i, activate_backward<Math<Acc>>(function, x, load(out_grad + i)));
      }
    }
  }

  template <Activation kActivation, bool kAddend>
  __attribute__((noinline)) void backward_normalised(const StageRows<Acc> rows, int count) const {
    const Activation function = activation<kActivation>();
    const int64_t width = layer_->width;
    const Acc share = Acc(1) / width;
    const Acc *scale = values_[kScale], *shift = values_[kShift];
    Acc *scale_grad = values_[kTileScaleGrad], *shift_grad = values_[kTileShiftGrad];
    Acc* normal_grad = values_[kNormalGrad];
    values_.from(kTileScaleGrad).clear(2);
    for (int edge = 0; edge < count; ++edge) {
      const auto input = input_of<kAddend>(rows, edge);
      const auto write = gradient_writer<kAddend>(rows, edge);
      const Acc mean = means_[edge], inverse = inverses_[edge];
      const Acc* out_grad = rows.out_grad[edge];
      Acc* out = rows.out[edge];
      V grads{}, products{};
      for_each_vector<Acc>(0, width, [&](int64_t i, auto lanes) PYREP_ALWAYS {
        const V normal = (input(i) - mean) * inverse, gain = load(scale + i);
        const V x = normal * gain + load(shift + i);
        const V grad = activate_backward<Math<Acc>>(function, x, load(out_grad + i));
        if (out) store(out + i, load(out + i) + activate<Math<Acc>>(function, x));
        store(scale_grad + i, load(scale_grad + i) + grad * normal);
        store(shift_grad + i, load(shift_grad + i) + grad);
        store(normal_grad + i, grad * gain);
        grads += only(grad * gain, lanes);
        products += only(grad * gain * normal, lanes);
      });
      const Acc mean_grad = sum_lanes<Acc>(grads) * share, mean_product = sum_lanes<Acc>(products) * share;
      for (int64_t i = 0; i < width; i += kLanes<Acc>)
        write(i, layer_norm_backward(load(normal_grad + i), (input(i) - mean) * inverse, mean_grad, mean_product,
                                     inverse));
    }
    values_.add(kScaleGrad, scale_grad);
    values_.add(kShiftGrad, shift_grad);
  }

  const Layer* layer_ = nullptr;
  Rows<Acc> values_;
  Acc means_[kEdgeTile], inverses_[kEdgeTile];
};

}  // namespace pyrep::PYREP_ISA
