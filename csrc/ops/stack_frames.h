// out[n, y, x, s, c] = gains[n] * frames[indices[n, s], y + shifts[n, 0], x + shifts[n, 1], c]
// Coordinates are clamped to the frame, and an index outside `frames` gives zeros.
#pragma once

#include "common.h"

namespace pyrep {

struct StackFrames {
  DType dtype;  // of gains and out
  int64_t frame_count, height, width, channels, count, depth;
  const uint8_t* frames;
  const int64_t *indices, *shifts;
  const void* gains;
  void* out;
};

PYREP_INLINE int64_t clamp_shift(int64_t shift, int64_t size) { return larger(-size, smaller(shift, size)); }
PYREP_INLINE int64_t clamp_coordinate(int64_t at, int64_t size) { return larger(0, smaller(at, size - 1)); }

// The row of one layer of a stack that lands on output row y. Null for zeros.
PYREP_INLINE const uint8_t* source_row(const StackFrames& op, int64_t stack, int64_t layer, int64_t y) {
  const int64_t index = op.indices[stack * op.depth + layer];
  if (index < 0 || index >= op.frame_count) return nullptr;
  const int64_t row = clamp_coordinate(y + clamp_shift(op.shifts[2 * stack], op.height), op.height);
  return op.frames + (index * op.height + row) * op.width * op.channels;
}

}  // namespace pyrep
