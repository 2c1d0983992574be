// How a float32 convolution is cut into tiles of 6 x 6 pixels for Winograd's algorithm.
//
// With a stride, each stride x stride cell of pixels counts as one, so 8 x 8 at stride 4 is 2 x 2.
#pragma once

#include "cpu/conv_outputs.h"
#include "cpu/planes.h"
#include "cpu/winograd_transforms.h"

namespace pyrep::PYREP_ISA {

// Gives a convolution's input and its gradient channels last, one image at a time.
class TurnedImages {
 public:
  TurnedImages(const Conv2d& op, Arena& own) : op_(op), pixels_(op.down.size * op.across.size) {
    if (op.planar) input_ = own.take<float>(size() + kLanes<float>);
    if (op.planar && op.x_grad) gradient_ = own.take<float>(size() + kLanes<float>);
  }

  int64_t size() const { return pixels_ * op_.channels; }

  const float* input(int64_t image) {
    const float* from = static_cast<const float*>(op_.x) + image * size();
    if (!op_.planar) return from;
    if (held_ != image) read_planes(from, op_.channels, pixels_, input_);
    held_ = image;
    return input_;
  }

  float* gradient(int64_t image) const { return op_.planar ? gradient_ : given_gradient(image); }

  void close_gradient(int64_t image) const {
    if (op_.planar) write_planes(gradient_, op_.channels, pixels_, given_gradient(image));
  }

 private:
  float* given_gradient(int64_t image) const { return static_cast<float*>(op_.x_grad) + image * size(); }

  const Conv2d& op_;
  const int64_t pixels_;
  int64_t held_ = -1;
  float *input_ = nullptr, *gradient_ = nullptr;
};

template <int kTaps>
struct WinogradTiles {
  using V = Vec<float>;
  using Transforms = WinogradTransforms<kTaps>;
  static constexpr int kSide = Transforms::kSide, kPoints = Transforms::kPoints, kOutputs = Transforms::kOutputs;

  const Conv2d& op;
  const int64_t stride, run, depth, rows, columns;  // a run is one row of a cell

  explicit WinogradTiles(const Conv2d& conv)
      : op(conv),
        stride(op.down.stride),
        run(stride * op.channels),
        depth(stride * run),
        rows(ceil_div(op.down.outputs, kOutputs)),
        columns(ceil_div(op.across.outputs, kOutputs)) {}

  // Whether this beats the direct sums, if preparing the weight costs as much as `packing` tiles.
  bool pay(double packing) const {
    for (const ConvAxis* axis : (const ConvAxis*[]){&op.down, &op.across})
      if (axis->stride != stride || axis->kernel != kTaps * stride || (stride > 1 && axis->padding)) return false;
    const double transforms = 1 + 12. / op.layer.width + 12. / depth + 2. / run;
    return (op.batch * rows * columns * transforms + packing) * kPoints <
           1. * op.batch * op.down.outputs * op.across.outputs * kTaps * kTaps;
  }

  struct Corner {
    int64_t image, y, x;
  };
  Corner corner_of(int64_t tile) const {
    return {tile / columns / rows, tile / columns % rows * kOutputs, tile % columns * kOutputs};
  }

  // Calls visit(place among a cell's values, lanes, is_present(y, x), offset(y, x) in the image) for each vector.
  PYREP_ALWAYS void for_each_input(int64_t tile, auto visit) const {
    const Corner corner = corner_of(tile);
    const int64_t top = corner.y * stride - op.down.padding, left = corner.x * stride - op.across.padding;
    const int64_t line = op.across.size * op.channels, across = run, down = stride * line;
    const int64_t origin = top * line + left * op.channels;
    const auto present = [&](int64_t start, int64_t size) {
      uint32_t bits = 0;
      for (int i = 0; i < kSide; ++i) bits |= (start + i * stride >= 0 && start + (i + 1) * stride <= size) << i;
      return bits;
    };
    const uint32_t ys = present(top, op.down.size), xs = present(left, op.across.size);
    for (int64_t row = 0; row < stride; ++row)
      for_each_vector<float>(0, across, [&](int64_t i, auto lanes) PYREP_ALWAYS {
        visit(
            row * across + i, lanes, [=](int y, int x) PYREP_ALWAYS { return ys >> y & xs >> x & 1; },
            [=, at = origin + row * line + i](int y, int x) PYREP_ALWAYS { return at + y * down + x * across; });
      });
  }

  // The same for the outputs, by channel.
  PYREP_ALWAYS void for_each_output(int64_t tile, auto visit) const {
    const Corner corner = corner_of(tile);
    const int64_t width = op.layer.width, line = op.across.outputs * width;
    const int64_t origin = (corner.image * op.down.outputs + corner.y) * line + corner.x * width;
    const int64_t below = op.down.outputs - corner.y, beside = op.across.outputs - corner.x;
    for_each_vector<float>(0, width, [&](int64_t i, auto lanes) PYREP_ALWAYS {
      visit(
          i, lanes, [=](int y, int x) PYREP_ALWAYS { return y < below && x < beside; },
          [=](int y, int x) PYREP_ALWAYS { return origin + y * line + x * width + i; });
    });
  }

  // Transforms a tile of the input into points that lie `spacing` apart.
  __attribute__((noinline)) void read(TurnedImages& images, int64_t tile, float* to, int64_t spacing) const {
    const float* image = images.input(corner_of(tile).image);
    for_each_input(tile, [&](int64_t k, auto lanes, auto is_present, auto offset) PYREP_ALWAYS {
      Transforms::from_inputs(
          [&](int y, int x) PYREP_ALWAYS { return is_present(y, x) ? load(image + offset(y, x), lanes) : V{}; },
          [&](int y, int x, V value) PYREP_ALWAYS { store(to + (y * kSide + x) * spacing + k, value, lanes); });
    });
  }

  // In a row of the weight, tap (y, x) of a cell's value k lies at tap(k) + tap(y, x).
  PYREP_ALWAYS int64_t tap(int64_t k) const { return k / run * kTaps * run + k % run; }
  PYREP_ALWAYS int64_t tap(int y, int x) const { return (y * stride * kTaps + x) * run; }
};

}  // namespace pyrep::PYREP_ISA
