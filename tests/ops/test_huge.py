"""Sizes past 32-bit indices, and memory that must not follow the number of pairs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pyrep import ops
from pyrep.ops.samples import relative_error

ROWS, WIDTH = 2**16 + 1, 2**15  # so the last row starts at element 2^31

needs_memory = pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 * 2**30, reason="needs 20 GB of memory"
)


@pytest.fixture(autouse=True)
def _poisoned_memory():
    """Left off here, where filling new tensors would take longer than the tests."""


def huge(device, *shape):
    """Zeros, but for the last row. On the CPU, NumPy's untouched pages take no memory."""
    if device == "cpu":
        x = torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)
    else:
        x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x[-1].normal_()
    return x


@needs_memory
@pytest.mark.parametrize(
    "call",
    [
        lambda module, x, y: module.hinge_loss(x, y, y, reduction="none"),
        lambda module, x, y: module.cosine_loss(x, y, reduction="none"),
        lambda module, x, y: module.mlp(x, [ops.Layer(y[-1, :2] / 8, activation="tanh")]),
        lambda module, x, y: module.edge_network(x, [ops.Layer(y[-1, :2].view(1, -1) / 99, activation="tanh")]),
    ],
    ids=["hinge_loss", "cosine_loss", "mlp", "edge_network"],
)
def test_past_2_to_the_31(call, device):
    x, y = (huge(device, ROWS, 8, WIDTH // 8) for _ in range(2))
    last = x[-1:].float().requires_grad_()
    out, expected = call(ops, x.requires_grad_(), y), call(ops.reference, last, y[-1:].float())
    (grad,), (expected_grad,) = torch.autograd.grad(out.sum(), x), torch.autograd.grad(expected.sum(), last)
    assert relative_error(out[-1:], expected) < 0.02
    assert relative_error(grad[-1:], expected_grad) < 0.03


@needs_memory
def test_ema_past_2_to_the_31(device):
    target, source = (huge(device, ROWS, WIDTH) for _ in range(2))
    expected = target[-1].float().lerp(source[-1].float(), 0.5).bfloat16()
    ops.ema_update_([target], [source], decay=0.5)
    assert torch.equal(target[-1], expected)
    assert not target[0].any()


def peak_bytes(statement):
    """Of a whole new process, torch included."""
    script = f"""
import torch
from pyrep import ops
from pyrep.ops import samples
{statement}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    return 1024 * int(subprocess.check_output([sys.executable, "-P", "-c", script]))


@pytest.mark.parametrize(
    "statement",
    [
        "samples.edge_messages(64, 256, 8, 256).to(torch.float32).results()",  # an edge-sized tensor is 4.3 GB
        "samples.batch_hinge_loss(30_000, 5, 2).to(torch.float32).results()",  # B x B is 3.6 GB
        "samples.count_closer(30_000, 30_000, 10).results()",
    ],
)
def test_memory_follows_nodes_not_pairs(statement):
    assert peak_bytes(statement) < 10**9
