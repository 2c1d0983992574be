"""DDP on two gloo ranks averages the ops' gradients like any others."""

import os

import torch
import torch.distributed as dist
from torch import nn

from pyrep import ops
from pyrep.ops.samples import SAMPLES, relative_error


class Model(nn.Module):
    """Trains the inputs of every differentiable op."""

    def __init__(self, module):
        super().__init__()
        torch.manual_seed(0)
        samples = [sample for make in SAMPLES.values() if (sample := make()).differentiable]
        self.inputs = nn.ModuleList(
            nn.ParameterList(nn.Parameter(t.clone(), t.is_floating_point()) for t in sample.tensors)
            for sample in samples
        )
        self.calls = [lambda *xs, call=sample.call: call(module, *xs) for sample in samples]

    def forward(self, scale):
        pairs = zip(self.calls, self.inputs, strict=True)
        return sum(call(first * scale, *rest).square().sum() for call, (first, *rest) in pairs)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model, alone = nn.parallel.DistributedDataParallel(Model(ops)), Model(ops.reference)
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        model(1.0 + rank).backward()
        ((alone(1.0) + alone(2.0)) / 2).backward()
    for shared, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert not expected.requires_grad or relative_error(shared.grad, expected.grad) < 1e-4
    dist.destroy_process_group()


def test_ddp(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
