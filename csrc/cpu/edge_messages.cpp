// The whole edge network in one call. Each part takes a run of receivers, and carries one group of
// nodes and one tile of edges at a time through every layer, so only inputs, outputs and what is
// kept for backward leave the cache.
//
// A call has three phases: pack the weights, run the groups, and add up the parts' gradients.

#include "cpu/direct_linear.h"
#include "cpu/graph.h"

namespace pyrep::PYREP_ISA {
namespace {

struct Network : EdgeMessages {
  int threads;
};

template <class Acc, bool kPaired, class AnyLinear>
class Part {
 public:
  Part(const Network& op, Parts parts, Arena& shared, Arena& own)
      : op_(op),
        parts_(parts),
        last_(op.stage_count - 1),
        has_head_(op.layer_count > op.stage_count),
        sides_(1 + op.pairs),
        graph_(op, own) {
    lowest_ = op.backward ? lowest_wanted_layer() : 0;
    const int64_t nodes = Graph::capacity(op);
    const Layer& first = op.layers[0];
    for (int side = 0; side < sides_; ++side) {
      const bool computed = !op.backward || !op.kept_nodes;
      const LinearUses uses{computed, !!op.z_grad, !!first.grads.weight};
      build(first_[side], first, side * op.dim, op.dim, uses, shared, own);
      products_[side] = {own, nodes, first.width};
      if (op.backward) product_grads_[side] = {own, nodes, first.width};
    }
    int64_t widest = op.dim;
    for (int l = 0; l < op.layer_count; ++l) {
      const Layer& layer = op.layers[l];
      widest = larger(widest, layer.width);
      stages_[l] = {layer, own};
      if (l < last_) activations_[l] = {own, kEdgeTile, layer.width};
      if (l == 0) continue;
      const bool computed = !op.backward || (l <= last_ && !op.kept_edges[l]);
      const bool x_is_sparser =
          op.layers[l - 1].activation == Activation::relu && (layer.normalised || layer.activation != Activation::relu);
      const LinearUses uses{computed, op.backward && l > lowest_, !!layer.grads.weight, x_is_sparser};
      build(linears_[l], layer, 0, layer.inputs, uses, shared, own);
      if (l <= last_) edge_products_[l] = {own, kEdgeTile, layer.width};
    }
    z_ = {own, nodes, op.dim};
    sums_ = {own, nodes, op.layers[last_].width};
    if (op.backward) sum_grads_ = {own, nodes, sums_.width};
    out_ = has_head_ ? Rows<Acc>(own, nodes, op.layers[last_ + 1].width) : op.backward ? sum_grads_ : sums_;
    if (op.z_grad && op.pairs) borrowed_grads_ = {own, 2 * op.slots, op.dim};
    scratch_ = {own, larger(nodes, kEdgeTile), widest, kPaired};
  }

  void prepare() {
    for_each_linear([&](auto& linear) { linear.prepare(parts_); });
    for (int l = 0; l < op_.layer_count; ++l) stages_[l].prepare(op_.weight_dtype);
  }

  void forward() {
    graph_.for_each_group(
        start(parts_.index), start(parts_.index + 1),
        [&](int64_t node) { tensor(op_.out).clear(node * out_.width, out_.width); }, [&] { forward_group(); });
  }

  void backward() {
    if (borrowed_grads_.data) borrowed_grads_.clear(2 * op_.slots);
    graph_.for_each_group(
        start(parts_.index), start(parts_.index + 1),
        [&](int64_t node) {
          if (op_.z_grad) tensor(op_.z_grad).clear(node * op_.dim, op_.dim);
        },
        [&] { backward_group(); });
    for_each_linear([](auto& linear) { linear.close_weight_gradient(); });
  }

  void write_gradients() {
    for_each_linear([&](auto& linear) { linear.write_weight_gradient(parts_); });
    if (parts_.index == 0)
      for (int l = 0; l < op_.layer_count; ++l) stages_[l].write_gradients(op_.weight_dtype, parts_);
    if (borrowed_grads_.data) collect_borrowed_gradients();
  }

