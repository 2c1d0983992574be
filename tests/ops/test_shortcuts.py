"""A call that follows one like it does what it would have done as the first."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.profiler import profile

from pyrep import ops
from pyrep.ops import _op, _shortcuts
from pyrep.ops import samples as s

DIRECT = {
    "edge_messages": partial(s.edge_messages, masked=True),
    "edge_network": s.edge_network,
    "mlp": s.mlp,
    "mlp-threaded": partial(s.mlp, 700, 70, ("90 bias norm affine relu", "3")),
    "conv2d": partial(s.conv2d, stride=2, padding=(0, 1), relu=True),
    "conv2d-winograd": lambda: s.conv2d(9, 35, 11, 40, 3, padding=1).channels_last(),
    "conv2d-turned": partial(s.conv2d, 9, 35, 11, 40, 3),
    "conv2d-narrow": partial(s.conv2d, 9, 35, 11, 3, 3),
}
WITH_OTHER_STEPS = {
    "mlp-wide": partial(s.mlp, 70, 600, ("600 bias tanh",)),
    "mlp-empty": partial(s.mlp, 0),
    "conv2d-product": partial(s.conv2d, 9, 35, 21, 40, 1, relu=True),
    "conv2d-one-image": partial(s.conv2d, 1, relu=True),
    "conv2d-in-torch": partial(s.conv2d, 1, 128, 3, 64, 3, relu=True),
}
EVERY = DIRECT | WITH_OTHER_STEPS
direct_calls = pytest.mark.parametrize("make", DIRECT.values(), ids=DIRECT)


@torch.no_grad()
def forward(sample, tensors=None):
    return sample.call(ops, *tensors or sample.tensors)


def as_first(function, *arguments):
    with patch.object(_shortcuts, "_shortcuts", {}):
        return function(*arguments)


def primed(make):
    """A sample whose like has been seen."""
    forward(make().to(torch.float32))
    return make().to(torch.float32)


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_later_calls_use_their_own_tensors(make, backend, threads):
    for dtype in backend.dtypes:
        for count in (1, 3, 2):
            threads(count)
            sample = make().to(dtype, backend.device)
            out, expected = forward(sample), as_first(forward, sample)
            assert torch.equal(out, expected)
            assert out.stride() == expected.stride()
            if make is not EVERY["conv2d-one-image"]:  # with gradients, it goes to torch
                with_gradients = sample.call(ops, *sample.tensors)
                assert torch.equal(out, with_gradients)
                assert out.stride() == with_gradients.stride()


@direct_calls
def test_later_calls_skip_the_op(make, monkeypatch):
    sample = primed(make)
    monkeypatch.delattr(_op.Op, "run")
    assert s.relative_error(forward(sample), sample.expected()[0]) < 2e-5


@direct_calls
@pytest.mark.parametrize("first", [False, True], ids=["later", "first"])
@pytest.mark.parametrize(
    "disguise",
    [
        lambda t: t.neg()._neg_view(),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    ],
    ids=["negated", "transposed", "sliced"],
)
def test_other_layouts(make, disguise, first):
    for index in (0, 1):
        _shortcuts._shortcuts.clear()
        sample = make().to(torch.float32)
        disguised = [disguise(t.detach()) if i == index else t for i, t in enumerate(sample.tensors)]
        for tensors in [disguised, sample.tensors][:: 1 if first else -1] * 2:
            assert s.relative_error(forward(sample, tensors), sample.expected()[0]) < 2e-5


@pytest.mark.parametrize("order", [1, -1], ids=["tied first", "tied later"])
def test_tied_weights(order):
    x, a, b = torch.randn(3, 4, 4).unbind()
    for weights in [(x, x), (a, a), (a, b), (b, a)][::order]:
        layers = [ops.Layer(weight, activation="tanh") for weight in weights]
        torch.testing.assert_close(ops.mlp(x, layers), ops.reference.mlp(x, layers))


def test_other_options():
    x, weight = torch.randn(2, 1, 3, 5, 5).unbind()
    for options in [{}, {"relu": True}, {"padding": 1}, {"padding": 1, "stride": 2}, {"padding": (1, 0)}] * 2:
        torch.testing.assert_close(ops.conv2d(x, weight, **options), ops.reference.conv2d(x, weight, **options))


@direct_calls
def test_gradients_autocast_and_profilers_are_not_skipped(make):
    sample = primed(make)
    assert sample.excess() <= 1
    with torch.autocast("cpu", torch.bfloat16):
        assert forward(sample).dtype == torch.bfloat16
    with profile() as trace:
        forward(sample)
    assert any(event.name.startswith("pyrep::") for event in trace.events())


@direct_calls
@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_freed_storage_is_still_refused(make, kept_bytes):
    sample = primed(make)
    sample.tensors[2].untyped_storage().resize_(kept_bytes)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        forward(sample)


def test_a_shortcut_refuses_tensors_of_another_kind():
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    ops.mlp(x, [ops.Layer(weight)])
    (shortcut,) = _shortcuts._shortcuts.values()
    others = None, weight.half(), weight[:1].expand(4, 3), torch.ones(3, 4).T
    for inputs in [(x,), (x[:1], weight), *((x, other) for other in others)]:
        assert shortcut.run(inputs, 1, _shortcuts.workspace) is None
    (out,) = shortcut.run((x, weight), 1, _shortcuts.workspace)
    assert torch.equal(out, torch.full((2, 4), 3.0))


def test_calls_from_several_threads():
    samples = [make().to(torch.float32) for make in EVERY.values() for _ in range(6)]
    with ThreadPoolExecutor(4) as pool:
        for sample, out in zip(samples, pool.map(forward, samples), strict=True):
            assert s.relative_error(out, sample.expected()[0]) < 2e-5
