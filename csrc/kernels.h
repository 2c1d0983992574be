// The table of entry points that each backend fills: one per instruction set, and one for CUDA.
#pragma once

#include "ops/batch_hinge_loss.h"
#include "ops/conv2d.h"
#include "ops/cosine_loss.h"
#include "ops/count_closer.h"
#include "ops/edge_messages.h"
#include "ops/ema_update.h"
#include "ops/frame_maps.h"
#include "ops/hinge_loss.h"
#include "ops/product.h"
#include "ops/rescale.h"
#include "ops/stack_frames.h"
#include "ops/wide_linear.h"

// X(entry point, argument struct)
#define PYREP_SHARED_KERNELS(X)                \
  X(hinge_loss_forward, HingeLoss)             \
  X(hinge_loss_backward, HingeLoss)            \
  X(cosine_loss_forward, CosineLoss)           \
  X(cosine_loss_backward, CosineLoss)          \
  X(batch_hinge_loss_forward, BatchHingeLoss)  \
  X(batch_hinge_loss_backward, BatchHingeLoss) \
  X(count_closer, CountCloser)                 \
  X(pack_keys, PackKeys)                       \
  X(rescale, Rescale)                          \
  X(stack_frames, StackFrames)                 \
  X(ema_update, EmaUpdate)

// The CPU runs a whole edge network in one call. CUDA runs it step by step.
#define PYREP_CPU_KERNELS(X) \
  PYREP_SHARED_KERNELS(X)    \
  X(edge_messages, EdgeMessages) X(conv2d, Conv2d) X(wide_linear, WideLinear) X(frame_maps, FrameMaps)
#define PYREP_CUDA_ONLY_KERNELS(X)  \
  X(edge_stage_forward, EdgeStage)  \
  X(edge_stage_backward, EdgeStage) \
  X(edge_node_gradients, EdgeStage) \
  X(product, Product)
#define PYREP_CUDA_KERNELS(X) PYREP_SHARED_KERNELS(X) PYREP_CUDA_ONLY_KERNELS(X)

#define PYREP_DECLARE_KERNEL(name, Args) void name(const Args&, const Launch&);
#define PYREP_ASSIGN_KERNEL(name, Args) table.name = name;

namespace pyrep {

struct Kernels {
  const char* name;
  bool cuda;
#define PYREP_KERNEL_FIELD(name, Args) void (*name)(const Args&, const Launch&);
  PYREP_CPU_KERNELS(PYREP_KERNEL_FIELD)
  PYREP_CUDA_ONLY_KERNELS(PYREP_KERNEL_FIELD)
#undef PYREP_KERNEL_FIELD
};

}  // namespace pyrep
