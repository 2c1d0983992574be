// A matrix product, from tensors of any strides to its argument struct.
#pragma once

#include "python/objects.h"

namespace pyrep::bound {

// `partials` is [splits, rows, columns], or None for one split.
inline void product(const Kernels& kernels, int64_t context, Object out, Object left, Object right, Object start,
                    Object partials) {
  const Call call(kernels, context, left);
  Product op{};
  op.dtype = call.dtype;
  op.rows = call.lead.shape(0);
  op.terms = call.lead.shape(1);
  op.columns = TensorView(right).shape(1);
  op.left = call.matrix("left", left, op.rows, op.terms);
  op.right = call.matrix("right", right, op.terms, op.columns);
  op.out = call.matrix("out", out, op.rows, op.columns);
  if (start != Py_None) op.start = call.matrix("start", start, op.rows, op.columns);
  op.splits = partials == Py_None ? 1 : TensorView(partials).shape(0);
  require(op.splits > 0, "partials is empty");
  op.partials =
      static_cast<float*>(call.optional_out("partials", partials, DType::f32, {op.splits, op.rows, op.columns}));
  call.run(kernels.product, op);
}

}  // namespace pyrep::bound