 private:
  void build(Linear<Acc, kPaired>& linear, const Layer& layer, int64_t first, int64_t inputs, LinearUses uses,
             Arena& shared, Arena& own) const {
    linear = {layer, op_.weight_dtype, first, inputs, uses, shared, own};
  }
  void build(DirectLinear<Acc>& linear, const Layer& layer, int64_t first, int64_t inputs, LinearUses, Arena&,
             Arena&) const {
    linear = {layer, op_.weight_dtype, first, inputs, op_.threads};
  }

  Tensor<Acc> tensor(const void* data) const { return {const_cast<void*>(data), op_.dtype}; }
  int64_t start(int part) const { return part_start(op_.batch * op_.slots, part, parts_.count); }

  int lowest_wanted_layer() const {
    for (int l = 0; l < op_.layer_count; ++l) {
      const LayerTensors& grads = op_.layers[l].grads;
      if (op_.z_grad || grads.weight || grads.bias || grads.scale || grads.shift) return l;
    }
    return op_.layer_count - 1;
  }

  template <class Visit>
  void for_each_linear(Visit visit) {
    for (int side = 0; side < sides_; ++side) visit(first_[side]);
    for (int l = 1; l < op_.layer_count; ++l) visit(linears_[l]);
  }

  template <class Visit>
  void for_each_receiver(Visit visit) const {
    for (int64_t row = graph_.first_receiver; row < graph_.end_receiver; ++row) visit(row, graph_.nodes[row]);
  }

  // How many times the head's bias reaches a receiver.
  Acc bias_count(int64_t row) const { return op_.mean ? 1 : Acc(graph_.sender_count(row)); }

  void average(const Rows<Acc>& rows) const {
    if (op_.mean)
      for_each_receiver([&](int64_t row, int64_t) { rows.assign(row, rows[row], 1 / Acc(graph_.sender_count(row))); });
  }

  int64_t kept_node_offset(int side, int64_t node) const {
    return (side * op_.batch * op_.slots + node) * products_[0].width;
  }

  // The first layer's products for the group: the receivers' with the bias, and the senders'.
  void project_nodes() {
    const bool kept = op_.backward && op_.kept_nodes;
    if (!kept || op_.layers[0].grads.weight)
      for (int64_t row = 0; row < graph_.size; ++row) tensor(op_.z).read(graph_.nodes[row] * op_.dim, op_.dim, z_[row]);
    for (int side = 0; side < sides_; ++side) {
      const Rows<Acc>& products = products_[side];
      if (kept) {
        for (int64_t row = 0; row < graph_.size; ++row)
          tensor(op_.kept_nodes).read(kept_node_offset(side, graph_.nodes[row]), products.width, products[row]);
        continue;
      }
      first_[side].forward(z_, graph_.size, Panels<Acc>::repeating(side ? nullptr : stages_[0].bias()), products,
                           scratch_);
      if (op_.kept_nodes)
        for_each_receiver([&](int64_t row, int64_t node) {
          tensor(op_.kept_nodes).write(kept_node_offset(side, node), products.width, products[row]);
        });
    }
  }

  StageRows<Acc> stage_inputs(int l) const {
    StageRows<Acc> rows;
    rows.input = l ? EdgeRows<Acc>(edge_products_[l]) : EdgeRows<Acc>(products_[0], graph_.receivers);
    if (l == 0 && op_.pairs) rows.addend = {products_[1], graph_.senders};
    return rows;
  }

  // Runs a tile of edges up to the last stage's input.
  void reach_last_stage(int count) {
    for (int l = 1; l <= last_; ++l) {
      StageRows<Acc> rows = stage_inputs(l - 1);
      rows.out = activations_[l - 1];
      stages_[l - 1].forward(rows, count);
      const Rows<Acc>& products = edge_products_[l];
      const void* kept = op_.kept_edges[l];
      if (!(kept && op_.backward))
        linears_[l].forward(activations_[l - 1], count, Panels<Acc>::repeating(stages_[l].bias()), products, scratch_);
      for (int edge = 0; kept && edge < count; ++edge) {
        const int64_t offset = graph_.edges[edge] * products.width;
        if (op_.backward) tensor(kept).read(offset, products.width, products[edge]);
        else tensor(kept).write(offset, products.width, products[edge]);
      }
    }
  }

