"""Wrong arguments raise errors that name them."""

import inspect
import re

import pytest
import torch

from pyrep import ops
from pyrep.ops import samples

Z = torch.ones(2, 3, 4)
GOOD = {
    "edge_messages": dict(
        zip(inspect.signature(ops.edge_messages).parameters, samples.edge_messages(masked=True).tensors, strict=False)
    ),
    "hinge_loss": {"pred": Z, "target": Z, "negative": Z, "anchor": Z},
    "batch_hinge_loss": {"pred": Z, "target": Z, "negative": Z, "anchor": Z},
    "cosine_loss": {"pred": Z, "target": Z},
    "conv2d": {"x": torch.ones(1, 2, 4, 4), "weight": torch.ones(20, 2, 3, 3), "bias": torch.ones(20)},
    "frame_maps": dict(
        zip(["w1", "bn_weight", "bn_bias", "w2", "frames", "background"], samples.frame_maps().tensors, strict=True)
    ),
    "rescale": {"x": Z},
    "stack_frames": dict(zip(["gains", "frames", "indices", "shifts"], samples.stack_frames().tensors, strict=True)),
    "count_closer": {"queries": Z[0], "matches": Z[0], "keys": Z[0]},
}
SPOILS = {
    "shape": lambda x: x[0] if x.dtype in (torch.uint8, torch.int64) else torch.cat([x, x], -1),
    "rank": lambda x: x[None],
    "dtype": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
    "type": lambda x: x.numpy(),
    "layout": lambda x: x.to_sparse(),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize(("op", "name"), [(op, name) for op, good in GOOD.items() for name in list(good)[1:]])
def test_wrong_tensor(op, name, spoil):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        getattr(ops, op)(**GOOD[op] | {name: SPOILS[spoil](GOOD[op][name])})


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("edge_messages", "z", Z[0]),
        ("edge_messages", "eps", -1),
        ("edge_messages", "w2", None),
        ("conv2d", "x", Z),
        ("conv2d", "weight", torch.ones(20, 3, 3, 3)),
        ("conv2d", "stride", 0),
        ("conv2d", "padding", "same"),
        ("frame_maps", "w1", torch.ones(5, 2, 4, 4)),
        ("frame_maps", "w2", torch.ones(3, 5, 8, 8)),
        ("frame_maps", "moments", torch.ones(5)),
        ("rescale", "eps", -1),
        ("hinge_loss", "pred", Z[0]),
        ("hinge_loss", "sigma", 0),
        ("hinge_loss", "sigma", torch.tensor(0.5, requires_grad=True)),
        ("hinge_loss", "margin", float("nan")),
        ("hinge_loss", "reduction", "average"),
        ("batch_hinge_loss", "margin", "1"),
        ("cosine_loss", "pred", torch.tensor(1.0)),
        ("cosine_loss", "eps", -1e-8),
        ("cosine_loss", "weight", torch.ones(2)),
        ("cosine_loss", "weight", torch.ones(2, 3, 1)),
        ("cosine_loss", "weight", torch.ones(2, 3, device="meta")),
    ],
)
def test_wrong_value(op, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        getattr(ops, op)(**GOOD[op] | {name: value})


W = torch.ones(8, 8)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "layers must hold 1 to 8"),
        ([ops.Layer(W)] * 9, "layers must hold 1 to 8"),
        ([W], "layers[0] must be a pyrep.ops.Layer"),
        ([ops.Layer(W), ops.Layer(W[:, :7])], "layers[1].weight must have shape [8, 8]"),
        ([ops.Layer(W, activation="swish")], "layers[0].activation must be one of"),
        ([ops.Layer(W, ln_weight=W[0])], "layers[0].eps is None"),
    ],
)
def test_wrong_layers(layers, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        ops.edge_network(Z, layers)


@pytest.mark.parametrize("name", ops.reference.__all__)
def test_references_have_the_same_signatures(name):
    assert inspect.signature(getattr(ops, name)) == inspect.signature(getattr(ops.reference, name))
