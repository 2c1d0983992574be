"""One list of cases, checked against the float64 reference on every backend and in every dtype."""

import importlib
from dataclasses import replace
from functools import partial

import pytest
import torch

from pyrep import ops
from pyrep.ops import _conv_routes, _plans
from pyrep.ops import samples as s
from pyrep.ops.conv2d import gradients
from pyrep.ops.layers import ACTIVATIONS

edge_module = importlib.import_module("pyrep.ops.edge_messages")

CASES = [
    *[partial(make) for make in s.SAMPLES.values()],
    *[partial(s.edge_messages, *sizes) for sizes in [(31, 2, 1, 17), (1, 13, 70, 33), (23, 5, 2, 64), (2, 3, 8, 130)]],
    *[partial(s.edge_messages, *sizes) for sizes in [(0, 3, 2, 8), (2, 0, 2, 8), (3, 1, 2, 8), (2, 3, 0, 8)]],
    partial(s.edge_messages, 30, 4, 3, 24, masked=True),
    partial(s.edge_messages, 2, 9, 66, 16, masked=True),
    *[partial(s.edge_network, 3, 4, 3, (f"19 bias {f}", f"16 bias norm affine {f}", "5 bias")) for f in ACTIVATIONS],
    *[partial(s.edge_network, 3, 4, 3, (f"24 bias {f}", "9 bias"), aggregate="sum") for f in ACTIVATIONS],
    partial(s.edge_network, 9, 4, 3, masked=True),
    partial(s.edge_network, 9, 3, 2, ("16 norm silu", "33 bias"), masked=True, aggregate="sum"),
    partial(s.edge_network, 3, 3, 2, ("7 bias",)),
    partial(s.edge_network, 5, 3, 2, ("8 bias elu", "80 bias elu"), masked=True),
    partial(s.edge_network, 2, 6, 5, ("8 tanh", "49 norm scale gelu", "12 bias silu", "16 bias norm affine")),
    partial(s.edge_network, 1, 2, 1, ("4200 bias norm affine silu", "3")),
    partial(s.edge_network, 1, 99, 1, ("3 bias tanh", "5 bias tanh", "1")),
    partial(s.mlp, 200, 70, ("32 bias relu", "32 bias norm affine relu", "2 bias")),
    partial(s.mlp, 7, 33, ("65 bias",)),
    partial(s.mlp, 1, 1, ("1 bias silu",)),
    partial(s.mlp, 0),
    partial(s.mlp, 330, 400, ("1 bias silu", "4")),
    partial(s.mlp, 131, 203, ("4 bias silu", "90 bias silu", "7 bias")),  # these two take dot products
    partial(s.mlp, 66, 15011, ("18 bias",)),
    partial(s.mlp, 130, 5, ("20 bias silu", "33 tanh", "17 bias norm elu", "2")),
    partial(s.mlp, 5, 451, ("301 bias silu", "3 bias")),
    partial(s.mlp, 65, 451, ("601 bias silu",)),
    partial(s.mlp, 101, 129, ("2050",)),
    partial(s.mlp, 33, 1043, ("259 bias",)),  # these two are wide layers, the second in several blocks
    partial(s.mlp, 241, 1088, ("250",)),
    partial(s.mlp, 47, 211, ("203 bias norm affine gelu", "190")),  # these four read their weights in place
    partial(s.mlp, 64, 2077, ("70 bias silu", "131")),
    partial(s.edge_messages, 2, 4, 67, 150, masked=True),
    partial(s.edge_network, 4, 2, 35, ("70 bias silu", "37 bias"), masked=True),
    partial(s.conv2d, 2, 4, 36, 32, 8, stride=4, relu=True),
    partial(s.conv2d, 5, 70, 7, 64, 3, padding=1, relu=True),
    partial(s.conv2d, 21, 4, 45, 33, 8, stride=4, relu=True),  # these four take Winograd's path
    partial(s.conv2d, 13, 17, 20, 70, 4, stride=2),
    partial(s.conv2d, 9, 35, 11, 40, 3, padding=(1, 2), relu=True),
    partial(s.conv2d, 2, 40, 49, 32, 2, padding=1),
    partial(s.conv2d, 2, 1, 4, 67, 2, stride=(3, 1), padding=(0, 3), relu=True),
    *[partial(s.conv2d, *sizes) for sizes in [(0,), (1, 5, 1, 17, 1), (2, 3, 4, 2)]],
    *[partial(s.conv2d, *sizes) for sizes in [(3, 19, 9, 7), (2, 32, 5, 1, 1), (70, 3, 40, 4, 2)]],  # as planes
    partial(s.conv2d, 3, 5, 14, 2, 2, stride=3, padding=(1, 2), relu=True),
    partial(s.conv2d, 3, 70, 63, 2, 2, stride=2, padding=1),  # whose planes are copied apart
    partial(s.conv2d, 3, 9, 6, 11, 1, relu=True),
    partial(s.conv2d, 3, 37, 12, 3, 3, padding=(0, 2), relu=True),  # these two are mirrored, and the third cannot be
    partial(s.conv2d, 2, 70, 19, 1, 4, padding=2),
    partial(s.conv2d, 2, 70, 9, 1, 2, padding=2),
    partial(s.conv2d, 3, 130, 17, 9, 3, stride=2),  # whose planes are turned, in several runs
    partial(s.conv2d, 2, 43, 11, 4, 7, stride=(2, 1), padding=(8, 3), relu=True),  # dot products, in several blocks
    partial(s.conv2d, 3, 7, 13, 2, 5, padding=4, relu=True),
    partial(s.conv2d, 2, 51, 3, 70, 3, stride=2, padding=1),  # and over too few pixels to repay packing the weight
    *[partial(s.conv2d, 2, 9, 6, 3, 1, **option) for option in [{"stride": (1, 2)}, {"padding": (0, 1)}]],
    partial(s.frame_maps, 2, 6, 20, 33, 9, 5, 4),
    *[partial(s.frame_maps, *sizes) for sizes in [(1, 1, 3, 1, 7, 3, 100), (4, 3, 5, 17, 1, 1, 0)]],
    *[partial(s.rescale, *sizes) for sizes in [(3, 3136), (2, 9001), (0, 3), (2, 0), (40, 3), (9001, 5), (3, 19)]],
    partial(s.rescale, 5, 70, tied=True, eps=0.5),
    *[
        partial(s.hinge_loss, *sizes)
        for sizes in [(1, 1, 1), (300, 3, 8), (3, 7, 331), (2, 8, 4200), (0, 2, 2), (2, 2, 0)]
    ],
    partial(s.hinge_loss, 17, 3, 5, anchored=True, reduction="none", margin=0.7, sigma=0.4),
    partial(s.hinge_loss, 17, 4, 4, reduction="sum"),
    *[partial(s.batch_hinge_loss, *sizes) for sizes in [(1, 2, 2), (2, 1, 1), (67, 3, 7), (0, 2, 2)]],
    *[partial(s.batch_hinge_loss, *sizes, count=4) for sizes in [(3, 5, 7), (19, 3, 51), (32, 4, 64), (33, 3, 89)]],
    partial(s.batch_hinge_loss, 13, count=3, reduction="sum"),
    partial(s.batch_hinge_loss, 18, count=4, reduction="none", margin=0.7, sigma=0.4),
    *[
        partial(s.cosine_loss, *sizes)
        for sizes in [(1, 1, 2), (5, 60, 16), (1, 3, 2317), (2, 1, 33600), (0, 2, 3), (2, 2, 0)]
    ],
    partial(s.cosine_loss, weighted=True, reduction="none"),
    partial(s.cosine_loss, weighted=True, reduction="sum", eps=5.0),
    *[partial(s.count_closer, *sizes) for sizes in [(1, 1, 1), (6, 1100, 2), (0, 3, 2), (3, 0, 2), (2, 3, 0)]],
    *[partial(s.ema_update_, *sizes) for sizes in [(1, 1), (170, 5), (3, 40001), (2, 0)]],
    partial(s.ema_update_, decay=0.2),
    *[
        partial(s.stack_frames, *sizes)
        for sizes in [(9, 4, 84, 84), (9, 4, 2, 3), (3, 3, 5, 8, 3), (2, 4, 2, 300), (2, 7, 1, 2, 170)]
    ],
    # Rows of several stretches, the last of them shorter than the shift.
    *[partial(s.stack_frames, 9, *sizes) for sizes in [(1, 2, 343, 3), (3, 2, 115, 3), (1, 2, 9, 300), (2, 2, 1025)]],
    *[partial(s.stack_frames, 9, depth, 2, 1024 // depth + 2) for depth in range(1, 6)],
    *[partial(s.stack_frames, *sizes) for sizes in [(0,), (2, 0), (2, 4, 3, 0)]],
    partial(s.stack_frames, frames=0),
]


@pytest.fixture
def stamps_always(monkeypatch):
    monkeypatch.setattr(importlib.import_module("pyrep.ops.frame_maps"), "_is_still", lambda *_: True)


@pytest.fixture
def nothing_is_tiny(monkeypatch):
    """Small convolutions then take the routes of large ones."""
    monkeypatch.setattr(_conv_routes, "_TINY_PRODUCTS", 0)
    monkeypatch.setattr(_plans, "_plans", {})


def case_id(case):
    words = [case.func.__name__, *map(str, case.args), *(f"{key}={value}" for key, value in case.keywords.items())]
    return "-".join(words).replace(" ", "_").replace("'", "")


def check_every_dtype(sample, backend):
    is_torchs = backend.device == "cuda" and sample.call.__qualname__.startswith("conv2d")
    for dtype in backend.dtypes:
        typed = sample.to(dtype, backend.device)
        if is_torchs:
            torch.testing.assert_close(typed.results(), typed.results(ops.reference), rtol=0, atol=0)
        # In float16, torch's own convolution with a ReLU can miss the tolerance.
        if not (is_torchs and sample.kinked and dtype == torch.float16):
            assert typed.excess() <= 1, dtype


def test_every_public_op_has_a_sample_and_a_reference():
    assert (
        set(s.SAMPLES)
        == set(ops.reference.__all__)
        == set(ops.__all__) - {"Aggregate", "Layer", "Reduction", "reference"}
    )


@pytest.mark.parametrize("case", CASES, ids=case_id)
@pytest.mark.usefixtures("stamps_always")
def test_matches_the_reference(case, backend):
    check_every_dtype(case(), backend)


@pytest.mark.parametrize("case", [case for case in CASES if case.func is s.conv2d], ids=case_id)
@pytest.mark.parametrize("last", [(), (0,), (1,), (0, 1)], ids=["neither", "x", "weight", "both"])
@pytest.mark.usefixtures("nothing_is_tiny")
def test_matches_the_reference_with_channels_last(case, last, backend):
    sample = case()
    turned = sample.channels_last().tensors
    sample = replace(sample, tensors=[turned[i] if i in last else t for i, t in enumerate(sample.tensors)])
    check_every_dtype(sample, backend)


@pytest.mark.parametrize(("outputs", "kernel"), [(11, 1), (11, 3), (1, 3)])
@pytest.mark.usefixtures("nothing_is_tiny")
def test_convolution_without_a_bias(outputs, kernel, backend):
    sample = s.conv2d(3, 9, 6, outputs, kernel)
    assert s.Sample(sample.call, sample.tensors[:2]).to(torch.float32, backend.device).excess() <= 1


@pytest.mark.parametrize("wants_x", [False, True])
@pytest.mark.parametrize(
    "sizes", [(3, 9, 6, 11), (3, 32, 19, 5), (1, 180, 4, 180)], ids=["kernel", "mirrored", "torch"]
)
@pytest.mark.usefixtures("nothing_is_tiny")
def test_a_convolutions_gradients_without_autograd(sizes, wants_x):
    x, weight, _ = s.conv2d(*sizes).channels_last().to(torch.float32).tensors
    out = ops.reference.conv2d(x.double(), weight.double(), padding=(1, 0))
    grad = s.probe(out)
    expected = torch.autograd.grad(out, (x, weight), grad)
    with torch.no_grad():
        actual = gradients(grad.float(), x, weight, 1, (1, 0), wants_x=wants_x)
    assert s.relative_error(actual[1], expected[1]) < 2e-5
    assert s.relative_error(actual[0], expected[0]) < 2e-5 if wants_x else actual[0] is None


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ((1, 3, 6, 19), None),
        ((1, 64, 7, 64), None),
        ((1, 64, 9, 64, 5), None),
        ((1, 3, 84, 32), "conv2d"),
        ((2, 3, 6, 19), "conv2d"),
        ((4, 32, 20, 3), "conv2d"),
        ((7, 180, 4, 180), None),
        ((8, 180, 4, 180), "conv2d"),
    ],
)
def test_the_route_of_a_convolution(sizes, kernel, threads):
    threads(2)
    with torch.profiler.profile() as trace:
        assert s.conv2d(*sizes).to(torch.float32).excess() <= 1
    ran = {event.name for event in trace.events() if event.name.startswith("pyrep::")}
    assert ran == ({f"pyrep::{kernel}", f"pyrep::{kernel}_backward"} if kernel else set())


