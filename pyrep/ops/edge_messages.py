"""All-pairs message passing, and the MLP over rows that shares its kernel."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pyrep.ops._checks import check_choice, check_exact, check_float
from pyrep.ops._edge_messages_cuda import ChunkedNetwork
from pyrep.ops._op import Op, will_backward
from pyrep.ops._precision import autocast_input
from pyrep.ops._wide_linear import wide_linear
from pyrep.ops._workspace import workspace
from pyrep.ops.layers import ACTIVATIONS, Layer, apply_layers, autocast_layers, check_layers

Aggregate = Literal["sum", "mean"]

EDGE_BUDGET_BYTES = 256 * 2**20
"""Forward keeps one edge-sized tensor if it is no larger than this. Otherwise backward computes it again."""

# Up to this many inputs, repeating the first layer's products costs less than storing them.
_CHEAP_INPUTS = 64

_CLASSIC_NAMES = {
    **{f"layers[{index}].weight": f"w{index + 1}" for index in range(3)},
    **{f"layers[{index}].bias": f"b{index + 1}" for index in range(3)},
    **{f"layers[1].{field}": field for field in ("ln_weight", "ln_bias", "eps")},
}


def edge_messages(
    z: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    mask: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`out[b, i] = sum over j != i of MLP(concat(z[b, i], z[b, j]))`, from [B, K, D] to [B, K, O].

    The MLP is Linear(w1, b1), ReLU, Linear(w2, b2), LayerNorm, ReLU, Linear(w3, b3). Where `mask` [B, K] is
    false, an object neither sends nor receives.
    """
    layers = _classic_layers(w1, b1, w2, b2, ln_weight, ln_bias, w3, b3, eps)
    return _checked_network(z, layers, mask, "sum", _CLASSIC_NAMES)


def edge_network(
    z: Tensor, layers: Sequence[Layer], *, mask: Tensor | None = None, aggregate: Aggregate = "sum"
) -> Tensor:
    """`edge_messages` for any MLP, given as layers. "mean" divides by each receiver's number of senders."""
    return _checked_network(z, layers, mask, aggregate, {})