  void forward_group() {
    const int64_t first = graph_.first_receiver, receivers = graph_.receiver_count();
    project_nodes();
    sums_.from(first).clear(receivers);
    graph_.for_each_tile(kTileRows, [&](int count) {
      reach_last_stage(count);
      StageRows<Acc> rows = stage_inputs(last_);
      rows.out = {sums_, graph_.receivers};
      stages_[last_].forward(rows, count);
    });
    average(sums_);
    if (has_head_) {
      Acc* bias = stages_[last_ + 1].bias();
      if (op_.pairs) for_each_receiver([&](int64_t row, int64_t) { out_.assign(row, bias, bias_count(row)); });
      const Panels<Acc> start = op_.pairs ? out_.from(first) : Panels<Acc>::repeating(bias);
      linears_[last_ + 1].forward(sums_.from(first), receivers, start, out_.from(first), scratch_);
    }
    for_each_receiver(
        [&](int64_t row, int64_t node) { tensor(op_.out).write(node * out_.width, out_.width, out_[row]); });
  }

  void backward_group() {
    const int64_t first = graph_.first_receiver, receivers = graph_.receiver_count();
    const int head = last_ + 1;
    const bool wants_sums = has_head_ && op_.layers[head].grads.weight;
    for_each_receiver(
        [&](int64_t row, int64_t node) { tensor(op_.out).read(node * out_.width, out_.width, out_[row]); });
    if (has_head_ && op_.layers[head].grads.bias)
      out_.from(first).add_rows_to(stages_[head].bias_grad(), receivers,
                                   [&](int64_t i) { return bias_count(first + i); });
    if (lowest_ == head && !wants_sums) return;

    project_nodes();
    if (lowest_ < head) {
      if (has_head_) linears_[head].input_gradient(out_.from(first), receivers, {}, sum_grads_.from(first), scratch_);
      average(sum_grads_);
    }
    if (wants_sums) sums_.from(first).clear(receivers);
    if (lowest_ == 0 && op_.pairs)
      for (int side = 0; side < sides_; ++side) product_grads_[side].clear(graph_.size);
    graph_.for_each_tile(kTileRows, [&](int count) { backward_tile(count, wants_sums); });
    if (wants_sums) {
      average(sums_);
      linears_[head].add_weight_gradient(out_.from(first), sums_.from(first), receivers, scratch_);
    }
    if (lowest_ == 0) backward_first_layer();
  }

  // Each gradient overwrites the value that it belongs to, once that has been used.
  void backward_tile(int count, bool wants_sums) {
    reach_last_stage(count);
    for (int l = last_;; --l) {
      StageRows<Acc> rows = stage_inputs(l);
      if (l == last_ && wants_sums) rows.out = {sums_, graph_.receivers};
      if (l < lowest_) return stages_[l].forward(rows, count);
      rows.out_grad = l == last_ ? EdgeRows<Acc>(sum_grads_, graph_.receivers) : EdgeRows<Acc>(activations_[l]);
      rows.input_grad = l ? rows.input : EdgeRows<Acc>(product_grads_[0], graph_.receivers);
      if (rows.addend.data) rows.addend_grad = {product_grads_[1], graph_.senders};
      stages_[l].backward(rows, count);
      if (l == 0) return;
      const Rows<Acc>& grads = edge_products_[l];
      if (op_.layers[l].grads.bias) grads.add_rows_to(stages_[l].bias_grad(), count);
      linears_[l].add_weight_gradient(grads, activations_[l - 1], count, scratch_);
      if (l == lowest_) return;
      linears_[l].input_gradient(grads, count, {}, activations_[l - 1], scratch_);
    }
  }

  void backward_first_layer() {
    if (op_.layers[0].grads.bias) product_grads_[0].add_rows_to(stages_[0].bias_grad(), graph_.size);
    for (int side = 0; side < sides_; ++side)
      first_[side].add_weight_gradient(product_grads_[side], z_, graph_.size, scratch_);
    if (!op_.z_grad) return;
    for (int side = 0; side < sides_; ++side)
      first_[side].input_gradient(product_grads_[side], graph_.size, side ? z_ : Panels<Acc>{}, z_, scratch_);
    for (int64_t row = 0; row < graph_.size; ++row) {
      const int64_t node = graph_.nodes[row];
      if (row >= graph_.first_receiver && row < graph_.end_receiver)
        tensor(op_.z_grad).write(node * op_.dim, op_.dim, z_[row]);
      else borrowed_grads_.assign(borrowed_row(parts_.index, node), z_[row], 1);
    }
  }

