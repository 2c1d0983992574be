import itertools

import pytest
import torch
from torch import nn

from pyrep import ops
from pyrep.ops import samples


@pytest.mark.parametrize("module", [ops, ops.reference], ids=["native", "reference"])
def test_equals_a_loop_over_pairs(module):
    mlp = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 7), nn.LayerNorm(7), nn.ReLU(), nn.Linear(7, 5))
    z, mask = torch.randn(3, 4, 3), torch.tensor([[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 0]]).bool()
    expected = torch.zeros(3, 4, 5)
    for b, i, j in itertools.product(range(3), range(4), range(4)):
        if i != j and mask[b, i] and mask[b, j]:
            expected[b, i] += mlp(torch.cat([z[b, i], z[b, j]]))
    torch.testing.assert_close(module.edge_messages(z, *mlp.parameters(), mask=mask), expected)


def test_absent_objects_cannot_spoil_anything(backend):
    sample = samples.edge_messages(8, 3, masked=True).to(torch.float32, backend.device)
    z, *weights, mask = sample.tensors

    def results(filler):
        out = ops.edge_messages(z.where(mask[..., None], filler), *weights, mask=mask)
        return out, *torch.autograd.grad(out, [z, *weights], samples.probe(out).where(mask[..., None], filler))

    assert not mask.all()
    assert all(torch.equal(*pair) for pair in zip(results(float("nan")), results(0.0), strict=True))


@pytest.mark.parametrize("batch", [1, 30])
def test_with_no_edges_every_gradient_is_zero(batch, backend):
    sample = samples.edge_messages(batch, 3, masked=True).to(torch.float32, backend.device)
    sample.tensors[-1][:, 1:] = False
    assert not any(result.any() for result in sample.results())


def saved_bytes(sample):
    inputs, sizes = {tensor.data_ptr() for tensor in sample.tensors}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes * (t.data_ptr() not in inputs)), id):
        sample.call(ops, *sample.tensors)
    return sum(sizes)


def test_keeps_one_edge_sized_tensor_and_none_past_the_budget():
    assert saved_bytes(samples.edge_messages(4, 9, 3, 32).to(torch.float32)) == 4 * 9 * 8 * 32 * 4
    assert saved_bytes(samples.edge_messages(64, 256, 3, 32).to(torch.float32, "meta")) == 0


def test_thread_count_may_change_before_backward(threads):
    sample = samples.edge_messages(3, 20, 70, 64, masked=True).to(torch.float64)
    threads(5)
    out = sample.call(ops, *sample.tensors)
    threads(2)
    assert sample.excess(samples.with_gradients(out, sample.tensors)) <= 1


def test_mlp_keeps_leading_dimensions():
    layers = [ops.Layer(torch.randn(5, 3), activation="relu")]
    for x in (torch.randn(3), torch.randn(2, 4, 1, 3)):
        torch.testing.assert_close(ops.mlp(x, layers), ops.reference.mlp(x, layers))
