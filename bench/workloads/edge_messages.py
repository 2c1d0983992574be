from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from bench.workload import Workload, compiled, contenders_for
from bench.yardstick import plain_ops
from pyrep.ops import Layer, reference, samples

DIMENSIONS = "batch,slots,dim,width"
SHAPES = ["1024,5,2,512", "128,16,16,256", "16,64,32,128", "512,3,4,64", "256,3,4,512", "32,32,8,64", "50,7,10,200"]


class Geometric(MessagePassing):
    """PyTorch Geometric on a batch of complete graphs."""

    def __init__(self, z: Tensor, layers: Callable[..., list[Layer]]) -> None:
        super().__init__(aggr="sum")
        batch, slots, _ = z.shape
        pairs = (~torch.eye(slots, dtype=torch.bool)).nonzero().T
        self.edges = (pairs[:, None] + slots * torch.arange(batch)[:, None]).flatten(1).to(z.device)
        self.assemble = layers

    def forward(self, z: Tensor, *weights: Tensor) -> Tensor:
        return self.propagate(self.edges, x=z.flatten(0, 1), weights=weights).unflatten(0, z.shape[:2])

    def message(self, x_i: Tensor, x_j: Tensor, weights: tuple) -> Tensor:
        return reference.mlp(torch.cat([x_i, x_j], -1), self.assemble(*weights))


def set_up(batch: int, slots: int, dim: int, width: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.edge_messages(batch, slots, dim, width).to(dtype, device)
    contenders = contenders_for(
        sample,
        plain_ops.edge_messages,
        factored=plain_ops.edge_messages_factored,
        factored_compiled=compiled(plain_ops.edge_messages_factored),
        geometric=Geometric(
            sample.tensors[0],
            lambda *w: [Layer(*w[:2], activation="relu"), Layer(*w[2:6], 1e-5, "relu"), Layer(*w[6:])],
        ),
    )
    return Workload(contenders, flops=6 * batch * slots * width * (2 * dim + slots * width))
