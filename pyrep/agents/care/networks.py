"""The shapes that an actor or a pair of critics can take.

Each holds `copies` independent networks, and maps [T, B, inputs] for a slice of the tasks to [copies, T, B, outputs].
"""

import torch
from torch import Tensor, nn

from pyrep.agents.care.config import Config
from pyrep.nn import MLPEnsemble
from pyrep.nn.ensemble import relu_mlp, xavier


def new_network(config: Config, copies: int, tasks: int, inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [width] * config.depth
    match config.network:
        case "mlp":
            return Shared(copies, [inputs, *hidden, outputs])
        case "separate":
            return PerTask(copies, tasks, None, [inputs, *hidden, outputs])
        case "multi-head":
            return PerTask(copies, tasks, [inputs, *hidden, width], [width, width, outputs])
        case "modular":
            return Copies(SoftModules(config, tasks, inputs, width, outputs) for _ in range(copies))


class Shared(nn.Module):
    def __init__(self, copies: int, sizes: list[int], *, last_relu: bool = False) -> None:
        super().__init__()
        self.mlps = MLPEnsemble(copies, sizes, last_relu=last_relu)

    def forward(self, x: Tensor, tasks: slice) -> Tensor:
        return self.mlps(x.flatten(0, 1)[None]).unflatten(1, x.shape[:2])


class PerTask(nn.Module):
    """Each sample passes through its own task's head alone."""

    def __init__(self, copies: int, tasks: int, trunk: list[int] | None, head: list[int]) -> None:
        super().__init__()
        self.trunks = nn.ModuleList(Shared(1, trunk, last_relu=True) for _ in range(copies)) if trunk else None
        self.heads = nn.ModuleList(MLPEnsemble(tasks, head) for _ in range(copies))

    def forward(self, x: Tensor, tasks: slice) -> Tensor:
        inputs = [trunk(x, tasks).squeeze(0) for trunk in self.trunks] if self.trunks else [x] * len(self.heads)
        return torch.stack([heads(rows, tasks) for heads, rows in zip(self.heads, inputs, strict=True)])


class Copies(nn.ModuleList):
    def forward(self, x: Tensor, tasks: slice) -> Tensor:
        return torch.stack([network(x, tasks) for network in self])


class SoftModules(nn.Module):
    """Layers of modules, wired by a router that sees the state and the task (Yang et al., 2020)."""

    def __init__(self, config: Config, tasks: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        count, size, hub = config.modules, config.module_width, 2 * config.module_width
        self.count, self.embeddings = count, xavier(tasks, width)
        self.encoder, self.router = relu_mlp(inputs, width, width), relu_mlp(width, hub, hub)
        self.layers = nn.ModuleList(MLPEnsemble(count, [size if i else width, size]) for i in range(config.depth))
        # The last routing weighs the last modules. Each routing but the first sees all those before it.
        self.routings = nn.ModuleList(relu_mlp(hub, count ** (1 + (i < config.depth - 1))) for i in range(config.depth))
        self.recalls = nn.ModuleList(relu_mlp(i * count**2, hub) for i in range(1, config.depth))
        self.output = relu_mlp(size, outputs)

    def forward(self, x: Tensor, tasks: slice) -> Tensor:
        encoded = self.encoder(x)
        hub = self.router((encoded * self.embeddings[tasks, None]).relu()).flatten(0, 1)
        mixed, earlier = encoded.flatten(0, 1).relu()[None], []  # type: ignore[var-annotated]
        for index, (layer, routing) in enumerate(zip(self.layers, self.routings, strict=True)):
            signal = hub * self.recalls[index - 1](torch.cat(earlier, 1)) if index else hub
            weights = routing(signal.relu()).view(len(hub), -1, self.count).softmax(2)
            earlier.append(weights.flatten(1))
            mixed = (weights @ layer(mixed).transpose(0, 1)).relu().transpose(0, 1)
        return self.output(mixed[0]).unflatten(0, x.shape[:2])
