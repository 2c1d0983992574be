"""One SAC agent, whose settings make it CARE or any of its baselines."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep.agents.care.config import Config
from pyrep.agents.care.networks import new_network
from pyrep.errors import InputError
from pyrep.nn import AttentionMixture, ContextEncoder
from pyrep.nn.ensemble import EVERY, relu_mlp
from pyrep.pixels import Array
from pyrep.run.config import choose


@dataclass(frozen=True)
class Spaces:
    states: int
    actions: int
    tasks: dict[str, str]
    """Names and descriptions, with the held-out tasks last."""
    trained: int
    """How many are not held out."""
    text_size: int = 0


class TaskTable(nn.Module):
    def __init__(self, tasks: int, size: int) -> None:
        super().__init__()
        self.table, self.network = nn.Parameter(torch.randn(tasks, size)), relu_mlp(size, size, size)

    def forward(self) -> Tensor:
        return self.network(self.table)


class Constant(nn.Module):
    rows: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows, persistent=False)

    def forward(self) -> Tensor:
        return self.rows


class Film(nn.Module):
    """Three layers, whose every feature the context scales and shifts (Perez et al., 2018)."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(relu_mlp(before, size) for before in (inputs, size, size))
        self.modulation = relu_mlp(size, 6 * size)

    def forward(self, states: Tensor, context: Tensor) -> tuple[Tensor, None]:
        scales, shifts = self.modulation(context).view(len(context), 1, 2, 3, -1).unbind(2)
        for index, layer in enumerate(self.layers):
            states = shifts[:, :, index].addcmul(layer(states.relu() if index else states), 1 + scales[:, :, index])
        return states, None


class StateScaler(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, states: Tensor) -> None:
        deviations, centre = torch.std_mean(states.flatten(0, -2), 0, correction=0)
        # Random play leaves some objects at rest, and their coordinates must not blow up once they move.
        floor = deviations.square().mean().sqrt() / 4
        self.centre.copy_(centre)
        self.scale.copy_(deviations.clamp(min=floor).where(floor > 0, 1))

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.centre).div_(self.scale)


class Agent(nn.Module):
    """Its methods take [T, B, ...] for a slice of T of its tasks."""

    def __init__(self, config: Config, spaces: Spaces, vectors: Tensor | None = None) -> None:
        """`vectors` are the descriptions'. Without them, a text context needs a state dict."""
        super().__init__()
        self.config, self.spaces, self.names = config, spaces, list(spaces.tasks)
        tasks, size = len(spaces.tasks), config.context_size
        self.context: nn.Module
        if config.context == "text":
            vectors = torch.zeros(tasks, spaces.text_size) if vectors is None else vectors
            self.context = ContextEncoder(vectors, size, standardise=config.standardise, fitted=spaces.trained)
        elif config.context == "table":
            self.context = TaskTable(tasks, size)
        else:
            size = tasks if config.context == "one-hot" else 0
            self.context = Constant(torch.eye(tasks, size))
        self.scaler = StateScaler(spaces.states) if config.scale_states else None
        self.encoder: nn.Module | None = None
        if config.encoder == "mixture":
            count = config.encoders or (6 if tasks <= 10 else 10)
            if (config.top or 0) > count:
                raise InputError(f"top must be at most the {count} encoders, not {config.top}")
            self.encoder = AttentionMixture(spaces.states, size, count, attention=config.attention, top=config.top)
        elif config.encoder == "film":
            self.encoder = Film(spaces.states, size)
        features = size + (spaces.states if self.encoder is None else size)
        self.actor = new_network(config, 1, tasks, features, config.width, 2 * spaces.actions)
        self.critics = new_network(config, 2, tasks, features + spaces.actions, config.critic_width or config.width, 1)
        self.log_temperatures = nn.Parameter(torch.full((tasks,), math.log(config.temperature)))

    def scaled(self, states: Tensor) -> Tensor:
        return states if self.scaler is None else self.scaler(states)

    def features(self, states: Tensor, context: Tensor, encoder: nn.Module | None = None) -> Tensor:
        """What the actor and the critics see. `encoder` stands in for the agent's own."""
        states = self.scaled(states)
        if self.encoder is not None:
            states = (encoder or self.encoder)(states, context)[0]
        return torch.cat([states, context.to(states.dtype)[:, None].expand(-1, states.shape[1], -1)], 2)

    def policy(self, features: Tensor, tasks: slice) -> tuple[Tensor, Tensor]:
        """The mean and log-deviation of the Gaussian that tanh squashes."""
        mean, raw = self.actor(features, tasks).squeeze(0).float().chunk(2, 2)
        return mean, 11 * raw.tanh() - 9  # from -20 to 2

    def sample(self, features: Tensor, tasks: slice) -> tuple[Tensor, Tensor]:
        """Actions, and their log-probabilities."""
        mean, log_deviation = self.policy(features, tasks)
        noise = torch.randn(mean.shape, device=mean.device)
        raw = mean.addcmul(log_deviation.exp(), noise)
        # log(1 - tanh(x)^2) = 2 log 2 - 2 x + 2 logsigmoid(2 x), which stays exact where tanh saturates.
        twice = 2 * raw
        terms = (twice - log_deviation).sub_(noise.square(), alpha=0.5).sub_(F.logsigmoid(twice), alpha=2)
        return raw.tanh(), terms.sum(2) - mean.shape[2] * math.log(4 * math.sqrt(2 * math.pi))

    def values(self, features: Tensor, actions: Tensor, tasks: slice, critics: nn.Module | None = None) -> Tensor:
        """[2, T, B]."""
        inputs = torch.cat([features, actions.to(features.dtype)], 2)
        return (critics or self.critics)(inputs, tasks).squeeze(3).float()

    @torch.no_grad()
    def act(self, states: Any, task: str | None = None, *, explore: bool = False) -> Array:
        """Actions from -1 to 1. With `task`, for its states [..., D]. Otherwise row i of [T, D] is in task i."""
        states = torch.as_tensor(states, dtype=torch.float32, device=self.log_temperatures.device)
        fits = task is not None or (states.dim() == 2 and len(states) <= len(self.names))
        if states.shape[-1:] != (self.spaces.states,) or not fits:
            wanted = f"[{'...' if task else len(self.names)}, {self.spaces.states}]"
            raise ValueError(f"states must have shape {wanted}, not {list(states.shape)}")
        first = 0 if task is None else self.names.index(choose("task", task, self.names))
        rows = states[:, None] if task is None else states.reshape(1, -1, self.spaces.states)
        actions = self.actions(rows, self.slice_of(first, len(rows)), explore=explore)
        return actions.view(*states.shape[:-1], self.spaces.actions).cpu().numpy()

    def actions(self, states: Tensor, tasks: slice, *, explore: bool) -> Tensor:
        features = self.features(states, self.context()[tasks])
        return self.sample(features, tasks)[0] if explore else self.policy(features, tasks)[0].tanh()

    def slice_of(self, first: int, count: int) -> slice:
        return EVERY if count == len(self.names) else slice(first, first + count)