@pytest.mark.parametrize(("outputs", "stride", "mirrored"), [(3, 1, True), (9, 1, False), (3, 2, False)])
def test_backward_is_mirrored_only_for_few_outputs_at_stride_one(outputs, stride, mirrored):
    with torch.profiler.profile() as trace:
        results = (sample := s.conv2d(16, 32, 20, outputs, stride=stride).to(torch.float32)).results()
    assert sample.excess(results) <= 1
    assert any(event.name == "aten::flip" for event in trace.events()) == mirrored


@pytest.mark.parametrize("case", [case for case in CASES if "edge" in case.func.__name__][::3], ids=case_id)
def test_recomputing_the_edges_matches_too(case, backend, monkeypatch):
    monkeypatch.setattr(edge_module, "EDGE_BUDGET_BYTES", 0)
    assert case().to(torch.float32, backend.device).excess() <= 1


@pytest.mark.parametrize("case", [case for case in CASES if case.func is s.edge_messages], ids=case_id)
def test_keeping_the_nodes_products_as_a_gpu_does_matches_too(case, backend, monkeypatch):
    monkeypatch.setattr(edge_module, "_CHEAP_INPUTS", 0)
    monkeypatch.setattr(_plans, "_plans", {})
    assert case().to(torch.float32, backend.device).excess() <= 1


