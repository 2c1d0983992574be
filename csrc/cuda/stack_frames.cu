// A warp takes each output row, and each of its threads a pack of neighbouring values.
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

template <class P>
PYREP_KERNEL stack_frames_kernel(const StackFrames op) {
  const Team warp(kWarp);
  const int64_t planes = op.depth * op.channels, row_size = op.width * planes;
  for (int64_t row = warp.first_row(); row < op.count * op.height; row += warp.row_step()) {
    const int64_t stack = row / op.height, y = row % op.height, shift = clamp_shift(op.shifts[2 * stack + 1], op.width);
    const float gain = float(static_cast<const typename P::Element*>(op.gains)[stack]);
    for (int64_t i = warp.member * P::kSize; i < row_size; i += kWarp * P::kSize) {
      int64_t x = i / planes + shift, layer = i % planes / op.channels, channel = i % op.channels;
      typename P::Values values;
      for (int k = 0; k < P::kSize; ++k) {
        const uint8_t* source = source_row(op, stack, layer, y);
        values[k] = gain * (source ? source[clamp_coordinate(x, op.width) * op.channels + channel] : 0);
        if (++channel == op.channels) channel = 0, ++layer;
        if (layer == op.depth) layer = 0, ++x;
      }
      P::store(op.out, row * row_size + i, [&](int k) { return values[k]; });
    }
  }
}

}  // namespace

void stack_frames(const StackFrames& op, const Launch& launch) {
  with_pack(op.dtype, op.width * op.depth * op.channels, {op.out}, [&](auto pack) {
    launch_kernel(stack_frames_kernel<decltype(pack)>, launch, ceil_div(op.count * op.height, kBlock / kWarp), 0, op);
  });
}

}  // namespace pyrep::cuda
