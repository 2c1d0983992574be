"""What only a real GPU can show."""

import pytest
import torch

from pyrep import ops
from pyrep.ops.samples import SAMPLES, probe
from tests.conftest import needs_gpu

pytestmark = needs_gpu


def step_for(sample):
    """Forward and backward, with nothing copied from the host."""
    grad = probe(sample.call(ops, *sample.tensors))
    leaves = [tensor for tensor in sample.tensors if tensor.requires_grad]

    def step():
        out = sample.call(ops, *sample.tensors)
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

    return step


@torch.no_grad()
def refill(sample, other):
    torch._foreach_copy_(sample.tensors, other.tensors)


@pytest.mark.parametrize("name", SAMPLES)
def test_runs_on_the_current_stream(name):
    with torch.cuda.stream(torch.cuda.Stream()):
        sample, fresh = (SAMPLES[name]().to(torch.float32, "cuda") for _ in range(2))
        step = step_for(sample)
        step()
        torch.cuda._sleep(10**8)  # a kernel on any other stream would overtake the refill
        refill(sample, fresh)
        assert fresh.excess(step()) <= 1


@pytest.mark.parametrize("name", SAMPLES)
def test_graph_capture(name):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        sample, fresh = (SAMPLES[name]().to(torch.float32, "cuda") for _ in range(2))
        step = step_for(sample)
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    refill(sample, fresh)
    graph.replay()
    assert fresh.excess(results) <= 1


def test_a_graph_follows_its_decay_tensor():
    target, source, decay = torch.zeros(5, device="cuda"), torch.ones(5, device="cuda"), torch.ones((), device="cuda")
    ops.ema_update_([target], [source], decay=decay)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.ema_update_([target], [source], decay=decay)
    decay.fill_(0.25)
    graph.replay()
    assert target.tolist() == [0.75] * 5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", SAMPLES)
def test_runs_on_the_tensors_device(name):
    assert SAMPLES[name]().to(torch.float32, "cuda:1").excess() <= 1
    assert torch.cuda.current_device() == 0