@pytest.mark.parametrize(
    "case",
    [
        *(partial(make) for make in s.SAMPLES.values() if make().differentiable),
        *(partial(s.conv2d, 9, 35, 11, outputs) for outputs in (2, 40)),
        partial(s.conv2d, 16, 32, 20, 3),  # mirrored
    ],
    ids=case_id,
)
def test_each_gradient_alone(case, backend):
    sample = case().to(torch.float32, backend.device)
    for wanted in filter(torch.is_floating_point, sample.tensors):
        for tensor in sample.tensors:
            tensor.requires_grad_(tensor is wanted)
        assert sample.excess() <= 1


@pytest.mark.parametrize(("batch", "moving", "stamped"), [(40, 3, True), (40, 90, False), (1, 3, False)])
def test_frames_are_stamped_only_if_little_differs(batch, moving, stamped, threads):
    threads(2)
    sample = s.frame_maps(batch, 6, 30, 24, 9, 5, moving).to(torch.float64)
    with torch.profiler.profile() as trace:
        assert sample.excess() <= 1
    assert any(event.name == "pyrep::frame_maps" for event in trace.events()) == stamped


@pytest.mark.parametrize("dim", [2, 9])
def test_batch_hinge_past_one_block_of_keys(dim, backend):
    assert s.batch_hinge_loss(1030, 1, dim).to(torch.float32, backend.device).excess() <= 1


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize(
    "case",
    [
        partial(s.edge_network, 1, 40, 3, ("64 bias silu", "64 norm silu", "5 bias")),
        partial(s.edge_network, 5, 19, 70, ("64 bias silu", "64 norm silu", "5 bias"), masked=True),
        partial(s.mlp, 1000, 70, ("64 bias silu", "64")),
        partial(s.mlp, 9, 700, ("400 bias silu",)),
        partial(s.mlp, 69, 700, ("400 bias silu",)),
        partial(s.conv2d, 9, 16, 12, 40, padding=1, relu=True),
        partial(s.conv2d, 2, 16, 23, 40, padding=3, relu=True),
        partial(s.conv2d, 1, 5, 140, 9, stride=2, padding=1),
        partial(s.conv2d, 2, 21, 70, 2, 5, padding=2),
        partial(s.edge_network, 1, 3, 150, ("310 bias silu", "299 bias")),
        partial(s.count_closer, 3, 1500, 70),
        partial(s.frame_maps, 11, 2, 30, 24),
        partial(s.rescale, 70, 3001),
        partial(s.hinge_loss, 1001, 5, 31),
        partial(s.cosine_loss, 7, 143, 130),
        partial(s.batch_hinge_loss, 201, 3, 2),
        partial(s.batch_hinge_loss, 21, 3, 401),
        partial(s.ema_update_, 5, 30001),
    ],
    ids=case_id,
)
def test_any_thread_count(case, count, threads):
    threads(count)
    assert case().to(torch.float64).excess() <= 1


def test_the_comparison_can_fail():
    sample = s.hinge_loss().to(torch.float32)
    for index in range(4):
        for spoil in (lambda x: x * 1.001, lambda x: x * float("nan")):
            results = sample.results()
            results[index] = spoil(results[index])
            assert sample.excess(results) > 1


@pytest.mark.parametrize("dim", [1, 10, 77])
def test_a_key_equal_to_the_match_ties_with_it_exactly(dim, backend):
    for dtype in backend.dtypes:
        queries, matches = torch.randn(2, 70, dim).to(backend.device, dtype)
        assert (ops.count_closer(queries, matches, torch.cat([matches, matches]))[:, 1] >= 2).all()
