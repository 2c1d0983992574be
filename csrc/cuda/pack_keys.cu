// Each thread moves one value, in the panels' order, so that the writes coalesce.
#include "cuda/launch.cuh"

namespace pyrep::cuda {
namespace {

PYREP_INLINE int64_t packed_size(const PackKeys& op) { return round_up(op.count, kKeyPanel) * op.width; }

PYREP_KERNEL pack_keys_kernel(const PackKeys op) {
  for (int64_t at = grid_thread(); at < packed_size(op); at += grid_threads()) {
    const int64_t line = at / kKeyPanel, key = line / op.width * kKeyPanel + at % kKeyPanel;
    if (key < op.count)
      static_cast<float*>(op.panels)[at] = static_cast<const float*>(op.keys)[key * op.width + line % op.width];
  }
}

}  // namespace

void pack_keys(const PackKeys& op, const Launch& launch) {
  launch_kernel(pack_keys_kernel, launch, ceil_div(packed_size(op), kBlock), 0, op);
}

}  // namespace pyrep::cuda
