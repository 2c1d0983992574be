"""What every public op promises, as a built-in op would. A new op inherits all of it through SAMPLES."""

import copy
import importlib
import io
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.export.passes import move_to_device_pass
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pyrep import ops
from pyrep.ops import _backend, _conv_routes, _op, _plans
from pyrep.ops.samples import SAMPLES, probe, relative_error, with_gradients
from tests.ops.layouts import strided

EVERY = {
    **SAMPLES,
    "edge_messages-masked": lambda: SAMPLES["edge_messages"](3, 4, 66, 8, masked=True),
    "conv2d-relu": lambda: SAMPLES["conv2d"](stride=2, padding=1, relu=True),
    "conv2d-mirrored": lambda: SAMPLES["conv2d"](2, 12, 3, 2, padding=1),
    "batch_hinge_loss-long": lambda: SAMPLES["batch_hinge_loss"](3, 2, 13),
    "mlp-wide": lambda: SAMPLES["mlp"](5, 370, ("360 bias",)),
    "hinge_loss-rows": lambda: SAMPLES["hinge_loss"](anchored=True, reduction="none"),
    "cosine_loss-weighted": lambda: SAMPLES["cosine_loss"](weighted=True),
}
every_op = pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
DIFFERENTIABLE = {name: make for name, make in EVERY.items() if make().differentiable}
differentiable_ops = pytest.mark.parametrize("make", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)


@pytest.fixture(autouse=True)
def _routes_of_large_calls(request, monkeypatch):
    """They need more values than a whole Jacobian has room for."""
    monkeypatch.setattr(_plans, "_plans", {})
    if "mlp-wide" in request.node.name:
        monkeypatch.setattr(importlib.import_module("pyrep.ops.edge_messages"), "_is_better_unfused", lambda *_: True)
    if "conv2d-mirrored" in request.node.name:
        monkeypatch.setattr(_conv_routes, "_TINY_PRODUCTS", 0)


@pytest.fixture(autouse=True)
def _compiles_the_kernels(request, monkeypatch):
    """The samples are so small that the compiler would get their references."""
    if "small_calls" not in request.node.name:
        monkeypatch.setattr(_op, "INLINED_WORK", 0)


@pytest.fixture
def has_kernel(request, device):
    """A GPU leaves convolutions and MLPs to torch."""
    return device == "cpu" or not any(name in request.node.name for name in ("conv2d", "frame_maps", "mlp"))


class Calling(torch.nn.Module):
    def __init__(self, sample, module=ops):
        super().__init__()
        self.call = lambda *tensors: sample.call(module, *tensors)

    def forward(self, *tensors):
        return self.call(*tensors)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "pyrep":
            self.calls.append((func, args, result))
        return result


def passes(sample, function):
    return sample.excess(with_gradients(function(*sample.tensors), sample.tensors)) <= 1


def of_first(sample, module=ops):
    return lambda first: sample.call(module, first, *sample.tensors[1:])


def same_bits(results, others):
    return all(torch.equal(a, b) for a, b in zip(results, others, strict=True))


@every_op
def test_opcheck(make, device, has_kernel):
    sample = make().to(torch.float32, device)
    with Recording() as recording:
        sample.results()
    assert len(recording.calls) == has_kernel * (1 + sample.differentiable)
    for index, (op, args, _) in enumerate(recording.calls):
        wants_grad = sample.differentiable and index == 0

        def leaf(x, wants_grad=wants_grad):
            return x.detach().clone().requires_grad_(wants_grad and x.is_floating_point())

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args))


