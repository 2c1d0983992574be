"""Several MLPs of one shape, with their weights stacked."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pyrep import ops
from pyrep.nn.sequential import FusedMLP

EVERY = slice(None)


def xavier(*shape: int) -> nn.Parameter:
    """Each matrix of [..., outputs, inputs] is Xavier-uniform."""
    bound = (6 / (shape[-1] + shape[-2])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def relu_mlp(*sizes: int) -> FusedMLP:
    """With Xavier weights and zero biases, and no ReLU after the last layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        linear = nn.Linear(inputs, outputs)
        linear.weight = xavier(outputs, inputs)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()]
    return FusedMLP(*layers[:-1])


class MLPEnsemble(nn.Module):
    """`count` ReLU networks with layers of these sizes, such as twin critics or one head for each task.

    On a GPU each layer is one batched product. On the CPU each member is one `pyrep.ops.mlp`.
    """

    def __init__(self, count: int, sizes: Sequence[int], *, last_relu: bool = False) -> None:
        super().__init__()
        self.weights = nn.ParameterList(xavier(count, outputs, inputs) for inputs, outputs in pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, outputs) for outputs in sizes[1:])
        self.relus = [True] * (len(sizes) - 2) + [last_relu]

    def forward(self, x: Tensor, members: slice = EVERY) -> Tensor:
        """From [G, N, inputs], or [1, N, inputs] for all of them, to [G, N, outputs]. G counts the `members`."""
        weights, biases = ([t if members == EVERY else t[members] for t in ts] for ts in (self.weights, self.biases))
        count = len(weights[0])
        if x.dim() != 3 or len(x) not in (1, count):
            raise ValueError(f"x must have shape [{count} or 1, N, inputs], not {list(x.shape)}")
        if x.is_cpu and x.shape[1] >= 16:
            return self._one_by_one([x[0]] * count if len(x) == 1 else x.unbind(), weights, biases)
        x = x.expand(count, -1, -1)
        for weight, bias, relu in zip(weights, biases, self.relus, strict=True):
            x = torch.baddbmm(bias[:, None], x, weight.mT)
            x = x.relu_() if relu else x
        return x

    def _one_by_one(self, inputs: Sequence[Tensor], weights: list[Tensor], biases: list[Tensor]) -> Tensor:
        # With one member, squeezing saves the copy that unbinding makes of each gradient.
        stages = [
            [
                ops.Layer(weight, bias, activation="relu" if relu else "none")
                for weight, bias in zip(*[(t.squeeze(0),) if len(t) == 1 else t.unbind() for t in pair], strict=True)
            ]
            for *pair, relu in zip(weights, biases, self.relus, strict=True)
        ]
        outputs = []
        for x, *layers in zip(inputs, *stages, strict=True):
            for first in range(0, len(layers), ops.layers.MAX_LAYERS):
                x = ops.mlp(x, layers[first : first + ops.layers.MAX_LAYERS])
            outputs.append(x)
        return torch.stack(outputs)
