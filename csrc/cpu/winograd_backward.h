// A convolution's gradients by Winograd's algorithm. Tiles of the input overlap, so parts take whole images.
// Each transforms the whole weight for itself, which is quicker than fetching the points from another core.
#pragma once

#include "cpu/phases.h"
#include "cpu/weight_rows.h"
#include "cpu/winograd_tiles.h"

namespace pyrep::PYREP_ISA {

template <int kTaps>
class WinogradBackward {
  using V = Vec<float>;
  using Tiles = WinogradTiles<kTaps>;
  using Transforms = WinogradTransforms<kTaps>;
  static constexpr int kSide = Tiles::kSide, kPoints = Tiles::kPoints, kTiles = 32;
  // An odd spacing keeps a tile's points in different cache sets.
  static constexpr int kSpacing = kTiles + 1;

 public:
  // False if it does not pay, or if any gradient is not finite. The transforms would have spread that.
  static bool run(const Conv2d& op, int count) {
    if (!(op.x_grad || op.layer.grads.weight) || !Tiles(op).pay(20 * count)) return false;
    const Phases<WinogradBackward, Conv2d> phases(op, count);
    phases.run(&WinogradBackward::backward);
    phases.run(&WinogradBackward::write_gradients);
    return phases.all(&WinogradBackward::finite);
  }

  WinogradBackward(const Conv2d& op, Parts parts, Arena&, Arena& own)
      : op_(op),
        layer_(op.layer),
        tiles_(op),
        parts_(parts),
        images_(op, own),
        weight_rows_(layer_, op.weight_dtype, 0, layer_.inputs),
        row_(own, 2, layer_.inputs),
        bias_grads_(own, 2, layer_.width),
        inputs_(own, kPoints * kSpacing, tiles_.depth),
        out_grads_(own, kPoints * kSpacing, layer_.width),
        finite_(own.take<bool>(1)) {
    if (op.x_grad) weights_ = {own, kPoints * weight_spacing(), tiles_.depth};
    if (!layer_.grads.weight) return;
    weight_grads_ = {own, kPoints * weight_spacing(), tiles_.depth};
    tap_grads_ = {own, layer_.width, layer_.inputs};
  }

 private:
  int64_t weight_spacing() const { return layer_.width | 1; }

  // Calls visit(place among a cell's values, lanes, offset(y, x) in a row of the weight) for each vector.
  PYREP_ALWAYS void for_each_tap(auto visit) const {
    const Tiles tiles = tiles_;
    for (int64_t k = 0; k < tiles.depth; k += tiles.run)
      for_each_vector<float>(0, tiles.run, [&, first = tiles.tap(k)](int64_t i, auto lanes) PYREP_ALWAYS {
        visit(k + i, lanes, [&](int y, int x) PYREP_ALWAYS { return first + i + tiles.tap(y, x); });
      });
  }

  void transform_weight() {
    const int64_t spacing = weight_spacing() * weights_.step;
    for (int64_t filter = 0; filter < layer_.width; ++filter) {
      float *const row = row_[0], *const to = weights_[filter];
      weight_rows_.read(filter, row);
      for_each_tap([&](int64_t k, auto lanes, auto offset) PYREP_ALWAYS {
        Transforms::from_taps([&](int y, int x) PYREP_ALWAYS { return load(row + offset(y, x), lanes); },
                              [&](int y, int x, V value)
                                  PYREP_ALWAYS { store(to + (y * kSide + x) * spacing + k, value, lanes); });
      });
    }
  }

  // The inputs' gradients take the place of the inputs.
  void backward() {
    *finite_ = true;
    bias_grads_.clear(1);
    if (op_.x_grad) transform_weight();
    const int64_t per_image = tiles_.rows * tiles_.columns, depth = tiles_.depth, width = layer_.width;
    const int64_t begin = per_image * part_start(op_.batch, parts_.index, parts_.count);
    const int64_t end = per_image * part_start(op_.batch, parts_.index + 1, parts_.count);
    for (int64_t first = begin; first < end; first += kTiles) {
      const int64_t count = smaller(kTiles, end - first);
      bias_grads_.from(1).clear(1);
      for (int64_t tile = 0; tile < count; ++tile) {
        read_gradient(first + tile, out_grads_[tile]);
        if (layer_.grads.weight) tiles_.read(images_, first + tile, inputs_[tile], kSpacing * inputs_.step);
      }
      bias_grads_.add(0, bias_grads_[1]);
      for (int point = 0; point < kPoints; ++point) {
        const Rows<float> inputs = inputs_.from(point * kSpacing), grads = out_grads_.from(point * kSpacing);
        if (layer_.grads.weight) {
          const Panels<float> sums = weight_grads_.from(point * weight_spacing());
          const Panels<float> start = first > begin ? sums : Panels<float>{};
          multiply<false, float>({width, depth, count, {grads.data, 1, grads.step}, inputs, start, sums});
        }
        if (!op_.x_grad) continue;
        const Rows<float> weight = weights_.from(point * weight_spacing());
        multiply<false, float>({count, depth, width, {grads.data, grads.step, 1}, weight, {}, inputs});
      }
      for (int64_t tile = 0; op_.x_grad && tile < count; ++tile) add_input_gradient(first + tile, inputs_[tile]);
    }
    if (layer_.grads.weight) transform_weight_gradient();
  }