@every_op
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compile(make, dynamic, device, has_kernel):
    torch.compiler.reset()
    sample = make().to(torch.float32, device)
    compiled = torch.compile(Calling(sample), fullgraph=True, dynamic=dynamic)
    with profile() as trace:
        assert passes(sample, compiled)
    assert any(event.name.startswith("pyrep::") for event in trace.events()) == has_kernel


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "ema_update_"])
def test_one_dynamic_graph_serves_other_sizes(name):
    torch.compiler.reset()
    first, second = (SAMPLES[name](size).to(torch.float32) for size in (13, 29))
    compiled = torch.compile(Calling(first), fullgraph=True, dynamic=True, backend="aot_eager")
    assert passes(first, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert passes(second, compiled)


LARGE = {
    "edge_messages": (40, 5, 3, 64),
    "edge_network": (400, 9),
    "mlp": (30000,),
    "conv2d": (40, 3, 20),
    "rescale": (100, 3000),
    "hinge_loss": (3000, 8, 100),
    "batch_hinge_loss": (300,),
    "cosine_loss": (5, 32, 512),
}


@pytest.mark.parametrize("name", LARGE)
def test_only_small_calls_of_known_size_are_left_to_the_compiler(name):
    def calls_a_kernel(sample, **options):
        torch.compiler.reset()
        compiled = torch.compile(Calling(sample), fullgraph=True, **options)
        with profile() as trace:
            assert passes(sample, compiled)
        return any(event.name.startswith("pyrep::") for event in trace.events())

    small, large = (SAMPLES[name](*sizes).to(torch.float32) for sizes in ((), LARGE[name]))
    assert not calls_a_kernel(small)
    assert calls_a_kernel(small, dynamic=True, backend="aot_eager")
    assert calls_a_kernel(large, backend="aot_eager")
    assert "pyrep" in torch.export.export(Calling(small), tuple(small.tensors)).graph_module.code


def test_one_tensor_given_twice_compiles():
    z, other = torch.randn(2, 6, 3, 2).div(4).unbind()
    z.requires_grad_()

    def loss(module):
        return module.hinge_loss(z, other, z.flip(0), anchor=z) + module.cosine_loss(z, z)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled(ops), [z]), with_gradients(loss(ops.reference), [z]))


@every_op
@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
def test_export(make, strict):
    sample = make().to(torch.float32)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Calling(sample), tuple(sample.tensors), strict=strict), saved)
    program = torch.export.load(saved)
    assert "pyrep" in program.graph_module.code
    assert passes(sample, program.module())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_mlp_exported_on_the_cpu_runs_on_any_device(dtype, device):
    sample = SAMPLES["mlp"]().to(dtype)
    program = move_to_device_pass(torch.export.export(Calling(sample), tuple(sample.tensors)), device)
    assert "pyrep" in program.graph_module.code
    assert passes(sample.to(dtype, device), program.module())


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "ema_update_"])
def test_export_with_any_batch_size(name):
    first, second = (SAMPLES[name](size).to(torch.float32) for size in (13, 29))
    batch = torch.export.Dim("batch", min=2)
    shapes = tuple({0: batch} if len(tensor) == 13 else None for tensor in first.tensors)
    assert passes(second, torch.export.export(Calling(first), tuple(first.tensors), dynamic_shapes=(shapes,)).module())


@every_op
def test_meta(make):
    sample = make().to(torch.bfloat16)
    for fake, real in zip(sample.to(torch.bfloat16, "meta").results(), sample.results(), strict=True):
        assert (fake.device.type, fake.shape, fake.dtype) == ("meta", real.shape, real.dtype)


@differentiable_ops
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast(make, compiled, device):
    torch.compiler.reset()
    sample = make().to(torch.bfloat16, device)
    mixed = [sample.tensors[0], *sample.to(torch.float32, device).tensors[1:]]
    function = torch.compile(Calling(sample), fullgraph=True, backend="aot_eager") if compiled else Calling(sample)
    with torch.autocast(device, torch.bfloat16):
        out = function(*mixed)
    assert out.dtype == (torch.float32 if "loss" in sample.call.__qualname__ else torch.bfloat16)
    results = with_gradients(out, mixed)
    assert [grad.dtype for grad in results[1:]] == [tensor.dtype for tensor in mixed if tensor.requires_grad]
    assert sample.excess(results) <= 1


@every_op
def test_inference_mode(make, device):
    sample = make().to(torch.float32, device)
    with torch.inference_mode():
        out = sample.call(ops, *[tensor.clone() for tensor in sample.tensors])
    assert torch.equal(out, sample.results()[0])


