// Fills each op's argument struct from tensors, and runs it on a backend.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>

#include "backends.h"
#include "python/ema_plan.h"

namespace py = pybind11;

// Arguments pass through as borrowed pointers. Python's lists keep them alive for the call.
template <>
struct pybind11::detail::type_caster<PyObject> {
  static constexpr auto name = const_name("object");
  template <class>
  using cast_op_type = PyObject*;
  bool load(handle source, bool) {
    value = source.ptr();
    return true;
  }
  operator PyObject*() { return value; }
  PyObject* value = nullptr;
};

namespace pyrep {
namespace {

using Object = PyObject*;
template <int kCount>
using Objects = std::array<Object, kCount>;

// Forward gets `rows` and perhaps `total`. Backward gets neither, but a gradient.
using LossObjects = std::tuple<Object, Object, Object, double>;  // rows, total, grad, divisor

RowLosses row_losses(const Call& call, int64_t count, const LossObjects& objects) {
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

void hinge_loss(const Kernels& kernels, int64_t context, Objects<4> inputs, Objects<4> grads, Object slack,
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

void cosine_loss(const Kernels& kernels, int64_t context, Objects<3> inputs, Objects<3> grads, Object kept,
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

Distances distances(const Call& call, Object queries, Object keys, int64_t key_count) {
  const int64_t count = call.lead.shape(0), width = call.lead.shape(1);
  require(key_count >= 0, "the key count is negative");
  return {call.accumulator,
          count,
          key_count,
          width,
          call.in("queries", queries, call.accumulator, {count, width}),
          call.in("keys", keys, call.accumulator, {ceil_div(key_count, kKeyPanel), width, kKeyPanel})};
}

// `out` takes the sums or, if `grad` is given, the queries' gradient.
void batch_hinge_loss(const Kernels& kernels, int64_t context, Object queries, Object keys, Object out, Object grad,
                      bool swapped, double scale, double margin) {
  const Call call(kernels, context, queries);
  const int64_t count = call.lead.shape(0);
  BatchHingeLoss op{distances(call, queries, keys, count), scale, margin, nullptr, nullptr, swapped, nullptr};
  if (grad == Py_None) {
    op.sums = call.out("sums", out, call.dtype, {count});
    return call.run(kernels.batch_hinge_loss_forward, op);
  }
  op.sums_grad = call.in("grad", grad, call.dtype, {count});
  op.queries_grad = call.out("a gradient", out, call.dtype, {count, op.distances.width});
  call.run(kernels.batch_hinge_loss_backward, op);
}

void count_closer(const Kernels& kernels, int64_t context, Object queries, Object matches, Object keys,
                  int64_t key_count, Object counts) {
  const Call call(kernels, context, queries);
  const Distances all = distances(call, queries, keys, key_count);
  call.run(kernels.count_closer, {all, call.in("matches", matches, call.dtype, {all.query_count, all.width}),
                                  static_cast<int64_t*>(call.out("counts", counts, DType::i64, {all.query_count, 2}))});
}

// Runs backward if `x_grad` is given, and `out` is then the output's gradient.
void rescale(const Kernels& kernels, int64_t context, Object x, Object out, Object extremes, Object x_grad,
             double eps) {
  const Call call(kernels, context, x);
  require(call.lead.rank() > 0 && call.lead.shape(call.lead.rank() - 1) > 0, "x has empty rows");
  const int64_t width = call.lead.shape(call.lead.rank() - 1), rows = call.lead.size() / width;
  call.run(kernels.rescale,
           {call.dtype, rows, width, eps, call.in("x", x, call.dtype, {rows, width}),
            call.in("extremes", extremes, call.accumulator, {rows, 2}), call.out("out", out, call.dtype, {rows, width}),
            call.optional_out("a gradient", x_grad, call.dtype, {rows, width})});
}

void stack_frames(const Kernels& kernels, int64_t context, Object gains, Object frames, Object indices, Object shifts,
                  Object out) {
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

// False, with nothing changed, if the tensors need more care than one launch gives.
bool ema_update(const Kernels& kernels, int64_t context, EmaPlan& plan, const py::list& targets,
                const py::list& sources, const std::optional<py::list>& masters, double decay, Object device_decay) {
  if (!plan.read(kernels, targets.ptr(), sources.ptr(), masters ? masters->ptr() : nullptr)) return false;
  EmaUpdate op{plan.pairs.data(), int64_t(plan.pairs.size()), decay, nullptr};
  if (op.count && device_decay != Py_None)
    op.device_decay =
        static_cast<double*>(Call(kernels, context, targets[0].ptr()).in("decay", device_decay, DType::f64, {}));
  Call::run(kernels.ema_update, op, make_launch(kernels, context, plan.device));
  return true;
}

// Whether the dicts' values, in order, are still exactly these objects.
bool dicts_hold(const py::list& dicts, const py::list& values) {
  Py_ssize_t count = 0;
  for (const py::handle dict : dicts) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value); ++count)
      if (count == PyList_GET_SIZE(values.ptr()) || value != PyList_GET_ITEM(values.ptr(), count)) return false;
  }
  return count == PyList_GET_SIZE(values.ptr());
}

Activation activation_at(int index) {
  require(index >= 0 && index < int(Activation::count), "unknown activation");
  return Activation(index);
}

LayerTensors layer_tensors(const Call& call, DType dtype, const Layer& layer, const Object* objects) {
  return {call.optional_in("a layer's weight", objects[0], dtype, {layer.width, layer.inputs}),
          call.optional_in("a layer's bias", objects[1], dtype, {layer.width}),
          call.optional_in("a layer's ln_weight", objects[2], dtype, {layer.width}),
          call.optional_in("a layer's ln_bias", objects[3], dtype, {layer.width})};
}

// Weights may be float32 beside a 16-bit input.
DType weight_dtype(const Call& call, Object weight) {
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
void edge_messages(const Kernels& kernels, int64_t context, const std::vector<Object>& tensors,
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
  op.batch = call.lead.shape(0);
  op.slots = call.lead.shape(1);
  op.dim = call.lead.shape(2);
  require(op.dim > 0 && (pairs || op.slots == 1), "z has the wrong shape");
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

void wide_linear(const Kernels& kernels, int64_t context, const LayerObjects& objects) {
  SingleLayer single(kernels, context, objects);
  const int64_t width = single.weight.shape(0), inputs = single.weight.size() / width;
  WideLinear op{};
  op.rows = single.call.lead.size() / inputs;
  single.fill(op, {op.rows, inputs}, {op.rows, width});
  single.call.run(kernels.wide_linear, op);
}

void conv2d(const Kernels& kernels, int64_t context, const LayerObjects& objects, std::array<int, 2> stride,
            std::array<int, 2> padding, bool relu, Object active) {
  SingleLayer single(kernels, context, objects);
  const TensorView &x = single.call.lead, &weight = single.weight;
  require(weight.rank() == 4, "weight has the wrong shape");
  const auto axis = [&](int i) -> ConvAxis {
    const int64_t size = x.shape(i + 1), kernel = weight.shape(i + 1), slack = size + 2 * int64_t(padding[i]) - kernel;
    require(stride[i] > 0 && padding[i] >= 0 && slack >= 0, "the kernel does not fit the image");
    return {size, kernel, stride[i], padding[i], slack / stride[i] + 1};
  };
  Conv2d op{{}, x.shape(0), weight.shape(3), axis(0), axis(1), nullptr};
  const Call::Shape out_shape = {op.batch, op.down.outputs, op.across.outputs, weight.shape(0)};
  single.fill(op, {op.batch, op.down.size, op.across.size, op.channels}, out_shape);
  op.layer.activation = relu ? Activation::relu : Activation::none;
  op.active = static_cast<uint8_t*>(single.call.optional_out("the ReLU's mask", active, DType::byte, out_shape));
  require(active != Py_None || !relu || !op.backward, "forward did not keep the ReLU's mask");
  single.call.run(kernels.conv2d, op);
}

// `tensors` is the four weights, the frames and the background. With `grads`, `out` is a gradient.
void frame_maps(const Kernels& kernels, int64_t context, Objects<6> tensors, std::optional<Objects<4>> grads,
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

EdgeStage edge_run(const Call& call, const EdgeRun& run) {
  EdgeStage op{};
  Object mask;
  std::tie(op.nodes, op.slots, op.pairs, op.first, op.count, mask) = run;
  op.senders = op.slots - op.pairs;
  require(op.senders > 0 && (op.pairs || op.slots == 1) && op.nodes % op.slots == 0 && op.first >= 0 && op.count > 0 &&
              op.count <= op.nodes - op.first && call.lead.rank() > 0,
          "the run of receivers is out of range");
  op.dtype = call.dtype;
  op.width = call.lead.shape(call.lead.rank() - 1);
  op.mask = static_cast<uint8_t*>(call.optional_in("mask", mask, DType::byte, {op.nodes}));
  return op;
}

// Runs backward if `input_grad` is given, and `out` is then the output's gradient.
void edge_stage(const Kernels& kernels, int64_t context, const EdgeRun& run, Object input, bool from_nodes,
                int activation, double eps, Objects<2> norm, Object stats, Object out, bool summed, Object input_grad,
                Object partials) {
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

void edge_node_gradients(const Kernels& kernels, int64_t context, const EdgeRun& run, Object edge_grads,
                         Object node_grads) {
  const Call call(kernels, context, edge_grads);
  EdgeStage op = edge_run(call, run);
  op.input_grad = call.in("edge gradients", edge_grads, call.dtype, {op.count, op.senders, op.width});
  op.node_grads =
      static_cast<float*>(call.out("node gradients", node_grads, DType::f32, {1 + op.pairs, op.nodes, op.width}));
  call.run(kernels.edge_node_gradients, op);
}

void find_torch() {
  const py::module_ module = py::module_::import("torch");
  const auto keep_type = [](py::object type) { return reinterpret_cast<PyTypeObject*>(type.release().ptr()); };
  const py::capsule table = module.attr("Tensor").attr("__dlpack_c_exchange_api__");
  torch = {keep_type(module.attr("Tensor")),
           keep_type(module.attr("nn").attr("Parameter")),
           table.get_pointer<DLPackExchange>(),
           PyUnicode_InternFromString("untyped_storage"),
           PyUnicode_InternFromString("nbytes"),
           PyUnicode_InternFromString("storage_offset"),
           py::object(module.attr("Tensor").attr("is_neg")).release().ptr()};
  require(torch.exchange->major == 1 && torch.exchange->view_of_object, "this torch does not offer DLPack 1.x views");
}

}  // namespace
}  // namespace pyrep

PYBIND11_MODULE(_native, module) {
  using namespace pyrep;
  find_torch();
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError&) {
    }
  });
  py::class_<EmaPlan>(module, "EmaPlan", py::module_local()).def(py::init<bool>());
  module.def("dicts_hold", dicts_hold);
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("cuda", &Kernels::cuda)
      .def("hinge_loss", hinge_loss)
      .def("cosine_loss", cosine_loss)
      .def("batch_hinge_loss", batch_hinge_loss)
      .def("count_closer", count_closer)
      .def("rescale", rescale)
      .def("conv2d", conv2d)
      .def("wide_linear", wide_linear)
      .def("frame_maps", frame_maps)
      .def("stack_frames", stack_frames)
      .def("ema_update", ema_update)
      .def("edge_messages", edge_messages)
      .def("edge_stage", edge_stage)
      .def("edge_node_gradients", edge_node_gradients);
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.attr("KEY_PANEL") = kKeyPanel;
  module.attr("COSINE_ROW_VALUES") = kCosineRowValues;
  module.attr("EDGE_STATS") = kEdgeStats;
  module.attr("CUDA_TARGETS") = PYREP_CUDA_TARGETS;
  module.attr("cpu") = cpu_backends();
#ifdef PYREP_WITH_CUDA
  module.attr("cuda") = cuda::kernels();
#else
  module.attr("cuda") = py::none();
#endif
}