def mlp(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """The layers applied to each row of [..., D], a cache-sized tile of rows at a time."""
    check_float("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., D], not []")
    x, layers = _checked("x", x, layers, x.shape[-1], {})
    if _has_empty_layer(layers) or _is_weight_bound(x, layers):
        return apply_layers(x, layers, wide_linear)
    out = _run(x.reshape(-1, 1, x.shape[-1]), layers, None, pairs=False, mean=False)
    return out.view(*x.shape[:-1], out.shape[-1])


def edge_messages_reference(
    z: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    mask: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return edge_network_reference(z, _classic_layers(w1, b1, w2, b2, ln_weight, ln_bias, w3, b3, eps), mask=mask)


def edge_network_reference(
    z: Tensor, layers: Sequence[Layer], *, mask: Tensor | None = None, aggregate: Aggregate = "sum"
) -> Tensor:
    slots = torch.arange(z.shape[1], device=z.device)
    senders = (slots[:, None] + slots[1:]) % z.shape[1]
    others = z[:, senders]
    pairs = torch.cat([z[:, :, None].expand_as(others), others], -1)
    present = torch.ones_like(others.sum(-1, keepdim=True), dtype=torch.bool)
    if mask is None:
        messages = apply_layers(pairs, layers)
    else:  # `where`, not a product, so that NaN in an absent object goes nowhere
        present = (mask[:, :, None] & mask[:, senders])[..., None]
        messages = apply_layers(pairs.where(present, 0), layers).where(present, 0)
    total = messages.sum(2, dtype=messages.dtype)
    return total / present.sum(2).clamp(min=1) if aggregate == "mean" else total


def mlp_reference(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    return apply_layers(x, layers)


def _classic_layers(*values: Any) -> list[Layer]:
    w1, b1, w2, b2, ln_weight, ln_bias, w3, b3, eps = values
    return [Layer(w1, b1, activation="relu"), Layer(w2, b2, ln_weight, ln_bias, eps, "relu"), Layer(w3, b3)]


def _checked(
    name: str, x: Tensor, layers: Sequence[Layer], inputs: int, names: dict[str, str]
) -> tuple[Tensor, Sequence[Layer]]:
    x, like = autocast_input(x)
    if like is not x:
        layers = autocast_layers(layers, like.dtype)
    check_layers(layers, inputs, name, like, names)
    return x, layers


def _has_empty_layer(layers: Sequence[Layer]) -> bool:
    return any(layer.weight.numel() == 0 for layer in layers)


def _is_weight_bound(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether the time would go to each thread's copy of the weights, rather than to the rows."""
    if torch.compiler.is_compiling():
        return False
    weights = sum(layer.weight.numel() for layer in layers)
    return weights > 2**17 and x.numel() < (512 if weights >= 2**18 * len(layers) else 48) * x.shape[-1]


def _checked_network(
    z: Tensor, layers: Sequence[Layer], mask: Tensor | None, aggregate: Aggregate, names: dict[str, str]
) -> Tensor:
    check_float("z", z, "BKD")
    z, layers = _checked("z", z, layers, 2 * z.shape[2], names)
    check_choice("aggregate", aggregate, ("sum", "mean"))
    if mask is not None:
        check_exact("mask", mask, "z", z, torch.bool, z.shape[:2])
    if _has_empty_layer(layers):
        return edge_network_reference(z, layers, mask=mask, aggregate=aggregate)
    return _run(z, layers, mask, pairs=True, mean=aggregate == "mean")


def _run(z: Tensor, layers: Sequence[Layer], mask: Tensor | None, *, pairs: bool, mean: bool) -> Tensor:
    tensors = [z, mask, *[tensor for layer in layers for tensor in layer[:4]]]
    # A plain last layer commutes with the sum. All the others are stages, which run per edge.
    stages = len(layers) - (len(layers) > 1 and layers[-1].eps is None and layers[-1].activation == "none")
    # An exported program has to serve every size, so it never keeps anything.
    keep_nodes, kept_stages = False, 0
    if will_backward(tensors) and not torch.compiler.is_exporting():
        batch, slots, dim = z.shape
        keep_nodes = bool(dim > _CHEAP_INPUTS)
        wanted = layers[max(1, stages - 1) if pairs else 1 : stages]  # a graph keeps one tensor, and rows keep all
        width = sum(layer.weight.shape[0] for layer in wanted)
        if batch * slots * (slots - int(pairs)) * width * z.element_size() <= EDGE_BUDGET_BYTES:
            kept_stages = len(wanted)
    activations = [ACTIVATIONS.index(layer.activation) for layer in layers]
    eps = [-1.0 if layer.eps is None else float(layer.eps) for layer in layers]
    return _op(tensors, activations, eps, stages, pairs, mean, keep_nodes, kept_stages)


def _layers_of(tensors: Any, activations: Sequence[int], eps: Sequence[float]) -> list[Layer]:
    return [
        Layer._make([*tensors[2 + 4 * i : 6 + 4 * i], eps[i] if eps[i] >= 0 else None, ACTIVATIONS[activation]])
        for i, activation in enumerate(activations)
    ]


class EdgeMessages(Op):
    """The tensors are z, the mask, and four for each layer."""

    name = "edge_messages"
    options_schema = (
        "int[] activations, float[] eps, int stages, bool pairs, bool mean, bool keep_nodes, int kept_stages"
    )

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        activations, eps, _, pairs, mean = options[:5]
        layers = autocast_layers(_layers_of(tensors, activations, eps), tensors[0].dtype)
        if not pairs:
            return apply_layers(tensors[0], layers)
        return edge_network_reference(tensors[0], layers, mask=tensors[1], aggregate="mean" if mean else "sum")

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        _, _, stages, pairs, _, keep_nodes, kept_stages = options
        z, mask, weights = tensors[0], tensors[1], tensors[2::4]
        batch, slots, _ = z.shape
        # Kernels skip absent objects, and what they skip must not differ from run to run.
        new_kept = z.new_empty if mask is None and not (pairs and slots == 1) else z.new_zeros
        outputs = [z.new_empty((batch, slots, weights[-1].shape[0]))]
        if keep_nodes:
            outputs.append(new_kept((1 + int(pairs), batch * slots, weights[0].shape[0])))
        edges = batch * slots * (slots - int(pairs))
        outputs += [new_kept((edges, weight.shape[0])) for weight in weights[stages - kept_stages : stages]]
        return outputs

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        self._pass(kernels, context, tensors, [], outputs[0], outputs[1:], options)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        self._pass(kernels, context, tensors, grads, grad, kept, options)

    @staticmethod
    def _pass(kernels: Any, context: int, tensors: Any, grads: Any, out: Tensor, kept: Any, options: Any) -> None:
        """Backward if there are `grads` to fill, and `out` is then the output's gradient."""
        activations, eps, stages, pairs, mean, keep_nodes, kept_stages = options
        # Each stage's input, or None where it is computed again.
        kept = [kept[0] if keep_nodes else None, *[None] * (stages - 1 - kept_stages), *kept[int(keep_nodes) :]]
        if not kernels.cuda:
            kernels.edge_messages(context, tensors, grads, out, kept, activations, eps, stages, pairs, mean, workspace)
        elif tensors[0].numel() == 0 or tensors[0].shape[1] == pairs:
            for result in grads or [out]:
                if result is not None:
                    result.zero_()
        else:
            with torch.no_grad(), torch._C._DisableAutocast():
                layers = _layers_of(tensors, activations, eps)
                network = ChunkedNetwork(kernels, context, tensors[0], tensors[1], layers, stages, pairs, mean, kept)
                network.backward(out, grads) if grads else network.forward(out)


_op = EdgeMessages()
