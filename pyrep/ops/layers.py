"""How the fused networks are described: a list of layers, each linear, then perhaps normalised and activated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops._backend import native
from pyrep.ops._checks import check_choice, check_float, check_like, check_number
from pyrep.ops._precision import cast

Activation = Literal["none", "relu", "elu", "silu", "gelu", "gelu_tanh", "tanh"]

# In the order of the enum in csrc/ops/activation.h.
FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}
ACTIVATIONS = tuple(FUNCTIONS)
MAX_LAYERS: int = native.MAX_LAYERS


class Layer(NamedTuple):
    """`activation(layer_norm(linear(x)))`, with tensors as `nn.Linear` and `nn.LayerNorm` hold them."""

    weight: Tensor
    bias: Tensor | None = None
    ln_weight: Tensor | None = None
    ln_bias: Tensor | None = None
    eps: float | None = None
    """LayerNorm's epsilon. None means no LayerNorm."""
    activation: Activation = "none"


def apply_layers(x: Tensor, layers: Sequence[Layer], linear: Callable[..., Tensor] = F.linear) -> Tensor:
    """The layers in plain PyTorch."""
    for layer in layers:
        x = linear(x, layer.weight, layer.bias)
        if layer.eps is not None:
            x = F.layer_norm(x, x.shape[-1:], layer.ln_weight, layer.ln_bias, layer.eps)
        x = FUNCTIONS[layer.activation](x)
    return x


def autocast_layers(layers: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    return [Layer(*[cast(value, dtype) for value in layer]) if isinstance(layer, Layer) else layer for layer in layers]


def check_layers(layers: Sequence[Layer], inputs: int, lead_name: str, lead: Tensor, names: dict[str, str]) -> None:
    """`names` has the caller's own names for arguments such as "layers[0].weight"."""
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise ValueError(f"layers must hold 1 to {MAX_LAYERS} layers, not {len(layers)}")
    for layer, prefix in zip(layers, _FIELD_NAMES, strict=False):
        if not isinstance(layer, Layer):
            raise TypeError(
                f"{prefix[0].removesuffix('.weight')} must be a pyrep.ops.Layer, not {type(layer).__name__}"
            )
        name = [names.get(field, field) for field in prefix]
        check_float(name[0], layer.weight, "OI")
        width = layer.weight.shape[0]
        check_like(name[0], layer.weight, lead_name, lead, (width, inputs))
        for index in (1, 2, 3):
            if layer[index] is not None:
                check_like(name[index], layer[index], lead_name, lead, (width,))  # type: ignore[arg-type]
        if layer.eps is not None:
            check_number(name[4], layer.eps, at_least=0)
        elif layer.ln_weight is not None or layer.ln_bias is not None:
            raise ValueError(f"{name[4]} is None, which means no LayerNorm, but ln_weight or ln_bias is given")
        check_choice(name[5], layer.activation, ACTIVATIONS)
        inputs = width


_FIELD_NAMES = [[f"layers[{index}].{field}" for field in Layer._fields] for index in range(MAX_LAYERS)]
