import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from pyrep import ops
from pyrep.nn import AllPairsMessages, BatchHingeLoss, CosineLoss, FusedMLP, HingeLoss

L = nn.Linear
relu = nn.ReLU()
NETWORKS = {
    "c-swm": lambda: [L(6, 9), nn.ReLU(), L(9, 7), nn.LayerNorm(7), nn.ReLU(), L(7, 5)],
    "two layers": lambda: [L(6, 9, bias=False), nn.SiLU(), L(9, 4)],
    "relation network": lambda: [L(6, 8), relu, L(8, 8), relu, L(8, 8), relu],
    "nri": lambda: [L(6, 9), nn.ELU(inplace=True), nn.Dropout(0), L(9, 9), nn.ELU()],
    "graph net": lambda: [L(6, 9), nn.GELU(), L(9, 8), nn.GELU("tanh"), L(8, 5), nn.LayerNorm(5, eps=0.1)],
    "nested": lambda: [
        nn.Sequential(L(6, 9), nn.LayerNorm(9, elementwise_affine=False)),
        nn.Tanh(),
        nn.Identity(),
        L(9, 2),
    ],
    "parametrised": lambda: [weight_norm(L(6, 9)), nn.LayerNorm(9, bias=False), nn.ReLU(), L(9, 3, bias=False)],
}


def by_loop(mlp, z, mask, aggregate):
    rows = []
    for b, i in itertools.product(*map(range, z.shape[:2])):
        senders = [j for j in range(z.shape[1]) if j != i and mask[b, i] and mask[b, j]]
        messages = mlp(torch.cat([z[b, i].expand(len(senders), -1), z[b, senders]], 1))
        rows.append(messages.sum(0) / (max(len(senders), 1) if aggregate == "mean" else 1))
    return torch.stack(rows).unflatten(0, z.shape[:2])


@pytest.mark.parametrize("aggregate", ["sum", "mean"])
@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_from_sequential_equals_the_users_network(network, aggregate):
    mlp = nn.Sequential(*network()).double()
    fused = AllPairsMessages.from_sequential(mlp, aggregate=aggregate)
    z = torch.randn(3, 4, 3, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 0]]).bool()
    assert list(map(id, fused.parameters())) == list(map(id, mlp.parameters()))
    outs = fused(z, mask), by_loop(mlp, z, mask, aggregate)
    torch.testing.assert_close(*[(o, torch.autograd.grad(o.sin().sum(), [z, *mlp.parameters()])) for o in outs])


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_fused_mlp_is_a_sequential(network):
    layers, x = network(), torch.randn(2, 5, 6)
    torch.testing.assert_close(FusedMLP(*layers)(x), nn.Sequential(*layers)(x))


def hooked(layer):
    layer.register_forward_hook(lambda *_: None)
    return layer


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([L(6, 4), nn.BatchNorm1d(4)], r"layer 1, BatchNorm1d.*no kernel"),
        ([L(6, 4), nn.Sequential(nn.ReLU(), nn.Softplus())], r"layer 1\.1, Softplus"),
        ([L(6, 4), nn.ReLU(), nn.LayerNorm(4)], r"layer 2, LayerNorm.*out of place"),
        ([nn.ReLU(), L(6, 4)], r"layer 0, ReLU.*out of place"),
        ([L(6, 4), nn.ELU(0.5)], "alpha must be 1"),
        ([L(6, 4), nn.Dropout(0.1)], r"layer 1, Dropout.*training"),
        ([L(6, 4), nn.LayerNorm((3, 4))], "exactly the outputs"),
        ([hooked(L(6, 4))], "hooks"),
        ([Doubled(6, 4)], "layer 0, Doubled"),
        ([L(5, 4)], "must be even"),
        ([], "no Linear"),
    ],
)
def test_names_the_layer_that_it_cannot_take(layers, message):
    with pytest.raises(ValueError, match=message):
        AllPairsMessages.from_sequential(nn.Sequential(*layers))


def test_follows_the_network_through_reloads_copies_and_compilation():
    module, other, z = AllPairsMessages(3, [8, 7], 5), AllPairsMessages(3, [8, 7], 5), torch.randn(2, 4, 3)
    expected = ops.reference.edge_messages(z, *other.parameters())
    torch.testing.assert_close(torch.func.functional_call(module, dict(other.named_parameters()), z), expected)
    module.load_state_dict(other.state_dict(), assign=True)
    for form in (
        module,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, fullgraph=True),
        torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),  # which calls the kernel
    ):
        torch.testing.assert_close(form(z), expected)


def test_loss_modules_pass_on_their_settings():
    a, b, c, d = torch.randn(4, 5, 3, 2) / 3
    options = {"margin": 2.0, "sigma": 0.7, "reduction": "none"}
    assert torch.equal(HingeLoss(**options)(a, b, c, anchor=d), ops.hinge_loss(a, b, c, anchor=d, **options))
    assert torch.equal(BatchHingeLoss(**options)(a, b, c, anchor=d), ops.batch_hinge_loss(a, b, c, anchor=d, **options))
    options = {"eps": 1.0, "reduction": "sum"}
    assert torch.equal(
        CosineLoss(**options)(a, b, weight=c[..., 0]), ops.cosine_loss(a, b, weight=c[..., 0], **options)
    )
