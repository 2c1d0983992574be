"""All-pairs message passing, and the MLP over rows that shares its kernel."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._backend import native
from pyrep.ops._checks import check_choice, check_exact, check_float
from pyrep.ops._edge_messages_cuda import ChunkedNetwork
from pyrep.ops._op import Op, will_backward
from pyrep.ops._plans import planned
from pyrep.ops._precision import autocast_input
from pyrep.ops._shortcuts import by_shortcut
from pyrep.ops._wide_linear import wide_linear
from pyrep.ops._workspace import workspace
from pyrep.ops.layers import ACTIVATIONS, Layer, apply_layers, autocast_layers, check_layers

Aggregate = Literal["sum", "mean"]

EDGE_BUDGET_BYTES = 256 * 2**20
"""Forward keeps one edge-sized tensor if it is no larger than this. Otherwise backward computes it again."""

# Up to this many inputs, repeating the first layer's products costs a CPU less than storing them.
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
    return by_shortcut(_network, z, mask, layers, "sum", True)


def edge_network(
    z: Tensor, layers: Sequence[Layer], *, mask: Tensor | None = None, aggregate: Aggregate = "sum"
) -> Tensor:
    """`edge_messages` for any MLP, given as layers. "mean" divides by each receiver's number of senders."""
    check_choice("aggregate", aggregate, ("sum", "mean"))
    return by_shortcut(_network, z, mask, layers, aggregate, False)


def mlp(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """The layers applied to each row of [..., D], a cache-sized tile of rows at a time."""
    return by_shortcut(_network, x, None, layers, None, False)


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


class _Plan(NamedTuple):
    options: tuple[Any, ...]
    """The op's, but for the last two."""
    kept: tuple[bool, int]
    """Those two, if backward will follow."""


def _network(
    x: Tensor, mask: Tensor | None, layers: Sequence[Layer], aggregate: Aggregate | None, classic: bool
) -> Tensor:
    """With no `aggregate`, an MLP over rows."""
    x, like = autocast_input(x)
    if like is not x:
        layers = autocast_layers(layers, like.dtype)
    plan = planned(_plan, x, like, layers, mask, aggregate, classic, EDGE_BUDGET_BYTES)
    if plan is None:
        if aggregate is None:
            return apply_layers(x, layers, wide_linear)
        return edge_network_reference(x, layers, mask=mask, aggregate=aggregate)
    tensors = [x, mask]
    for layer in layers:
        tensors += layer[:4]
    return _op(tensors, *plan.options, *(plan.kept if will_backward(tensors) else (False, 0)))


def _plan(
    x: Tensor, like: Tensor, layers: Sequence[Layer], mask: Tensor | None, aggregate: Any, classic: bool, budget: int
) -> _Plan | None:
    """Checks the arguments. None means that the fused kernel does not suit them."""
    pairs = aggregate is not None
    name = "z" if pairs else "x"
    check_float(name, x, "BKD" if pairs else None)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., D], not []")
    check_layers(layers, (1 + int(pairs)) * x.shape[-1], name, like, _CLASSIC_NAMES if classic else {})
    if mask is not None:
        check_exact("mask", mask, "z", x, torch.bool, x.shape[:2])
    if any(layer.weight.numel() == 0 for layer in layers) or (not pairs and _is_better_unfused(x, layers)):
        return None
    # A plain last layer commutes with the sum. All the others are stages, which run per edge.
    stages = len(layers) - (len(layers) > 1 and layers[-1].eps is None and layers[-1].activation == "none")
    activations = [ACTIVATIONS.index(layer.activation) for layer in layers]
    eps = [-1.0 if layer.eps is None else float(layer.eps) for layer in layers]
    options = activations, eps, stages, pairs, aggregate == "mean"
    if torch.compiler.is_exporting():  # the program has to serve every size, so it never keeps anything
        return _Plan(options, (False, 0))
    wanted = layers[max(1, stages - 1) if pairs else 1 : stages]  # a graph keeps one tensor, and rows keep all
    size = _counts(x, pairs)[1] * sum(layer.weight.shape[0] for layer in wanted) * x.element_size()
    keep_nodes = x.is_cuda or bool(x.shape[-1] > _CHEAP_INPUTS)
    return _Plan(options, (keep_nodes, len(wanted) if size <= budget else 0))


def _counts(x: Tensor, pairs: bool) -> tuple[int, int]:
    """Nodes and edges."""
    nodes = math.prod(x.shape[:-1])
    return nodes, nodes * (x.shape[1] - 1) if pairs else nodes


def _is_better_unfused(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether the time would go to each thread's copy of the weights, or to vectors with one lane in use."""
    if x.is_cuda:  # cuBLAS is the quicker, so the CUDA kernels get rows only from a program exported on the CPU
        return True
    if torch.compiler.is_compiling():
        return False
    weights, rows = sum(layer.weight.numel() for layer in layers), _counts(x, False)[0]
    is_one_lane = len(layers[0].weight) == 1 and x.numel() >= 2**15
    # With narrower vectors, the fused kernel has the quicker backward pass on few rows.
    fewest_rows = 32 if _backend.cpu.name.startswith("avx512") else native.FEW_ROWS + 1
    return (is_one_lane and rows > native.FEW_ROWS) or (weights >= 2**18 * len(layers) and fewest_rows <= rows < 512)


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
        z, mask = tensors[0], tensors[1]
        outputs = [z.new_empty(size=(*z.shape[:-1], tensors[-4].shape[0]))]
        if not (keep_nodes or kept_stages):
            return outputs
        (nodes, edges), weights = _counts(z, pairs), tensors[2::4]
        # Kernels skip absent objects, and what they skip must not differ from run to run.
        new_kept = z.new_empty if mask is None and not (pairs and z.shape[1] == 1) else z.new_zeros
        if keep_nodes:
            outputs.append(new_kept(1 + int(pairs), nodes, weights[0].shape[0]))
        return outputs + [new_kept(edges, weight.shape[0]) for weight in weights[stages - kept_stages : stages]]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        pairs = options[3]
        products = _counts(tensors[0], pairs)[1] * sum(weight.numel() for weight in tensors[2::4])
        return 2 * products if pairs else products // 4  # rows save no arithmetic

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
        elif _counts(tensors[0], pairs)[1] == 0:
            for result in grads or [out]:
                if result is not None:
                    result.zero_()
        else:
            with torch.no_grad(), torch._C._DisableAutocast():
                layers = _layers_of(tensors, activations, eps)
                z = tensors[0] if pairs else tensors[0].view(-1, 1, tensors[0].shape[-1])
                network = ChunkedNetwork(kernels, context, z, tensors[1], layers, stages, pairs, mean, kept)
                network.backward(out, grads) if grads else network.forward(out)


_op = EdgeMessages()