@differentiable_ops
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(make, reentrant, device):
    sample = make().to(torch.float32, device)
    out = checkpoint(Calling(sample), *sample.tensors, use_reentrant=reentrant)
    out.backward(probe(out))
    assert same_bits([out, *(t.grad for t in sample.tensors if t.requires_grad)], sample.results())


@differentiable_ops
def test_func_grad_runs_the_kernels(make, device, has_kernel):
    sample = make().to(torch.float32, device)
    out, *expected = sample.results()
    gradient = torch.func.grad(lambda *xs: (sample.call(ops, *xs) * probe(out)).sum(), tuple(range(len(expected))))
    with profile() as trace:
        assert same_bits(gradient(*sample.tensors), expected)
    names = [event.name for event in trace.events()]
    assert any(name.startswith("pyrep::") and name.endswith("_backward") for name in names) == has_kernel


@every_op
def test_vmap(make, device):
    samples = [make().to(torch.float32, device) for _ in range(3)]
    stacked = [torch.stack(tensors) for tensors in zip(*(sample.tensors for sample in samples), strict=True)]
    for sample, out in zip(samples, torch.vmap(Calling(samples[0]))(*stacked), strict=True):
        assert relative_error(out, sample.expected()[0]) < 2e-5


@differentiable_ops
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.grad(lambda x: torch.func.grad(lambda y: f(y).square().sum())(x).square().sum()),
        lambda f: lambda x: torch.vmap(torch.func.grad(lambda y: f(y).sum()))(torch.stack([x, 2 * x])),
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: torch.compile(torch.func.grad(lambda x: f(x).sum()), fullgraph=True, backend="aot_eager"),
    ],
    ids=["jacrev", "jacfwd", "grad-grad", "vmap-grad", "batched-backward", "compiled-grad"],
)
def test_composed_transforms(make, transform):
    torch.compiler.reset()
    sample = make().to(torch.float64)
    actual, expected = (transform(of_first(sample, module))(sample.tensors[0]) for module in (ops, ops.reference))
    assert relative_error(actual, expected) < 1e-10


@differentiable_ops
def test_forward_mode(make):
    sample = make().to(torch.float64)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(sample.tensors[0], probe(sample.tensors[0]))
        actual, expected = (forward_ad.unpack_dual(of_first(sample, m)(dual)).tangent for m in (ops, ops.reference))
    assert relative_error(actual, expected) < 1e-10


