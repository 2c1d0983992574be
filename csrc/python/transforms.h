// The ops that rewrite states and frames, from tensors to their argument structs.
#pragma once

#include "python/objects.h"

namespace pyrep::bound {

// Runs backward if `x_grad` is given, and `out` is then the output's gradient.
inline void rescale(const Kernels& kernels, int64_t context, Object x, Object out, Object extremes, Object x_grad,
                    double eps) {
  const Call call(kernels, context, x);
  require(call.lead.rank() > 0 && call.lead.shape(call.lead.rank() - 1) > 0, "x has empty rows");
  const int64_t width = call.lead.shape(call.lead.rank() - 1), rows = call.lead.size() / width;
  call.run(kernels.rescale,
           {call.dtype, rows, width, eps, call.in("x", x, call.dtype, {rows, width}),
            call.in("extremes", extremes, call.accumulator, {rows, 2}), call.out("out", out, call.dtype, {rows, width}),
            call.optional_out("a gradient", x_grad, call.dtype, {rows, width})});
}

inline void stack_frames(const Kernels& kernels, int64_t context, Object gains, Object frames, Object indices,
                         Object shifts, Object out) {
  const Call call(kernels, context, gains);
  const TensorView all(frames);
  const int64_t count = call.lead.size(), depth = TensorView(indices).shape(1);
  const int64_t stored = all.shape(0), height = all.shape(1), width = all.shape(2), channels = all.shape(3);
  call.run(kernels.stack_frames,
           {call.dtype, stored, height, width, channels, count, depth,
            static_cast<uint8_t*>(call.in("frames", frames, DType::byte, {stored, height, width, channels})),
            static_cast<int64_t*>(call.in("indices", indices, DType::i64, {count, depth})),
            static_cast<int64_t*>(call.in("shifts", shifts, DType::i64, {count, 2})),
            call.in("gains", gains, call.dtype, {count}),
            call.out("out", out, call.dtype, {count, height, width, depth, channels})});
}

}  // namespace pyrep::bound
