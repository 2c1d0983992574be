"""Takes a run's state out of its objects as plain data, and puts it back.

An object of ours names its attributes in `checkpointed`, in the order to restore them, and may have a method
`restored` to call afterwards. A tensor of unchanged shape is restored in place, so a property can offer a view.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def _parameters(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def snapshot(value: Any) -> Any:
    """Dicts, lists, tensors, arrays and JSON's scalars. Tensors are not copied."""
    if isinstance(value, nn.Module):
        return value.state_dict()
    if isinstance(value, Optimizer):
        return [value.state.get(parameter, {}) for parameter in _parameters(value)]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator):
        return {value.device.type: value.get_state()}
    if hasattr(value, "checkpointed"):
        return {name: snapshot(getattr(value, name)) for name in value.checkpointed}
    return value


def restore(value: Any, saved: Any) -> Any:
    """`value` with its saved state, or what should take its place."""
    if isinstance(value, nn.Module):
        value.load_state_dict(saved)
    elif isinstance(value, Optimizer):
        for parameter, state in zip(_parameters(value), saved, strict=True):
            # Not load_state_dict: fused Adam needs each moment in its parameter's own layout.
            value.state[parameter] = {
                key: tensor.to(parameter.device, copy=True)
                if key == "step"
                else torch.empty_like(parameter).copy_(tensor)
                for key, tensor in state.items()
            }
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, torch.Generator):
        if value.device.type in saved:  # another kind of device has another kind of generator
            value.set_state(saved[value.device.type].clone())
    elif isinstance(value, Tensor):
        return value.copy_(saved) if value.shape == saved.shape else saved.to(value.device, copy=True)
    elif hasattr(value, "checkpointed"):
        for name in value.checkpointed:
            current = getattr(value, name)
            if (new := restore(current, saved[name])) is not current:
                setattr(value, name, new)
        if hasattr(value, "restored"):
            value.restored()
    else:
        return saved
    return value
