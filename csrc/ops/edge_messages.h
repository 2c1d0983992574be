// out[b, i] = sum over j != i of MLP(concat(z[b, i], z[b, j]))
//
// The first linear layer splits into one product for the receiver and one for the sender, and a
// plain last layer, the head, commutes with the sum. Both run per node. The layers before the head
// are stages: a linear layer, perhaps a LayerNorm, and an activation, per edge.
//
// Without `pairs` each node has one edge, from itself, which makes this a fused MLP over rows.
#pragma once

#include "ops/layer.h"

namespace pyrep {

constexpr int kMaxLayers = 8;
// Up to this many edges, the CPU reads large weights in place.
constexpr int kFewRows = 64;

// The whole network, for the CPU.
struct EdgeMessages {
  DType dtype, weight_dtype;
  int64_t batch, slots, dim;
  bool pairs, mean, backward;
  int layer_count, stage_count;
  Layer layers[kMaxLayers];
  const void* z;
  const uint8_t* mask;           // [batch, slots] or null
  void* kept_nodes;              // [1 + pairs, nodes, width] the first products; null: recompute
  void* kept_edges[kMaxLayers];  // [edges, width] each later stage's product; null: recompute
  void* out;                     // in backward, its gradient
  void* z_grad;
  Workspace workspace;
};

// One stage, over the edges into a run of receivers, for CUDA.
struct EdgeStage {
  DType dtype;
  int64_t nodes, slots, width;
  int64_t senders;       // edges into each receiver
  int64_t first, count;  // the receivers
  bool pairs;
  Activation activation;
  bool normalised;
  double eps;
  const uint8_t* mask;  // [nodes] or null
  const void* input;    // [edges, width]; if `from_nodes`, [1 + pairs, nodes, width]
  bool from_nodes;
  const void *scale, *shift;
  float* stats;      // [edges, kEdgeStats] scratch, if normalised
  bool summed;       // whether `out` has a row per receiver rather than per edge
  void* out;         // in backward, its gradient
  void* input_grad;  // [edges, width]
  float* partials;   // [lanes, 3, width] shares of the bias, scale and shift gradients
  int64_t lanes;
  float* node_grads;  // [2, nodes, width], which the runs fill in order
};
constexpr int64_t kEdgeStats = 4;

// LayerNorm's input gradient, from that of its normalised value and two means over the row.
template <class V, class Acc>
PYREP_INLINE V layer_norm_backward(V grad, V normal, Acc mean_grad, Acc mean_product, Acc inverse) {
  return (grad - mean_grad - normal * mean_product) * inverse;
}

}  // namespace pyrep
