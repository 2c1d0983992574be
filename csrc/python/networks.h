// The networks and their layers, from tensors to their argument structs.
#pragma once

#include "python/objects.h"
#include "python/shortcut.h"

namespace pyrep::bound {

inline Activation activation_at(int index) {
  require(index >= 0 && index < int(Activation::count), "unknown activation");
  return Activation(index);
}

inline LayerTensors layer_tensors(const Call& call, DType dtype, const Layer& layer, const Object* objects) {
  return {call.optional_in("a layer's weight", objects[0], dtype, {layer.width, layer.inputs}),
          call.optional_in("a layer's bias", objects[1], dtype, {layer.width}),
          call.optional_in("a layer's ln_weight", objects[2], dtype, {layer.width}),
          call.optional_in("a layer's ln_bias", objects[3], dtype, {layer.width})};
}

// Weights may be float32 beside a 16-bit input.
inline DType weight_dtype(const Call& call, Object weight) {
  return TensorView(weight).dtype() == call.accumulator ? call.accumulator : call.dtype;
}

struct WorkspaceOwner {
  py::function allocate;
  py::object tensor;

  static void* take(void* owner, int64_t bytes) {
    const py::gil_scoped_acquire gil;
    WorkspaceOwner& self = *static_cast<WorkspaceOwner*>(owner);
    self.tensor = self.allocate(bytes);
    const TensorView view(self.tensor.ptr());
    require(view.is_on(false, 0) && view.is_contiguous() && view.size() >= bytes, "the workspace is too small");
    advise_huge_pages(view.data(), bytes);
    return view.data();
  }
};

// `tensors` is z, the mask, and four per layer. `grads` matches it in backward, and is empty in
// forward. A negative eps means no LayerNorm.
inline void edge_messages(const Kernels& kernels, int64_t context, const std::vector<Object>& tensors,
                          const std::vector<Object>& grads, Object out, const std::vector<Object>& kept,
                          const std::vector<int>& activations, const std::vector<double>& eps, int stages, bool pairs,
                          bool mean, py::function allocate) {
  const int layers = int(activations.size());
  require(stages >= 1 && (layers == stages || layers == stages + 1) && layers <= kMaxLayers &&
              int(eps.size()) == layers && int(kept.size()) == stages && int(tensors.size()) == 2 + 4 * layers &&
              (grads.empty() || grads.size() == tensors.size()),
          "the layers' lists do not agree");
  const Call call(kernels, context, tensors[0]);
  WorkspaceOwner owner{std::move(allocate), {}};
  EdgeMessages op{};
  op.dtype = call.dtype;
  op.weight_dtype = weight_dtype(call, tensors[2]);
  require(call.lead.rank() > 0 && call.lead.shape(call.lead.rank() - 1) > 0, "z has the wrong shape");
  op.dim = call.lead.shape(call.lead.rank() - 1);
  op.batch = pairs ? call.lead.shape(0) : call.lead.size() / op.dim;
  op.slots = pairs ? call.lead.shape(1) : 1;
  op.pairs = pairs;
  op.mean = mean;
  op.backward = !grads.empty();
  op.layer_count = layers;
  op.stage_count = stages;
  op.workspace = {WorkspaceOwner::take, &owner};
  const int64_t nodes = op.batch * op.slots;
  op.z = call.in("z", tensors[0], call.dtype, {nodes, op.dim});
  op.mask = static_cast<uint8_t*>(call.optional_in("mask", tensors[1], DType::byte, {nodes}));
  if (op.backward) op.z_grad = call.optional_out("a gradient", grads[0], call.dtype, {nodes, op.dim});
  int64_t width = (1 + pairs) * op.dim;
  for (int l = 0; l < layers; ++l) {
    Layer& layer = op.layers[l];
    layer.inputs = width;
    layer.width = width = TensorView(tensors[2 + 4 * l]).shape(0);
    require(width > 0, "a layer has no outputs");
    layer.activation = activation_at(activations[l]);
    layer.normalised = eps[l] >= 0;
    layer.eps = eps[l];
    layer.values = layer_tensors(call, op.weight_dtype, layer, &tensors[2 + 4 * l]);
    if (op.backward) layer.grads = layer_tensors(call, op.weight_dtype, layer, &grads[2 + 4 * l]);
  }
  op.out =
      op.backward ? call.in("grad", out, call.dtype, {nodes, width}) : call.out("out", out, call.dtype, {nodes, width});
  op.kept_nodes = call.optional_out("kept nodes", kept[0], call.dtype, {1 + pairs, nodes, op.layers[0].width});
  for (int l = 1; l < stages; ++l)
    op.kept_edges[l] =
        call.optional_out("kept edges", kept[l], call.dtype, {nodes, larger(0, op.slots - pairs), op.layers[l].width});
  Shortcut::announce(kernels.edge_messages, op);
  call.run(kernels.edge_messages, op);
}

// The input, weight and bias; their gradients in backward; the output or its gradient; the allocator.
using LayerObjects = std::tuple<Objects<3>, std::optional<Objects<3>>, Object, py::function>;

struct SingleLayer {
  const Call call;
  const TensorView weight;
  WorkspaceOwner owner;
  const LayerObjects& objects;