  __attribute__((noinline)) void read_gradient(int64_t tile, float* to) const {
    const ConvOutputs<float> outputs(op_);
    const float* const grad = static_cast<const float*>(op_.out);
    const int64_t spacing = kSpacing * out_grads_.step;
    float* const totals = bias_grads_[1];
    tiles_.for_each_output(tile, [&](int64_t i, auto lanes, auto is_present, auto offset) PYREP_ALWAYS {
      V total{};
      Transforms::from_outputs(
          [&](int y, int x) PYREP_ALWAYS {
            const V value = is_present(y, x) ? outputs.read_gradient(grad, offset(y, x), lanes) : V{};
            total += value;
            return value;
          },
          [&](int y, int x, V value) PYREP_ALWAYS { store(to + (y * kSide + x) * spacing + i, value); });
      store(totals + i, load(totals + i) + total);
    });
  }

  __attribute__((noinline)) void add_input_gradient(int64_t tile, const float* from) const {
    const int64_t spacing = kSpacing * inputs_.step, per_image = tiles_.rows * tiles_.columns;
    float* const sums = images_.gradient(tile / per_image);
    if (tile % per_image == 0) __builtin_memset(sums, 0, images_.size() * sizeof(float));
    V spoiled{};
    tiles_.for_each_input(tile, [&](int64_t k, auto lanes, auto is_present, auto offset) PYREP_ALWAYS {
      Transforms::to_inputs([&](int y, int x)
                                PYREP_ALWAYS { return load(from + (y * kSide + x) * spacing + k, lanes); },
                            [&](int y, int x, V value) PYREP_ALWAYS {
                              if (!is_present(y, x)) return;
                              spoiled += 0 * value;
                              store(sums + offset(y, x), load(sums + offset(y, x), lanes) + value, lanes);
                            });
    });
    if ((tile + 1) % per_image == 0) images_.close_gradient(tile / per_image);
    *finite_ &= sum_lanes<float>(spoiled) == 0;
  }

  void transform_weight_gradient() {
    const int64_t spacing = weight_spacing() * weight_grads_.step;
    V spoiled{};
    for (int64_t filter = 0; filter < layer_.width; ++filter) {
      float *const from = weight_grads_[filter], *const row = tap_grads_[filter];
      for_each_tap([&](int64_t k, auto lanes, auto offset) PYREP_ALWAYS {
        Transforms::to_taps([&](int y, int x)
                                PYREP_ALWAYS { return load(from + (y * kSide + x) * spacing + k, lanes); },
                            [&](int y, int x, V value) PYREP_ALWAYS {
                              spoiled += 0 * value;
                              store(row + offset(y, x), value, lanes);
                            });
      });
    }
    *finite_ &= sum_lanes<float>(spoiled) == 0;
  }

  void write_gradients() {
    if (parts_.index == 0 && layer_.grads.bias)
      parts_.write_total<float>(bias_grads_[0], layer_.width, {layer_.grads.bias, op_.weight_dtype}, 0);
    if (!layer_.grads.weight) return;
    const int64_t end = part_start(layer_.width, parts_.index + 1, parts_.count);
    for (int64_t filter = part_start(layer_.width, parts_.index, parts_.count); filter < end; ++filter) {
      parts_.write_total<float>(tap_grads_[filter], layer_.inputs, {row_[0], DType::f32}, 0);
      weight_rows_.write_gradient(filter, row_[0]);
    }
  }

  bool finite() { return *finite_; }

  const Conv2d& op_;
  const Layer& layer_;
  const Tiles tiles_;
  const Parts parts_;
  TurnedImages images_;
  const WeightRows<float> weight_rows_;
  const Rows<float> row_;         // of the weight, and room to reach past it
  const Rows<float> bias_grads_;  // the total, and that of the present tiles
  const Rows<float> inputs_, out_grads_;
  Rows<float> weights_, weight_grads_;  // [points, filters] by depth
  Rows<float> tap_grads_;
  bool* const finite_;
};

}  // namespace pyrep::PYREP_ISA
