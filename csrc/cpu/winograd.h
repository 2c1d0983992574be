// A convolution's forward pass by Winograd's algorithm.
#pragma once

#include "cpu/linear.h"
#include "cpu/phases.h"
#include "cpu/winograd_tiles.h"

namespace pyrep::PYREP_ISA {

template <int kTaps>
class Winograd {
  using V = Vec<float>;
  using Tiles = WinogradTiles<kTaps>;
  using Transforms = WinogradTransforms<kTaps>;
  static constexpr int kSide = Tiles::kSide, kPoints = Tiles::kPoints, kOutputs = Tiles::kOutputs, kTiles = 24;

 public:
  // False if it does not pay, or if any output is not finite. The transforms would have spread that to its neighbours.
  static bool run(const Conv2d& op, int count) {
    if (!Tiles(op).pay(100)) return false;
    const Phases<Winograd, Conv2d> phases(op, count);
    phases.run(&Winograd::pack);
    phases.run(&Winograd::transform_weight);
    phases.run(&Winograd::forward);
    return phases.all(&Winograd::finite);
  }

  Winograd(const Conv2d& op, Parts parts, Arena& shared, Arena& own)
      : op_(op),
        tiles_(op),
        parts_(parts),
        images_(op, own),
        width_(op.layer.width),
        linear_(op.layer, op.weight_dtype, 0, op.layer.inputs, {.transposed = true}, shared, own),
        bias_(own, 1, width_),
        points_(own, (kPoints + 1) * kSpacing, larger(tiles_.depth, width_)),
        finite_(own.take<bool>(1)) {
    for (Panels<float>& weight : weights_) weight = {shared, tiles_.depth, width_};
  }

 private:
  // An odd spacing keeps a tile's points in different cache sets.
  static constexpr int kSpacing = kTiles + 1;

  int64_t spacing() const { return kSpacing * points_.step; }

  void pack() {
    linear_.prepare(parts_);
    bias_.clear(1);
    if (op_.layer.values.bias) Tensor<float>{op_.layer.values.bias, op_.weight_dtype}.read(0, width_, bias_[0]);
  }

  void transform_weight() {
    const Tiles tiles = tiles_;
    const int64_t end = part_start(tiles.depth, parts_.index + 1, parts_.count);
    const int64_t spacing = weights_[1].data - weights_[0].data, step = linear_.transposed().row_step;
    for (int64_t k = part_start(tiles.depth, parts_.index, parts_.count); k < end; ++k)
      for (int64_t i = 0, tap = tiles.tap(k); i < width_; i += kLanes<float>) {
        const float* from = linear_.transposed().at(tap, i);
        float* to = weights_[0].at(k, i);
        Transforms::from_taps([&](int y, int x) PYREP_ALWAYS { return load(from + tiles.tap(y, x) * step); },
                              [&](int y, int x, V value)
                                  PYREP_ALWAYS { store(to + (y * kSide + x) * spacing, value); });
      }
  }

  // Each point's products take the place of the inputs of the point before it.
  void forward() {
    *finite_ = true;
    const int64_t tiles = op_.batch * tiles_.rows * tiles_.columns,
                  end = part_start(tiles, parts_.index + 1, parts_.count);
    for (int64_t first = part_start(tiles, parts_.index, parts_.count); first < end; first += kTiles) {
      const int64_t count = smaller(kTiles, end - first);
      for (int64_t tile = 0; tile < count; ++tile)
        tiles_.read(images_, first + tile, points_[kSpacing + tile], spacing());
      const int64_t next = input_reach(first + count - 1), written = first ? output_reach(first - 1) : 0;
      const int64_t share = (input_reach(smaller(first + 2 * kTiles, end) - 1) - next) / kPoints;
      const int64_t out_share = (output_reach(first + count - 1) - written) / kPoints;
      for (int point = 0; point < kPoints; ++point) {
        Tensor<float>{const_cast<void*>(op_.x), op_.dtype}.prefetch(next + point * share, share);
        Tensor<float>{op_.out, op_.dtype}.prefetch(written + point * out_share, out_share);
        const Strided<float> inputs{points_[(point + 1) * kSpacing], points_.step, 1};
        multiply<false, float>(
            {count, width_, tiles_.depth, inputs, weights_[point], {}, points_.from(point * kSpacing)});
      }
      for (int64_t tile = 0; tile < count; ++tile) write_tile(first + tile, points_[tile]);
    }
  }

  bool finite() { return *finite_; }

  // Where the rows of pixels that a tile reads end.
  int64_t input_reach(int64_t tile) const {
    const auto corner = tiles_.corner_of(tile);
    const int64_t bottom = smaller(op_.down.size, (corner.y + kSide) * tiles_.stride - op_.down.padding);
    return (corner.image * op_.down.size + larger(0, bottom)) * op_.across.size * op_.channels;
  }

  int64_t output_reach(int64_t tile) const {
    const auto corner = tiles_.corner_of(tile);
    return (corner.image * op_.down.outputs + smaller(op_.down.outputs, corner.y + kOutputs)) * op_.across.outputs *
           width_;
  }

  __attribute__((noinline)) void write_tile(int64_t tile, const float* from) const {
    const ConvOutputs<float> outputs(op_);
    const int64_t apart = spacing();
    float* const out = static_cast<float*>(op_.out);
    V spoiled{};
    tiles_.for_each_output(tile, [&](int64_t i, auto lanes, auto is_present, auto offset) PYREP_ALWAYS {
      const V bias = load(bias_[0] + i);
      Transforms::to_outputs([&](int y, int x) PYREP_ALWAYS { return load(from + (y * kSide + x) * apart + i, lanes); },
                             [&](int y, int x, V value) PYREP_ALWAYS {
                               if (!is_present(y, x)) return;
                               spoiled += 0 * value;
                               outputs.write(out, offset(y, x), value + bias, lanes);
                             });
    });
    *finite_ &= sum_lanes<float>(spoiled) == 0;
  }

  const Conv2d& op_;
  const Tiles tiles_;
  const Parts parts_;
  TurnedImages images_;
  const int64_t width_;
  Linear<float, false> linear_;
  Panels<float> weights_[kPoints];
  Rows<float> bias_, points_;
  bool* const finite_;
};

}  // namespace pyrep::PYREP_ISA