@differentiable_ops
def test_first_and_second_derivatives_by_finite_differences(make):
    sample = make().to(torch.float64)
    assert torch.autograd.gradcheck(Calling(sample), sample.tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(Calling(sample), sample.tensors, fast_mode=True)


@differentiable_ops
def test_gradient_penalty(make, device):
    """The gradient that reaches a final loss needs none itself, which is where second derivatives get lost."""
    sample = make().to(torch.float32, device)

    def penalised(module):
        loss = sample.call(module, *sample.tensors).sum()
        (grad,) = torch.autograd.grad(loss, sample.tensors[0], create_graph=True)
        return with_gradients(loss + 100 * grad.square().sum(), sample.tensors)

    assert all(relative_error(*pair) < 1e-4 for pair in zip(penalised(ops), penalised(ops.reference), strict=True))


@differentiable_ops
def test_only_wanted_gradients_are_computed(make):
    sample = make().to(torch.float32)
    wanted = sample.tensors[:2][-1]
    for tensor in sample.tensors:
        tensor.requires_grad_(tensor is wanted)
    with Recording() as recording:
        sample.results()
    _, _, computed = recording.calls[-1]
    assert {tuple(sorted(grad.shape)) for grad in computed} == {tuple(sorted(wanted.shape))}  # conv2d's are permuted
    assert len(computed) == 1 + ("batch_hinge" in sample.call.__qualname__)  # its target is on both sides


@every_op
def test_inputs_survive_and_repeats_give_the_same_bits(make, backend):
    sample = make().to(torch.float32, backend.device)
    before = copy.deepcopy(sample.tensors)
    assert same_bits(sample.results(), sample.results())
    assert same_bits(sample.tensors, before)


@differentiable_ops
def test_backward_twice(make, backend):
    sample = make().to(torch.float32, backend.device)
    out = sample.call(ops, *sample.tensors)
    grad = probe(out)
    first, second = (torch.autograd.grad(out, sample.tensors[:2], grad, retain_graph=True) for _ in range(2))
    assert same_bits([*first, grad], [*second, probe(out)])


@differentiable_ops
def test_outputs_may_be_changed_in_place(make):
    sample = make().to(torch.float32)
    assert passes(sample, lambda *tensors: sample.call(ops, *tensors).mul_(2).div_(2))


@every_op
def test_other_default_device(make):
    sample = make().to(torch.float32)
    expected = sample.results()[0]
    with torch.device("meta"):
        assert torch.equal(sample.call(ops, *sample.tensors), expected)


@every_op
def test_wrapper_subclasses_get_the_reference(make):
    from torch.testing._internal.two_tensor import TwoTensor

    sample = make().to(torch.float32)
    out = sample.call(ops, *[TwoTensor(t.detach(), t.detach().clone()) for t in sample.tensors])
    assert relative_error(out.b, sample.expected()[0]) < 2e-5


@every_op
@pytest.mark.parametrize("kind", ["sparse", "nested", "complex", "integer", "list"])
def test_unsupported_tensors_never_reach_a_kernel(make, kind):
    sample = make().to(torch.float32)
    first = sample.tensors[0].detach()

    class Listed(list):
        def clone(self):
            return self

    with warnings.catch_warnings(action="ignore"):
        odd = {
            "sparse": first.to_sparse,
            "nested": lambda: torch.nested.nested_tensor([first]),
            "complex": first.cfloat,
            "integer": first.long,
            "list": lambda: Listed(first.tolist()),
        }[kind]()
    with pytest.raises(TypeError, match=r"^(z|x|w1|pred|queries|gains|targets\[0\]) must be"):
        of_first(sample)(odd)


def update_without_copies(module, *tensors):
    module.ema_update_(tensors[:3], tensors[3:], decay=0.9)


@every_op
@pytest.mark.parametrize("kept", ["nothing", "all but a byte"])
@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize("autocast", [False, True])
def test_freed_storage_is_refused(make, kept, layout, autocast):
    sample = make().to(torch.float32)
    call = sample.call if make is not EVERY["ema_update_"] else update_without_copies
    for freed in range(len(sample.tensors)):
        tensors = [layout(tensor) for tensor in sample.tensors]
        with torch.autocast("cpu", enabled=autocast):
            call(ops, *tensors)  # so that there is a plan, and perhaps a shortcut
            storage = tensors[freed].untyped_storage()
            storage.resize_(0 if kept == "nothing" else storage.nbytes() - 1)
            with pytest.raises(ValueError, match="was its storage freed"):
                call(ops, *tensors)


@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_storage_freed_before_backward_is_refused(layout):
    pred, target = torch.randn(4, 3, requires_grad=True), layout(torch.randn(4, 3))
    loss = ops.cosine_loss(pred, target)
    target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="was its storage freed"):
        loss.backward()


def test_direct_calls_cannot_read_out_of_bounds():
    big, small = torch.ones(64, 4, 4), torch.ones(1, 4, 4)
    with pytest.raises(ValueError, match="target has the wrong size"):
        torch.ops.pyrep.hinge_loss([big, small, big, None], 1.0, 0.5, "mean")
    with pytest.raises(ValueError, match="target has the wrong dtype"):
        torch.ops.pyrep.cosine_loss([big, big.half(), None], 1e-8, "mean")
    with pytest.raises(ValueError, match="weight has the wrong size"):
        torch.ops.pyrep.edge_messages([big, None, small[0], None, None, None], [0], [-1.0], 1, True, False, False, 0)


def test_cuda_tensors_need_a_cuda_build(monkeypatch):
    monkeypatch.setattr(_backend.native, "cuda", None)
    with torch._subclasses.FakeTensorMode():
        tensor = torch.empty(2, device="cuda")
    with pytest.raises(RuntimeError, match="built without its CUDA kernels"):
        _backend.kernels_for(tensor)
