"""A PyTorch Geometric layer on complete graphs, and the one line that replaces it."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import dense_to_sparse, to_dense_batch

from pyrep.nn import AllPairsMessages


class Interaction(MessagePassing):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__(aggr="mean")
        self.mlp = nn.Sequential(
            nn.Linear(2 * dim, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, dim)
        )

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.mlp(torch.cat([x_i, x_j], -1))


def both_ways(layer: Interaction, x: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
    """`graph` says which graph each node is in. The graphs may differ in size."""
    edge_index, _ = dense_to_sparse((graph[:, None] == graph).fill_diagonal_(False).float())
    fused = AllPairsMessages.from_sequential(layer.mlp, aggregate="mean")
    z, mask = to_dense_batch(x, graph)
    return layer(x, edge_index), fused(z, mask)[mask]


if __name__ == "__main__":
    graph = torch.repeat_interleave(torch.randint(1, 12, (32,)))
    theirs, ours = both_ways(Interaction(8, 64), torch.randn(len(graph), 8), graph)
    print(f"largest difference: {(theirs - ours).abs().max():.1e}")
