// The losses and the ranking count, from tensors to their argument structs.
#pragma once

#include "python/objects.h"

namespace pyrep::bound {

// Forward gets `rows` and perhaps `total`. Backward gets neither, but a gradient.
using LossObjects = std::tuple<Object, Object, Object, double>;  // rows, total, grad, divisor

inline RowLosses row_losses(const Call& call, int64_t count, const LossObjects& objects) {
  const auto [rows, total, grad, divisor] = objects;
  RowLosses losses{};
  losses.count = count;
  losses.divisor = divisor;
  if (grad == Py_None) {
    losses.rows = call.out("losses", rows, call.accumulator, {count});
    losses.total = call.optional_out("total", total, call.accumulator, {});
  } else {
    losses.grad_step = TensorView(grad).rank() > 0;
    losses.grad = call.in("grad", grad, call.accumulator, {losses.grad_step ? count : 1});
  }
  return losses;
}

inline void hinge_loss(const Kernels& kernels, int64_t context, Objects<4> inputs, Objects<4> grads, Object slack,
                       const LossObjects& losses, double scale, double margin) {
  const Call call(kernels, context, inputs[0]);
  const int64_t rows = call.lead.shape(0), size = call.lead.size();
  HingeLoss op{};
  op.dtype = call.dtype;
  op.width = rows ? size / rows : 0;
  op.scale = scale;
  op.margin = margin;
  op.pred = call.in("pred", inputs[0], call.dtype, {size});
  op.target = call.in("target", inputs[1], call.dtype, {size});
  op.negative = call.in("negative", inputs[2], call.dtype, {size});
  op.anchor = call.optional_in("anchor", inputs[3], call.dtype, {size});
  op.slack = call.in("slack", slack, call.accumulator, {rows});
  op.losses = row_losses(call, rows, losses);
  void** wanted[] = {&op.pred_grad, &op.target_grad, &op.negative_grad, &op.anchor_grad};
  for (int i = 0; i < 4; ++i) *wanted[i] = call.optional_out("a gradient", grads[i], call.dtype, {size});
  call.run(std::get<2>(losses) == Py_None ? kernels.hinge_loss_forward : kernels.hinge_loss_backward, op);
}

inline void cosine_loss(const Kernels& kernels, int64_t context, Objects<3> inputs, Objects<3> grads, Object kept,
                        const LossObjects& losses, double eps) {
  const Call call(kernels, context, inputs[0]);
  const int64_t rows = TensorView(kept).size() / kCosineRowValues;
  require(call.lead.rank() > 0, "pred has no dimensions");
  CosineLoss op{};
  op.dtype = call.dtype;
  op.width = call.lead.shape(call.lead.rank() - 1);
  op.eps = eps;
  op.pred = call.in("pred", inputs[0], call.dtype, {rows, op.width});
  op.target = call.in("target", inputs[1], call.dtype, {rows, op.width});
  op.weight = call.optional_in("weight", inputs[2], call.accumulator, {rows});
  op.kept = call.in("kept", kept, call.accumulator, {rows, kCosineRowValues});
  op.losses = row_losses(call, rows, losses);
  op.pred_grad = call.optional_out("a gradient", grads[0], call.dtype, {rows, op.width});
  op.target_grad = call.optional_out("a gradient", grads[1], call.dtype, {rows, op.width});
  op.weight_grad = call.optional_out("a gradient", grads[2], call.accumulator, {rows});
  call.run(std::get<2>(losses) == Py_None ? kernels.cosine_loss_forward : kernels.cosine_loss_backward, op);
}

// Both tensors' rows may have several dimensions.
inline std::pair<Distances, PackKeys> distances(const Call& call, Object queries, Object keys, Object panels) {
  const int64_t count = call.lead.shape(0), key_count = TensorView(keys).shape(0);
  int64_t width = 1;
  for (int dim = 1; dim < call.lead.rank(); ++dim) width *= call.lead.shape(dim);
  const PackKeys pack{call.accumulator, key_count, width, call.in("keys", keys, call.accumulator, {key_count, width}),
                      call.optional_out("panels", panels, call.accumulator, {round_up(key_count, kKeyPanel), width})};
  const void* rows = call.in("queries", queries, call.accumulator, {count, width});
  return {{call.accumulator, count, key_count, width, rows, pack.panels}, pack};
}

// `out` takes the sums or, if `grad` is given, the queries' gradient.
inline void batch_hinge_loss(const Kernels& kernels, int64_t context, Object queries, Object keys, Object panels,
                             Object out, Object grad, bool swapped, double scale, double margin) {
  const Call call(kernels, context, queries);
  const int64_t count = call.lead.shape(0);
  const auto [all, pack] = distances(call, queries, keys, panels);
  require(all.key_count == count, "keys has the wrong size");
  require(panels != Py_None || !kernels.cuda, "panels is missing");
  if (panels != Py_None) call.run(kernels.pack_keys, pack);
  BatchHingeLoss op{all, scale, margin, nullptr, nullptr, swapped, nullptr, pack.keys};
  if (grad == Py_None) {
    op.sums = call.out("sums", out, call.dtype, {count});
    return call.run(kernels.batch_hinge_loss_forward, op);
  }
  op.sums_grad = call.in("grad", grad, call.dtype, {count});
  op.queries_grad = call.out("a gradient", out, call.dtype, {count, all.width});
  call.run(kernels.batch_hinge_loss_backward, op);
}

inline void count_closer(const Kernels& kernels, int64_t context, Object queries, Object matches, Object keys,
                         Object panels, Object counts) {
  const Call call(kernels, context, queries);
  const auto [all, pack] = distances(call, queries, keys, panels);
  require(panels != Py_None, "panels is missing");
  call.run(kernels.pack_keys, pack);
  call.run(kernels.count_closer, {all, call.in("matches", matches, call.dtype, {all.query_count, all.width}),
                                  static_cast<int64_t*>(call.out("counts", counts, DType::i64, {all.query_count, 2}))});
}

}  // namespace pyrep::bound
