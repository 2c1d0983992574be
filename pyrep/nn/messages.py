"""All-pairs message passing, with our edge network or a user's own."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from pyrep import ops
from pyrep.nn.sequential import layers_of
from pyrep.ops import Aggregate


class AllPairsMessages(nn.Module):
    """`out[b, i] = sum or mean over j != i of mlp(concat(z[b, i], z[b, j]))`, from [B, K, dim] to [B, K, out].

    The constructor builds C-SWM's edge network, with one hidden layer for each width in `hidden` and a LayerNorm
    in the last of them. `from_sequential` takes any other.
    """

    mlp: nn.Module

    def __init__(
        self, dim: int, hidden: Sequence[int], out: int, *, layer_norm: bool = True, aggregate: Aggregate = "sum"
    ) -> None:
        mlp = nn.Sequential()
        for index, sizes in enumerate(pairwise([2 * dim, *hidden])):
            mlp.append(nn.Linear(*sizes))
            if layer_norm and index == len(hidden) - 1:
                mlp.append(nn.LayerNorm(sizes[1]))
            mlp.append(nn.ReLU())
        self._wrap(mlp.append(nn.Linear(hidden[-1] if hidden else 2 * dim, out)), aggregate)

    @classmethod
    def from_sequential(cls, mlp: nn.Sequential, *, aggregate: Aggregate = "sum") -> Self:
        """Wraps `mlp` itself, so its parameters are shared. Its input is the receiver, then the sender."""
        module = cls.__new__(cls)
        module._wrap(mlp, aggregate)
        return module

    def _wrap(self, mlp: nn.Sequential, aggregate: Aggregate) -> None:
        super().__init__()
        inputs = layers_of(mlp)[0].weight.shape[1]
        if inputs % 2:
            raise ValueError(f"the first Linear takes two objects side by side, so its {inputs} inputs must be even")
        self.mlp, self.aggregate = mlp, aggregate

    def forward(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Where `mask` [B, K] is false, an object neither sends nor receives."""
        return ops.edge_network(z, layers_of(self.mlp), mask=mask, aggregate=self.aggregate)

    def extra_repr(self) -> str:
        return f"aggregate={self.aggregate!r}"