  // A run may start or end inside a sample. It sets aside the gradients of the senders that it
  // borrows there, first sample then last, and the parts that own those nodes collect them.
  int64_t borrowed_row(int part, int64_t node) const { return (node < start(part) ? 0 : op_.slots) + node % op_.slots; }

  void collect_borrowed_gradients() const {
    const int64_t begin = start(parts_.index), end = start(parts_.index + 1);
    for (int64_t node = begin; node < end; ++node) {
      const int64_t sample_begin = node - node % op_.slots, sample_end = sample_begin + op_.slots;
      if (sample_begin >= begin && sample_end <= end) continue;
      tensor(op_.z_grad).read(node * op_.dim, op_.dim, z_[0]);
      for (int part = 0; part < parts_.count; ++part)
        if (part != parts_.index && start(part) < sample_end && start(part + 1) > sample_begin)
          z_.add(0, parts_.copy_in(part, borrowed_grads_[borrowed_row(part, node)]));
      tensor(op_.z_grad).write(node * op_.dim, op_.dim, z_[0]);
    }
  }

  const Network& op_;
  const Parts parts_;
  const int last_;  // the last stage
  const bool has_head_;
  const int sides_;  // receiver, and sender if there are pairs
  int lowest_;       // backward stops at this layer
  Graph graph_;
  AnyLinear first_[2], linears_[kMaxLayers];
  Stage<Acc> stages_[kMaxLayers];
  PairScratch<Acc> scratch_;
  Rows<Acc> z_, products_[2], product_grads_[2], sums_, sum_grads_, out_, borrowed_grads_;  // per node
  Rows<Acc> edge_products_[kMaxLayers], activations_[kMaxLayers];                           // per edge
};

double multiply_adds(const EdgeMessages& op) {
  double per_node = 0;
  for (int l = 0; l < op.layer_count; ++l) {
    const Layer& layer = op.layers[l];
    const double edges = l < op.stage_count ? op.slots - op.pairs : 0;
    // Normalising and activating a value costs about as much as 32 multiply-adds.
    per_node += layer.width * (layer.inputs * (l && edges ? edges : 1) + 32 * edges);
  }
  return per_node * op.batch * op.slots;
}

// Whether packing would cost more than it saves. Without it, each output ends in a sum across lanes.
bool has_few_rows(const EdgeMessages& op, int64_t rows) {
  static_assert(kFewRows <= kEdgeTile && kFewRows <= kNodeTile);
  double weights = 0, outputs = 0;
  for (int l = 0; l < op.layer_count; ++l) {
    weights += double(op.layers[l].inputs) * op.layers[l].width;
    outputs += op.layers[l].width;
  }
  return rows <= 12 || (rows <= kFewRows && weights >= 4 * rows * outputs);
}

template <class P>
void run(const Network& op, int count) {
  const Phases<P, Network> phases(op, count);
  phases.run(&P::prepare);
  phases.run(op.backward ? &P::backward : &P::forward);
  if (op.backward) phases.run(&P::write_gradients);
}

}  // namespace

void edge_messages(const EdgeMessages& op, const Launch& launch) {
  const Network network{op, launch.threads};
  const int64_t nodes = op.batch * op.slots, edges = nodes * (op.slots - op.pairs);
  if (has_few_rows(op, larger(nodes, edges)))
    return op.dtype == DType::f64 ? run<Part<double, false, DirectLinear<double>>>(network, 1)
                                  : run<Part<float, false, DirectLinear<float>>>(network, 1);
  // Each part packs and sums whole weights, which a handful of edges would not repay.
  const int count = part_count(launch, smaller(nodes, edges / kTileRows), multiply_adds(op), kWorkPerThread);
  with_arithmetic(op.dtype,
                  [&]<class Acc, bool kPaired>() { run<Part<Acc, kPaired, Linear<Acc, kPaired>>>(network, count); });
}

}  // namespace pyrep::PYREP_ISA
