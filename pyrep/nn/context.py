"""The two parts of CARE (Sodhani, Zhang and Pineau, 2021), for any multi-task agent."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep import ops
from pyrep.nn.ensemble import EVERY, relu_mlp, xavier
from pyrep.nn.sequential import layers_of


class ContextEncoder(nn.Module):
    """Turns each task's frozen vector, such as a language model's reading of its description, into a context.

    Args:
        vectors: [tasks, E]. They are a buffer, and never train.
        size: Of a context, and of the hidden layer.
        standardise: Centre the vectors, and scale them to the length of `size` standard normal numbers. A language
            model's all but coincide otherwise.
        fitted: How many of the first tasks give that centre and scale. By default all do.
    """

    vectors: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, vectors: Tensor, size: int = 50, *, standardise: bool = True, fitted: int | None = None) -> None:
        super().__init__()
        if vectors.dim() != 2 or not len(vectors):
            raise ValueError(f"vectors must have shape [tasks, E], not {list(vectors.shape)}")
        vectors = vectors.detach().to(torch.get_default_dtype(), copy=True)
        centre = vectors[:fitted].mean(0) * standardise
        # One scale for all components, since a few tasks say little about each one's own. At unit variance, each of
        # Adam's steps would move the first layer's outputs by E times its rate, and the contexts would blow up.
        spread = ((vectors[:fitted] - centre).square().sum(1).mean() / size).sqrt() * standardise
        self.register_buffer("vectors", vectors)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", spread.where(spread > 1e-5 * vectors.abs().mean(), 1))
        self.network = relu_mlp(vectors.shape[1], size, size)

    def forward(self, tasks: Tensor | slice = EVERY) -> Tensor:
        """The contexts of the tasks at these indices. Each is computed once, however often it is asked for."""
        return self.encode(self.vectors)[tasks]

    def encode(self, vectors: Tensor) -> Tensor:
        """For tasks that were not given at first."""
        return self.network((vectors - self.centre) / self.scale)


class Mixed(NamedTuple):
    features: Tensor
    attention: Tensor
    """Each encoder's weight."""


class AttentionMixture(nn.Module):
    """Mixes k encoders of a state, `Linear, ReLU, Linear` each, by a softmax that the detached context steers.

    Args:
        inputs: The size of a state.
        size: Of the context, of each encoder's layers, and of the result.
        attention: "dot" scores each encoder's output against the context, and an MLP follows the sum. "mlp" is
            the authors' code: the scores are an MLP of the context alone, and nothing follows.
        top: Keeps only this many of the largest weights.
    """

    own_units: Tensor

    def __init__(
        self,
        inputs: int,
        size: int = 50,
        encoders: int = 6,
        *,
        attention: Literal["dot", "mlp"] = "dot",
        top: int | None = None,
    ) -> None:
        super().__init__()
        if attention not in ("dot", "mlp"):
            raise ValueError(f"attention must be 'dot' or 'mlp', not {attention!r}")
        if top is not None and not 1 <= top <= encoders:
            raise ValueError(f"top must be from 1 to the {encoders} encoders, not {top}")
        self.top = top
        self.first, self.second = xavier(encoders, size, inputs), xavier(encoders, size, size)
        self.first_bias, self.second_bias = (nn.Parameter(torch.zeros(encoders, size)) for _ in range(2))
        self.scorer = relu_mlp(size, size, size, encoders) if attention == "mlp" else None
        self.after = relu_mlp(size, size, size) if attention == "dot" else nn.Identity()
        self.register_buffer("own_units", torch.eye(encoders).repeat_interleave(size + 1, 1), persistent=False)

    def forward(self, states: Tensor, context: Tensor) -> Mixed:
        """`context` is [T, size]. `states` is [T, inputs], or [T, B, inputs] with B states for each context."""
        count, size, inputs = self.first.shape
        if states.dim() not in (2, 3) or states.shape[-1] != inputs or context.shape != (len(states), size):
            raise ValueError(
                f"states must be [T, {inputs}] or [T, B, {inputs}], and context [T, {size}], "
                f"not {list(states.shape)} and {list(context.shape)}"
            )
        if states.dim() == 2:
            return Mixed(*(tensor[:, 0] for tensor in self(states[:, None], context)))
        # The second layers are linear, so scoring and mixing act on the hidden units, and no encoder's output is
        # ever built. One more unit in each, which is always 1, carries the second bias.
        first, bias = F.pad(self.first, (0, 0, 0, 1)), F.pad(self.first_bias, (0, 1), value=1)
        second = torch.cat([self.second, self.second_bias[..., None]], 2).transpose(0, 1).flatten(1)
        hidden = ops.mlp(states, [ops.Layer(first.flatten(0, 1), bias.flatten(), activation="relu")])
        if self.scorer is None:
            scores = (context.detach() @ second)[:, None] * self.own_units @ hidden.mT
        else:
            scores = self.scorer(context.detach())[..., None].expand(-1, -1, states.shape[1])
        if self.top is not None:
            largest = scores.topk(self.top, 1)
            scores = torch.full_like(scores, -torch.inf).scatter(1, largest.indices, largest.values)
        weights = scores.softmax(1, dtype=torch.promote_types(scores.dtype, torch.float32)).mT
        weighted = hidden.unflatten(2, (count, -1)) * weights.to(hidden.dtype).contiguous()[..., None]
        layers = [ops.Layer(second)]
        if self.scorer is None:  # the MLP starts with a linear layer too, and the two are one matrix
            head, *rest = layers_of(self.after)
            layers = [head._replace(weight=head.weight @ second), *rest]
        return Mixed(ops.mlp(weighted.flatten(2), layers), weights)
