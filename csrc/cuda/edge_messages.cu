// All that lies between the edge network's matrix products, for one stage and one run of
// receivers. pyrep/ops/_edge_messages_cuda.py calls these and the products in turn.
//
// A team per edge takes LayerNorm's statistics. Everything else is a thread per pack of columns,
// looping over edges, so sums over senders need no atomics and no width is too large.
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace pyrep::cuda {
namespace {

// Divides by multiplying, since a GPU has no instruction for it. Exact while the two's product is below 2^64.
struct Divisor {
  uint64_t reciprocal;  // 0 for a divisor of 1

  explicit Divisor(int64_t value) : reciprocal(UINT64_MAX / value + 1) {}
  __device__ int64_t into(int64_t n) const { return reciprocal ? int64_t(__umul64hi(n, reciprocal)) : n; }
};

struct Stage : EdgeStage {
  Divisor by_width, by_senders, by_slots;
};

struct Edge {
  int64_t index;  // within the run
  int64_t receiver, sender;
  bool present;

  __device__ Edge(const Stage& op, int64_t edge) : index(edge), receiver(op.first + op.by_senders.into(edge)) {
    const int64_t slot = receiver - op.by_slots.into(receiver) * op.slots;
    const int64_t other = edge - (receiver - op.first) * op.senders;
    sender = op.pairs ? receiver - slot + other + (other >= slot) : receiver;
    present = !op.mask || (op.mask[receiver] && op.mask[sender]);
  }
};

struct alignas(16) Stats {
  float mean, inverse, mean_grad, mean_product;
};
static_assert(sizeof(Stats) == kEdgeStats * sizeof(float));

template <class P>
__device__ typename P::Values load_input(const Stage& op, const Edge& edge, int64_t column) {
  auto x = P::load(op.input, (op.from_nodes ? edge.receiver : edge.index) * op.width + column);
  if (op.from_nodes && op.pairs) {
    const auto sent = P::load(op.input, (op.nodes + edge.sender) * op.width + column);
    for (int k = 0; k < P::kSize; ++k) x[k] += sent[k];
  }
  return x;
}

__device__ Stats load_stats(const EdgeStage& op, const Edge& edge) {
  return op.normalised ? reinterpret_cast<const Stats*>(op.stats)[edge.index] : Stats{0, 1, 0, 0};
}

// Calls visit(activation, k) for each value in a pack. ReLU is then a constant, with no switch per value.
template <class P, class Visit>
__device__ void for_each_value(Activation activation, Visit visit) {
  if (activation == Activation::relu)
    for (int k = 0; k < P::kSize; ++k) visit(Activation::relu, k);
  else
    for (int k = 0; k < P::kSize; ++k) visit(activation, k);
}

// One pack of columns, with its part of LayerNorm's scale and shift.
template <class P>
struct Columns {
  using Values = typename P::Values;
  const Stage& op;
  int64_t first;
  Values scale, shift;

  __device__ Columns(const Stage& stage, int64_t column) : op(stage), first(column), shift{} {
    for (int k = 0; k < P::kSize; ++k) scale[k] = 1;
    if (op.scale) scale = P::load(op.scale, column);
    if (op.shift) shift = P::load(op.shift, column);
  }

  __device__ Values normal(const Edge& edge, const Stats& stats) const {
    Values x = load_input<P>(op, edge, first);
    for (int k = 0; k < P::kSize; ++k) x[k] = (x[k] - stats.mean) * stats.inverse;
    return x;
  }

  // The gradient just before the activation.
  __device__ Values gradient(const Edge& edge, const Values& normal) const {
    const int64_t row = op.summed ? edge.receiver - op.first : edge.index;
    Values grad = P::load(op.out, row * op.width + first);
    for_each_value<P>(op.activation, [&](Activation activation, int k) {
      grad[k] = activate_backward<Math>(activation, normal[k] * scale[k] + shift[k], grad[k]);
    });
    return grad;
  }
};

template <class P>
PYREP_KERNEL edge_stats_kernel(const __grid_constant__ Stage op) {
  const Team team(team_size(op.width / P::kSize));
  const float share = 1.f / op.width;
  for (int64_t index = team.first_row(); index < op.count * op.senders; index += team.row_step()) {
    const Edge edge(op, index);
    if (!edge.present) continue;
    const auto for_each_pack = [&](auto visit) {
      for (int64_t column = team.member * P::kSize; column < op.width; column += team.size * P::kSize) visit(column);
    };
    Stats stats{};
    for_each_pack([&](int64_t column) {
      const auto x = load_input<P>(op, edge, column);
      for (int k = 0; k < P::kSize; ++k) stats.mean += x[k];
    });
    stats.mean = team.sum(stats.mean) * share;
    float squares = 0;
    for_each_pack([&](int64_t column) {
      const auto x = load_input<P>(op, edge, column);
      for (int k = 0; k < P::kSize; ++k) squares += (x[k] - stats.mean) * (x[k] - stats.mean);
    });
    stats.inverse = 1 / sqrtf(team.sum(squares) * share + float(op.eps));
    if (op.input_grad) {
      for_each_pack([&](int64_t column) {
        const Columns<P> columns(op, column);
        const auto normal = columns.normal(edge, stats), grad = columns.gradient(edge, normal);
        for (int k = 0; k < P::kSize; ++k) {
          stats.mean_grad += grad[k] * columns.scale[k];
          stats.mean_product += grad[k] * columns.scale[k] * normal[k];
        }
      });
      stats.mean_grad = team.sum(stats.mean_grad) * share;
      stats.mean_product = team.sum(stats.mean_product) * share;
    }
    if (team.member == 0) reinterpret_cast<Stats*>(op.stats)[index] = stats;
  }
}

// Calls visit(row, column) for this thread's packs of a [rows, width] tensor.
template <class P, class Visit>
__device__ void for_each_own_pack(const Stage& op, int64_t rows, Visit visit) {
  for (int64_t at = grid_thread() * P::kSize; at < rows * op.width; at += grid_threads() * P::kSize) {
    const int64_t row = op.by_width.into(at);
    visit(row, at - row * op.width);
  }
}

PYREP_INLINE int64_t output_rows(const EdgeStage& op) { return op.summed ? op.count : op.count * op.senders; }

template <class P>
PYREP_KERNEL edge_forward_kernel(const __grid_constant__ Stage op) {
  const int64_t edges_per_row = op.summed ? op.senders : 1;
  for_each_own_pack<P>(op, output_rows(op), [&](int64_t row, int64_t column) {
    const Columns<P> columns(op, column);
    typename P::Values sum{};
    for (int64_t index = row * edges_per_row; index < (row + 1) * edges_per_row; ++index) {
      const Edge edge(op, index);
      if (!edge.present) continue;
      const auto normal = columns.normal(edge, load_stats(op, edge));
      for_each_value<P>(op.activation, [&](Activation activation, int k) {
        sum[k] += activate<Math>(activation, normal[k] * columns.scale[k] + columns.shift[k]);
      });
    }
    P::store(op.out, row * op.width + column, [&](int k) { return sum[k]; });
  });
}

// Each of `lanes` rows of threads takes every lanes-th edge, and leaves one row of partial sums.
template <class P>
PYREP_KERNEL edge_backward_kernel(const __grid_constant__ Stage op) {
  for_each_own_pack<P>(op, op.lanes, [&](int64_t lane, int64_t column) {
    const Columns<P> columns(op, column);
    typename P::Values bias_grad{}, scale_grad{}, shift_grad{};
    for (int64_t index = lane; index < op.count * op.senders; index += op.lanes) {
      const Edge edge(op, index);
      typename P::Values grad{};
      if (edge.present) {
        const Stats stats = load_stats(op, edge);
        const auto normal = columns.normal(edge, stats);
        grad = columns.gradient(edge, normal);
        for (int k = 0; k < P::kSize; ++k) {
          scale_grad[k] += grad[k] * normal[k];
          shift_grad[k] += grad[k];
          if (op.normalised)
            grad[k] = layer_norm_backward(grad[k] * columns.scale[k], normal[k], stats.mean_grad, stats.mean_product,
                                          stats.inverse);
          bias_grad[k] += grad[k];
        }
      }
      P::store(op.input_grad, index * op.width + column, [&](int k) { return grad[k]; });
    }
    using Partial = Pack<float, P::kSize>;
    Partial::store(op.partials, 3 * lane * op.width + column, [&](int k) { return bias_grad[k]; });
    Partial::store(op.partials, (3 * lane + 1) * op.width + column, [&](int k) { return scale_grad[k]; });
    Partial::store(op.partials, (3 * lane + 2) * op.width + column, [&](int k) { return shift_grad[k]; });
  });
}

// The nodes of every sample that the run touches.
PYREP_INLINE int64_t first_touched(const EdgeStage& op) { return op.first - op.first % op.slots; }
PYREP_INLINE int64_t touched_nodes(const EdgeStage& op) {
  return round_up(op.first + op.count, op.slots) - first_touched(op);
}

// Adds the first stage's edge gradients to the nodes at both ends.
template <class P>
PYREP_KERNEL edge_gather_kernel(const __grid_constant__ Stage op) {
  for_each_own_pack<P>(op, touched_nodes(op), [&](int64_t row, int64_t column) {
    using Total = Pack<float, P::kSize>;
    const int64_t node = first_touched(op) + row, sample = op.by_slots.into(node) * op.slots;
    const auto add = [&](typename P::Values& sum, int64_t receiver, int64_t other) {
      const auto grad = P::load(op.input_grad, ((receiver - op.first) * op.senders + other) * op.width + column);
      for (int k = 0; k < P::kSize; ++k) sum[k] += grad[k];
    };
    if (node >= op.first && node < op.first + op.count) {
      typename P::Values received{};
      for (int64_t other = 0; other < op.senders; ++other) add(received, node, other);
      Total::store(op.node_grads, node * op.width + column, [&](int k) { return received[k]; });
    }
    const int64_t at = (op.nodes + node) * op.width + column, end = smaller(sample + op.slots, op.first + op.count);
    // Only a sample that began in an earlier run has a sum so far.
    auto sent = sample < op.first ? Total::load(op.node_grads, at) : typename P::Values{};
    for (int64_t receiver = larger(sample, op.first); receiver < end; ++receiver)
      if (receiver != node) add(sent, receiver, node - sample - (node > receiver));
    Total::store(op.node_grads, at, [&](int k) { return sent[k]; });
  });
}

enum class Step { forward, backward, gather };

void launch_step(const EdgeStage& stage, const Launch& launch, Step step) {
  const Stage op{stage, Divisor(stage.width), Divisor(stage.senders), Divisor(stage.slots)};
  const auto tensors = std::initializer_list<const void*>{op.input,      op.scale,    op.shift,     op.out,
                                                          op.input_grad, op.partials, op.node_grads};
  with_pack(op.dtype, op.width, tensors, [&](auto pack) {
    using P = decltype(pack);
    const int64_t packs = op.width / P::kSize;
    const auto over = [&](int64_t rows, void (*kernel)(Stage)) {
      launch_kernel(kernel, launch, ceil_div(rows * packs, kBlock), 0, op);
    };
    if (step == Step::gather) return over(touched_nodes(op), edge_gather_kernel<P>);
    if (op.normalised)
      launch_kernel(edge_stats_kernel<P>, launch, team_blocks(op.count * op.senders, packs), kTeamSharedBytes, op);
    if (step == Step::forward) over(output_rows(op), edge_forward_kernel<P>);
    else over(op.lanes, edge_backward_kernel<P>);
  });
}

}  // namespace

void edge_stage_forward(const EdgeStage& op, const Launch& launch) { launch_step(op, launch, Step::forward); }
void edge_stage_backward(const EdgeStage& op, const Launch& launch) { launch_step(op, launch, Step::backward); }
void edge_node_gradients(const EdgeStage& op, const Launch& launch) { launch_step(op, launch, Step::gather); }

}  // namespace pyrep::cuda
