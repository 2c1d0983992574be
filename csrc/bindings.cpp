// The module: each op as a method of a backend's kernels.
#include "backends.h"
#include "python/ema.h"
#include "python/losses.h"
#include "python/networks.h"
#include "python/product.h"
#include "python/signature.h"
#include "python/transforms.h"

namespace pyrep {
namespace {

py::object signature(PyObject* arguments) {
  Signature found;
  return found.add(arguments) ? py::object(py::bytes(found.bytes)) : py::none();
}

// The call's signature, its tensors and whether any wants a gradient. None if it cannot take a shortcut.
py::object describe_call(PyObject* arguments, bool grad_enabled) {
  std::vector<PyObject*> tensors;
  Signature found(tensors, grad_enabled);
  if (!found.add(arguments)) return py::none();
  py::tuple listed(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) listed[i] = py::handle(tensors[i]);
  return py::make_tuple(py::bytes(found.bytes), listed, found.wants_grad);
}

// compute(), and a shortcut to it or None.
py::tuple find_shortcut(const py::function& compute, const py::tuple& inputs) {
  Shortcut shortcut;
  const py::list results = (Shortcut::Listening(shortcut), compute());
  return py::make_tuple(results, shortcut.bind(inputs, results) ? py::cast(std::move(shortcut)) : py::none());
}

py::object run_shortcut(const Shortcut& shortcut, const py::tuple& inputs, int threads, py::function allocate) {
  bound::WorkspaceOwner owner{std::move(allocate), {}};
  return shortcut.run(inputs, threads, {bound::WorkspaceOwner::take, &owner});
}

bool has_lost_storage(PyObject* object) {
  DLTensor raw;
  if (!is_plain(object)) return false;
  if (!torch.exchange->view_of_object(object, &raw)) return !fits_its_storage(object, raw);
  PyErr_Clear();  // sparse, nested, meta or wrapped
  return false;
}

// Whether each is None, or a plain tensor that a kernel can read as it is.
bool all_ready(const py::sequence& tensors) {
  for (const py::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    if (!is_plain(tensor.ptr())) return false;
    const TensorView view(tensor.ptr());
    if (!view.is_contiguous() || !view.data() || is_lazily_negated(tensor.ptr())) return false;
  }
  return true;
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
           PyUnicode_InternFromString("requires_grad"),
           PyUnicode_InternFromString("new_empty_strided"),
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
  py::class_<Shortcut>(module, "Shortcut", py::module_local()).def("run", run_shortcut);
  module.def("describe_call", describe_call);
  module.def("find_shortcut", find_shortcut);
  module.def("dicts_hold", bound::dicts_hold);
  module.def("signature", signature);
  module.def("has_lost_storage", has_lost_storage);
  module.def("all_ready", all_ready);
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("cuda", &Kernels::cuda)
      .def("hinge_loss", bound::hinge_loss)
      .def("cosine_loss", bound::cosine_loss)
      .def("batch_hinge_loss", bound::batch_hinge_loss)
      .def("count_closer", bound::count_closer)
      .def("rescale", bound::rescale)
      .def("conv2d", bound::conv2d)
      .def("wide_linear", bound::wide_linear)
      .def("frame_maps", bound::frame_maps)
      .def("stack_frames", bound::stack_frames)
      .def("ema_update", bound::ema_update)
      .def("edge_messages", bound::edge_messages)
      .def("edge_stage", bound::edge_stage)
      .def("edge_node_gradients", bound::edge_node_gradients)
      .def("product", bound::product);
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.attr("FEW_ROWS") = kFewRows;
  module.attr("KEY_PANEL") = kKeyPanel;
  module.attr("COSINE_ROW_VALUES") = kCosineRowValues;
  module.attr("EDGE_STATS") = kEdgeStats;
  module.attr("PRODUCT_TILE") = kProductTile;
  module.attr("CUDA_TARGETS") = PYREP_CUDA_TARGETS;
  module.attr("cpu") = cpu_backends();
#ifdef PYREP_WITH_CUDA
  module.attr("cuda") = cuda::kernels();
#else
  module.attr("cuda") = py::none();
#endif
}
