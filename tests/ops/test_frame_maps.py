"""The route that `frame_maps` takes when too much differs from the background to stamp it."""

import importlib

import pytest
import torch

from pyrep import ops
from pyrep.ops import samples


@pytest.fixture(autouse=True)
def _dense(monkeypatch):
    monkeypatch.setattr(importlib.import_module("pyrep.ops.frame_maps"), "_is_still", lambda *_: False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(), (2, 6, 20, 32, 9, 5, 90), (4, 3, 30, 1, 9, 5), (4, 3, 5, 16, 1, 1, 0)], ids=str)
def test_matches_the_reference(sizes, dtype):
    assert samples.frame_maps(*sizes).to(dtype).excess() <= 1


@pytest.mark.parametrize("frames", [(3, 7, 8), (2, 1, 1), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("gain", [1, 1e-6])
def test_moments_are_the_batch_s_even_below_epsilon(frames, gain):
    frames = torch.randint(256, (*frames, 2), dtype=torch.uint8)
    w1, moments = gain * torch.randn(16, 2, 3, 3), torch.empty(2, 16)
    ops.frame_maps(frames, w1, torch.ones(16), torch.zeros(16), torch.ones(1, 16, 1, 1), moments=moments)
    hidden = torch.conv2d(frames.permute(0, 3, 1, 2) / 255, w1, padding=1)
    variance, mean = torch.var_mean(hidden, (0, 2, 3), correction=0)
    torch.testing.assert_close(moments, torch.stack([mean, variance]), rtol=1e-3, atol=0)


def test_three_derivatives():
    def derivatives(module):
        tensors = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in sample.tensors]
        found = [[sample.call(module, *tensors)]]
        for _ in range(3):
            found.append(torch.autograd.grad(sum(x.sin().sum() for x in found[-1]), tensors[:4], create_graph=True))
        return found

    sample = samples.frame_maps(hidden=16).to(torch.float64)
    torch.testing.assert_close(derivatives(ops), derivatives(ops.reference))


@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast(create_graph):
    sample = samples.frame_maps(hidden=16)
    weights = [tensor.requires_grad_() for tensor in sample.tensors[:4]]
    exact = sample.call(ops.reference, *sample.tensors)
    with torch.autocast("cpu"):
        maps = sample.call(ops, *sample.tensors)
    assert maps.dtype == torch.bfloat16
    found, wanted = (
        [out, *torch.autograd.grad(out.square().sum(), weights, create_graph=create_graph)] for out in (maps, exact)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
