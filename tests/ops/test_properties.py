"""Seeded property tests: any tensor that a built-in op would take gives the reference's result."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrep import ops
from pyrep.ops import samples as s
from tests.ops.layouts import negated_lazily, offset, strided, transposed

SMOOTH = ["none", "elu", "silu", "gelu", "gelu_tanh", "tanh"]
few = settings(max_examples=12)
small, reductions = st.integers(0, 6), st.sampled_from(["mean", "sum", "none"])


@st.composite
def layer(draw):
    # LayerNorm over one or two values has gradients that are all rounding error.
    extras = draw(st.sampled_from(["", "bias", "norm", "bias norm scale", "norm affine"]))
    return f"{draw(st.integers(4 if 'norm' in extras else 1, 70))} {extras} {draw(st.sampled_from(SMOOTH))}"


layers = st.lists(layer(), min_size=1, max_size=3)
ARGUMENTS = {
    "edge_messages": st.tuples(small, small, st.integers(1, 9), st.integers(8, 70)),
    "edge_network": st.tuples(small, small, st.integers(1, 9), layers),
    "mlp": st.tuples(st.integers(0, 110), st.integers(1, 70), layers),
    "conv2d": st.tuples(small, st.integers(1, 20), st.integers(3, 9), st.integers(1, 70), st.integers(1, 3)),
    "frame_maps": st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(2, 12), st.integers(2, 40)),
    "rescale": st.tuples(small, st.integers(3, 70)),
    "hinge_loss": st.tuples(small, st.integers(1, 5), st.integers(0, 40)),
    "batch_hinge_loss": st.tuples(st.integers(0, 20), st.integers(1, 5), small),
    "cosine_loss": st.tuples(small, small, st.integers(2, 70)),
    "count_closer": st.tuples(small, st.integers(0, 140), small),
    "stack_frames": st.one_of(
        st.tuples(small, st.integers(2, 4), small, st.integers(0, 70), st.just(1)),  # these have routes of their own
        st.tuples(small, st.integers(1, 5), small, st.integers(0, 70), st.integers(1, 5)),
    ),
    "ema_update_": st.tuples(st.integers(1, 4), st.integers(0, 70)),
}
OPTIONS = {
    "edge_messages": {"masked": st.booleans()},
    "edge_network": {"masked": st.booleans(), "aggregate": st.sampled_from(["sum", "mean"])},
    "conv2d": {"stride": st.integers(1, 4), "relu": st.booleans()},
    "hinge_loss": {"anchored": st.booleans(), "reduction": reductions},
    "batch_hinge_loss": {"count": st.integers(2, 4), "reduction": reductions},
    "cosine_loss": {"weighted": st.booleans(), "reduction": reductions},
    "ema_update_": {"decay": st.floats(0, 1)},
}


@pytest.mark.parametrize("name", s.SAMPLES)
@few
@given(data=st.data())
def test_any_size_and_layout(name, backend, data):
    torch.manual_seed(0)
    options = data.draw(st.fixed_dictionaries(OPTIONS.get(name, {})))
    sample = s.SAMPLES[name](*data.draw(ARGUMENTS[name]), **options).to(torch.float32, backend.device)
    layouts = st.sampled_from([torch.clone, strided, offset, transposed, negated_lazily])
    tensors = [data.draw(layouts)(t.detach()).requires_grad_(t.requires_grad) for t in sample.tensors]
    assert replace(sample, tensors=tensors).excess() <= 1


@pytest.mark.parametrize("name", s.SAMPLES)
def test_expanded_inputs_and_lazy_zeros(name, backend):
    sample = s.SAMPLES[name]().to(torch.float32, backend.device)
    last = sample.tensors[-1].detach()
    zeros = torch._efficientzerotensor(last.shape, dtype=last.dtype, device=last.device)
    for odd in (last[:1].expand_as(last), zeros):
        actual = replace(sample, tensors=[*sample.tensors[:-1], odd]).results()
        plain = torch.zeros_like(last) if odd is zeros else odd.contiguous()
        assert replace(sample, tensors=[*sample.tensors[:-1], plain]).excess(actual) <= 1


@pytest.mark.parametrize("name", s.SAMPLES)
@few
@given(data=st.data())
def test_nan_reaches_the_same_outputs(name, backend, data):
    torch.manual_seed(0)
    options = data.draw(st.fixed_dictionaries(OPTIONS.get(name, {})))
    sample = s.SAMPLES[name](**options).to(data.draw(st.sampled_from(backend.dtypes)), backend.device)
    victim = data.draw(st.sampled_from([t for t in sample.tensors if t.is_floating_point()]))
    victim.detach().view(-1)[data.draw(st.integers(0, victim.numel() - 1))] = float("nan")
    actual, expected = (sample.call(module, *sample.tensors) for module in (ops, ops.reference))
    assert torch.equal(actual.isnan(), expected.isnan())
    assert s.relative_error(actual, expected) < 0.05


@pytest.mark.parametrize("name", ["hinge_loss", "batch_hinge_loss", "cosine_loss", "edge_messages"])
def test_nan_reaches_the_same_input_gradients(name, backend):
    sample = s.SAMPLES[name]().to(torch.float32, backend.device)
    sample.tensors[0].detach()[1, 1, 1] = float("nan")
    assert s.relative_error(sample.results()[1], sample.expected()[1]) < 2e-5


@pytest.mark.parametrize("name", ["hinge_loss", "cosine_loss", "ema_update_"])
@pytest.mark.parametrize("index", [0, 1, -1])
def test_infinity(name, index, backend):
    options = {} if name == "ema_update_" else {"reduction": "none"}
    sample = s.SAMPLES[name](**options).to(torch.float32, backend.device)
    sample.tensors[index].detach().view(-1)[3] = float("inf")
    torch.testing.assert_close(*(sample.call(m, *sample.tensors) for m in (ops, ops.reference)), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "options", "scales"),
    [
        ("cosine_loss", {}, [0, 1e-36, 1e-20, 1e-9, 1e18, 1e25, 1e36]),
        ("cosine_loss", {"eps": 0.0}, [1e-36, 1e-20]),
        ("rescale", {}, [0, 1e-30, 1e30]),
        ("conv2d", {"padding": 1}, [0, 1e-20, 1e20]),
        ("hinge_loss", {}, [0, 1e-15, 1e15]),
        ("batch_hinge_loss", {}, [1e-15, 1e15]),
        ("edge_messages", {}, [0, 1e-30, 1e12]),
        *[("mlp", {"layers": (f"9 {f}", "4")}, [1e-20, 1e-3, 1e15]) for f in SMOOTH if f != "tanh"],
        ("mlp", {"layers": ("9 tanh", "4")}, [1e-20, 1e-3]),
        ("ema_update_", {}, [1e-30, 1e30]),
    ],
)
def test_extreme_scales(name, options, scales, backend):
    for scale in scales:
        sample = s.SAMPLES[name](**options)
        scaled = len(sample.tensors) if "hinge" in name or "ema" in name else 1
        tensors = [t * scale if i < scaled else t for i, t in enumerate(sample.tensors)]
        assert replace(sample, tensors=tensors).to(torch.float32, backend.device).excess() <= 1, scale


@pytest.mark.parametrize("eps", [0, 1e-5])
def test_rescaling_rows_of_one_value(eps):
    x = torch.tensor([[-2], [0], [3], [float("inf")], [float("nan")]], requires_grad=True)
    (out, grad), (expected, expected_grad) = (
        s.with_gradients(m.rescale(x, eps=eps), [x]) for m in (ops, ops.reference)
    )
    torch.testing.assert_close((out, grad[:3]), (expected, expected_grad[:3]), equal_nan=True)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 3e37])
@pytest.mark.parametrize("layout", [lambda sample: sample, s.Sample.channels_last], ids=["planes", "Winograd"])
def test_a_bad_pixel_spoils_only_the_patches_that_hold_it(bad, layout):
    sample = layout(s.conv2d(9, 32, 12, 32)).to(torch.float32)
    sample.tensors[0].detach()[8, 3, 5, 6] = bad
    assert s.relative_error(sample.results()[0], sample.expected()[0]) < 2e-5


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 3e37])
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1, 2)], ids=["x", "weight", "all"])
def test_a_bad_gradient_spoils_only_what_it_reaches(bad, wanted):
    """At a size that takes Winograd's path, whose tiles would spread it."""
    x, weight, bias = s.conv2d(9, 32, 12, 32).channels_last().tensors
    grad = torch.randn(9, 32, 10, 11)
    grad[8, 3, 5, 6] = bad

    def gradients(module, dtype):
        tensors = [t.to(dtype, copy=True).requires_grad_(i in wanted) for i, t in enumerate((x, weight, bias))]
        return torch.autograd.grad(module.conv2d(*tensors), [tensors[i] for i in wanted], grad.to(dtype))

    for actual, expected in zip(gradients(ops, torch.float32), gradients(ops.reference, torch.float64), strict=True):
        assert s.relative_error(actual, expected.float()) < 2e-5


def test_layer_norm_far_from_zero(backend):
    """A one-pass variance would lose every digit here."""
    x = (torch.randn(5, 32) * 64).round().div(64).add(4096).to(backend.device)
    layers = [ops.Layer(torch.eye(32, device=backend.device), eps=1e-5)]
    assert s.relative_error(ops.mlp(x, layers), torch.layer_norm(x.double(), (32,))) < 1e-3


def test_long_sums_keep_their_digits(backend):
    x = torch.full((1, 1, 3_000_000), 0.1, device=backend.device)
    loss = ops.hinge_loss(x, torch.zeros_like(x), x)
    assert loss.item() == pytest.approx(2 * 3e6 * x[0, 0, 0].item() ** 2, rel=3e-6)
