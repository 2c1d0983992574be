"""Reads a user's `nn.Sequential` as the layers that the fused networks take."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from pyrep.ops import Layer, mlp
from pyrep.ops.layers import MAX_LAYERS, Activation

_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: "relu",
    nn.ELU: "elu",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
    nn.Tanh: "tanh",
}
_FORM = "Each Linear may be followed by a LayerNorm, and then by one of ReLU, ELU, SiLU, GELU and Tanh"


class FusedMLP(nn.Sequential):
    """An `nn.Sequential`, with the same state dict, whose layers run as one `pyrep.ops.mlp`."""

    def forward(self, x: Tensor) -> Tensor:
        return mlp(x, layers_of(self))


def layers_of(network: nn.Module) -> list[Layer]:
    """Holds the modules' own tensors, as they are now. An error names any module that does not fit."""
    layers: list[Layer] = []
    for name, module in _leaves(network, ""):
        fault = _take(layers, module)
        if fault:
            raise ValueError(f"cannot fuse layer {name or 0}, {module}: {fault}. {_FORM}.")
    if not layers:
        raise ValueError(f"cannot fuse {network}: it has no Linear layer.")
    return layers


def _leaves(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module).forward not in (nn.Sequential.forward, FusedMLP.forward) or (name and _has_hooks(module)):
        yield name, module
        return
    for key, child in module._modules.items():  # not children(), which would skip an activation that is used twice
        if child is not None:
            yield from _leaves(child, f"{name}.{key}" if name else key)


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _take(layers: list[Layer], module: Any) -> str | None:
    """Adds the module to `layers`, or says why not."""
    kind = type(module)
    if kind.__module__ == parametrize.__name__:
        kind = kind.__bases__[0]
    if _has_hooks(module):
        return "it has hooks, which a fused kernel would not call"
    if kind is nn.Identity:
        return None
    if kind is nn.Dropout:
        return "dropout cannot be fused while it is training" if module.training and module.p > 0 else None
    if kind.forward is nn.Linear.forward:
        layers.append(Layer(module.weight, module.bias))
        return f"at most {MAX_LAYERS} Linear layers fit" if len(layers) > MAX_LAYERS else None
    if kind is not nn.LayerNorm and kind not in _ACTIVATIONS:
        return "there is no kernel for it"
    last = layers[-1] if layers else None
    if last is None or last.activation != "none" or (kind is nn.LayerNorm and last.eps is not None):
        return "it is out of place"
    if kind is nn.LayerNorm:
        if tuple(module.normalized_shape) != (last.weight.shape[0],):
            return "it must normalise exactly the outputs of the Linear before it"
        layers[-1] = Layer(last.weight, last.bias, module.weight, module.bias, module.eps)
    elif kind is nn.ELU and module.alpha != 1:
        return "its alpha must be 1"
    else:
        activation = "gelu_tanh" if kind is nn.GELU and module.approximate == "tanh" else _ACTIVATIONS[kind]
        layers[-1] = Layer(last.weight, last.bias, last.ln_weight, last.ln_bias, last.eps, activation)
    return None