  SingleLayer(const Kernels& kernels, int64_t context, const LayerObjects& all)
      : call(kernels, context, std::get<0>(all)[0]),
        weight(std::get<0>(all)[1]),
        owner{std::get<3>(all), {}},
        objects(all) {
    require(weight.size() > 0 && weight.rank() > 1, "weight is empty");
  }

  void fill(LayerCall& op, Call::Shape x_shape, Call::Shape out_shape) {
    const auto& [tensors, grads, out, allocate] = objects;
    op.dtype = call.dtype;
    op.weight_dtype = weight_dtype(call, tensors[1]);
    op.backward = grads.has_value();
    op.workspace = {WorkspaceOwner::take, &owner};
    op.layer.width = weight.shape(0);
    op.layer.inputs = weight.size() / op.layer.width;
    op.x = call.in("x", tensors[0], op.dtype, x_shape);
    op.layer.values.weight = call.in("weight", tensors[1], op.weight_dtype, {weight.size()});
    op.layer.values.bias = call.optional_in("bias", tensors[2], op.weight_dtype, {op.layer.width});
    op.out = grads ? call.in("grad", out, op.dtype, out_shape) : call.out("out", out, op.dtype, out_shape);
    if (!grads) return;
    op.x_grad = call.optional_out("a gradient", (*grads)[0], op.dtype, x_shape);
    op.layer.grads.weight = call.optional_out("a gradient", (*grads)[1], op.weight_dtype, {weight.size()});
    op.layer.grads.bias = call.optional_out("a gradient", (*grads)[2], op.weight_dtype, {op.layer.width});
  }
};

inline void wide_linear(const Kernels& kernels, int64_t context, const LayerObjects& objects) {
  SingleLayer single(kernels, context, objects);
  const int64_t width = single.weight.shape(0), inputs = single.weight.size() / width;
  WideLinear op{};
  op.rows = single.call.lead.size() / inputs;
  single.fill(op, {op.rows, inputs}, {op.rows, width});
  single.call.run(kernels.wide_linear, op);
}

inline void conv2d(const Kernels& kernels, int64_t context, const LayerObjects& objects, std::array<int, 2> stride,
                   std::array<int, 2> padding, bool relu, bool planar, bool planar_weight, Object active) {
  SingleLayer single(kernels, context, objects);
  const TensorView &x = single.call.lead, &weight = single.weight;
  require(weight.rank() == 4, "weight has the wrong shape");
  const auto axis = [&](int i) -> ConvAxis {
    const int64_t size = x.shape(i + 1 + planar), kernel = weight.shape(i + 1 + planar_weight),
                  slack = size + 2 * int64_t(padding[i]) - kernel;
    require(stride[i] > 0 && padding[i] >= 0 && slack >= 0, "the kernel does not fit the image");
    return {size, kernel, stride[i], padding[i], slack / stride[i] + 1};
  };
  Conv2d op{{}, x.shape(0), weight.shape(planar_weight ? 1 : 3), axis(0), axis(1), nullptr, planar};
  const Call::Shape out_shape = {op.batch, op.down.outputs, op.across.outputs, weight.shape(0)};
  single.fill(op, {op.batch, op.down.size, op.across.size, op.channels}, out_shape);
  if (planar_weight) op.layer.planes = op.channels;
  op.layer.activation = relu ? Activation::relu : Activation::none;
  op.active = static_cast<uint8_t*>(single.call.optional_out("the ReLU's mask", active, DType::byte, out_shape));
  require(active != Py_None || !relu || !op.backward, "forward did not keep the ReLU's mask");
  Shortcut::announce(kernels.conv2d, op);
  single.call.run(kernels.conv2d, op);
}

// `tensors` is the four weights, the frames and the background. With `grads`, `out` is a gradient.
inline void frame_maps(const Kernels& kernels, int64_t context, Objects<6> tensors, std::optional<Objects<4>> grads,
                       Object out, Object moments, double slope, double eps, py::function allocate) {
  const Call call(kernels, context, tensors[0]);
  const TensorView frames(tensors[4]), second(tensors[3]);
  const int64_t batch = frames.shape(0), height = frames.shape(1), width = frames.shape(2), channels = frames.shape(3);
  const int64_t hidden = call.lead.shape(0), kernel = call.lead.shape(2), outputs = second.shape(0),
                patch = second.shape(2);
  require(call.dtype == call.accumulator && frames.size() && second.size() && kernel % 2 &&
              patch <= smaller(height, width) && (height + kernel) * (width + kernel) <= INT32_MAX,
          "the frames and the weights do not fit");
  const auto weights = [&](const Object* objects) -> FrameMaps::Weights {
    return {call.optional_in("w1", objects[0], call.dtype, {hidden, channels, kernel, kernel}),
            call.optional_in("bn_weight", objects[1], call.dtype, {hidden}),
            call.optional_in("bn_bias", objects[2], call.dtype, {hidden}),
            call.optional_in("w2", objects[3], call.dtype, {outputs, hidden, patch, patch})};
  };
  require(tensors[1] != Py_None && tensors[2] != Py_None, "a weight is missing");
  WorkspaceOwner owner{std::move(allocate), {}};
  call.run(kernels.frame_maps,
           {call.dtype,
            grads.has_value(),
            batch,
            height,
            width,
            channels,
            hidden,
            kernel,
            outputs,
            patch,
            slope,
            eps,
            static_cast<uint8_t*>(call.in("frames", tensors[4], DType::byte, {batch, height, width, channels})),
            static_cast<uint8_t*>(call.in("background", tensors[5], DType::byte, {height, width, channels})),
            weights(tensors.data()),
            grads ? weights(grads->data()) : FrameMaps::Weights{},
            call.in("moments", moments, call.dtype, {2, hidden}),
            call.in("out", out, call.dtype, {batch, outputs, height / patch, width / patch}),
            {WorkspaceOwner::take, &owner}});
}

using EdgeRun =
    std::tuple<int64_t, int64_t, bool, int64_t, int64_t, Object>;  // nodes, slots, pairs, first, count, mask

inline EdgeStage edge_run(const Call& call, const EdgeRun& run) {
  EdgeStage op{};
  Object mask;
  std::tie(op.nodes, op.slots, op.pairs, op.first, op.count, mask) = run;
  op.senders = op.slots - op.pairs;
  require(op.senders > 0 && (op.pairs || op.slots == 1) && op.nodes % op.slots == 0 && op.first >= 0 && op.count > 0 &&
              op.count <= op.nodes - op.first && call.lead.rank() > 0,
          "the run of receivers is out of range");
  op.dtype = call.dtype;
  op.width = call.lead.shape(call.lead.rank() - 1);
  require(op.width > 0, "a layer has no outputs");
  op.mask = static_cast<uint8_t*>(call.optional_in("mask", mask, DType::byte, {op.nodes}));
  return op;
}

// Runs backward if `input_grad` is given, and `out` is then the output's gradient.
inline void edge_stage(const Kernels& kernels, int64_t context, const EdgeRun& run, Object input, bool from_nodes,
                       int activation, double eps, Objects<2> norm, Object stats, Object out, bool summed,
                       Object input_grad, Object partials) {
  const Call call(kernels, context, input);
  EdgeStage op = edge_run(call, run);
  op.activation = activation_at(activation);
  op.normalised = eps >= 0;
  op.eps = eps;
  op.from_nodes = from_nodes;
  op.summed = summed;
  op.input = from_nodes ? call.in("input", input, call.dtype, {1 + op.pairs, op.nodes, op.width})
                        : call.in("input", input, call.dtype, {op.count, op.senders, op.width});
  op.scale = call.optional_in("ln_weight", norm[0], call.dtype, {op.width});
  op.shift = call.optional_in("ln_bias", norm[1], call.dtype, {op.width});
  if (op.normalised)
    op.stats = static_cast<float*>(call.out("stats", stats, DType::f32, {op.count, op.senders, kEdgeStats}));
  op.out = call.out("out", out, call.dtype, {op.count, summed ? 1 : op.senders, op.width});
  if (input_grad == Py_None) return call.run(kernels.edge_stage_forward, op);
  op.input_grad = call.out("a gradient", input_grad, call.dtype, {op.count, op.senders, op.width});
  op.lanes = TensorView(partials).shape(0);
  op.partials = static_cast<float*>(call.out("partials", partials, DType::f32, {op.lanes, 3, op.width}));
  call.run(kernels.edge_stage_backward, op);
}

inline void edge_node_gradients(const Kernels& kernels, int64_t context, const EdgeRun& run, Object edge_grads,
                                Object node_grads) {
  const Call call(kernels, context, edge_grads);
  EdgeStage op = edge_run(call, run);
  op.input_grad = call.in("edge gradients", edge_grads, call.dtype, {op.count, op.senders, op.width});
  require(op.pairs, "rows have no senders");
  op.node_grads = static_cast<float*>(call.out("node gradients", node_grads, DType::f32, {2, op.nodes, op.width}));
  call.run(kernels.edge_node_gradients, op);
}

}  // namespace pyrep::bound
