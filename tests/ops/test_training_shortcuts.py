"""A call with gradients that follows others like it does what it would have done as the first."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from pyrep import ops
from pyrep.ops import _op
from pyrep.ops import samples as s
from tests.ops.layouts import strided
from tests.ops.test_shortcuts import DIRECT, EVERY, as_first

# A narrow convolution's backward pass is mirrored, which takes several launches.
ONE_LAUNCH = {name: make for name, make in DIRECT.items() if name != "conv2d-narrow"}
ONE_LAUNCH["edge_messages-kept"] = partial(s.edge_messages, 5, 6, 66, 20, masked=True)
every_call = pytest.mark.parametrize("make", (EVERY | ONE_LAUNCH).values(), ids=EVERY | ONE_LAUNCH)
single_launches = pytest.mark.parametrize("make", ONE_LAUNCH.values(), ids=ONE_LAUNCH)


def primed(make, dtype=torch.float32):
    """The first call finds the op, and the second its launches."""
    for _ in range(2):
        make().to(dtype).results()
    return make().to(dtype)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


@every_call
def test_later_calls_use_their_own_tensors(make, backend, threads):
    for dtype in backend.dtypes:
        for count in (1, 3, 1, 1, 3, 3):
            threads(count)
            sample = make().to(dtype, backend.device)
            assert_same(sample.results(), as_first(sample.results))


@single_launches
def test_later_calls_skip_the_op(make, monkeypatch):
    sample = primed(make)
    for method in ("__call__", "run", "run_backward"):
        monkeypatch.delattr(_op.Op, method)
    assert sample.excess() <= 1


@every_call
def test_other_tensors_wanting_gradients(make):
    sample = primed(make)
    leaves = [tensor for tensor in sample.tensors if tensor.requires_grad]
    for wanted in [leaves[:1], leaves[1:2], leaves[-1:], leaves[1:]] * 3:
        for leaf in leaves:
            leaf.requires_grad_(any(leaf is each for each in wanted))
        assert_same(sample.results(), as_first(sample.results))


@every_call
def test_calls_whose_backward_passes_come_later(make):
    samples = [primed(make) for _ in range(3)]
    outs = [sample.call(ops, *sample.tensors) for sample in samples]
    for sample, out in zip(samples, outs, strict=True):
        assert_same(s.with_gradients(out, sample.tensors), as_first(sample.results))


@every_call
@pytest.mark.parametrize("earlier_calls", range(3))
def test_checkpointing_recomputes_by_a_shorter_way(make, earlier_calls):
    for _ in range(earlier_calls):
        make().to(torch.float32).results()
    sample = make().to(torch.float32)
    out = checkpoint(partial(sample.call, ops), *sample.tensors, use_reentrant=False)
    assert_same(s.with_gradients(out, sample.tensors), as_first(sample.results))


@single_launches
@pytest.mark.parametrize(
    "disguise",
    [lambda t: t.transpose(0, -1).contiguous().transpose(0, -1), strided],
    ids=["transposed", "strided"],
)
def test_saved_tensors_and_gradients_in_other_layouts(make, disguise):
    sample = primed(make)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, disguise):
        out = sample.call(ops, *sample.tensors)
    out.register_hook(disguise)
    assert sample.excess(s.with_gradients(out, sample.tensors)) <= 1


@single_launches
def test_second_derivatives_and_batched_gradients(make):
    sample = primed(make, torch.float64)

    def derivatives(module):
        out = sample.call(module, *sample.tensors)
        grads = torch.stack([s.probe(out), out.detach()])
        (batched,) = torch.autograd.grad(out, sample.tensors[0], grads, retain_graph=True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(out.square().sum(), sample.tensors[0], create_graph=True)
        return batched, s.with_gradients(grad, sample.tensors)

    torch.testing.assert_close(derivatives(ops), derivatives(ops.reference))


@single_launches
def test_a_profiler_sees_a_backward_pass(make):
    sample = primed(make)
    out = sample.call(ops, *sample.tensors)
    with profile() as trace:
        out.sum().backward()
    assert any(event.name.startswith("pyrep::") for event in trace.events())


@single_launches
@pytest.mark.parametrize("freed", range(3))
def test_freed_storage_is_still_refused(make, freed):
    sample = primed(make)
    out = sample.call(ops, *sample.tensors)
    sample.tensors[freed].untyped_storage().resize_(8)
    for attempt in (sample.results, out.sum().backward):
        with pytest.raises(ValueError, match="was its storage freed"):
            attempt()


@single_launches
def test_a_weight_changed_before_backward_is_refused(make):
    sample = primed(make)
    out = sample.call(ops, *sample.tensors)
    sample.tensors[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("order", [1, -1], ids=["tied first", "tied later"])
def test_tied_weights(order):
    x, a, b = (torch.randn(4, 4, requires_grad=True) for _ in range(3))
    for weights in [(x, x), (a, a), (a, b), (b, a), (a, b)][::order]:
        layers = [ops.Layer(weight, activation="tanh") for weight in weights]
        torch.testing.assert_close(*(s.with_gradients(m.mlp(x, layers), (x, a, b)) for m in (ops, ops.reference)))


def test_calls_from_several_threads():
    samples = [make().to(torch.float32) for make in ONE_LAUNCH.values() for _ in range(6)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda each: s.with_gradients(each.call(ops, *each.tensors), each.tensors), samples)
        assert all(sample.excess(result) <= 1 for sample, result in zip(samples, list(results), strict=True))
