"""The encoder, the noisy dueling head, and the transition model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep import ops
from pyrep.agents.mpr.config import Config
from pyrep.nn import MomentumPrediction

CHANNELS = 64
# Encoding this many stacks at a time keeps activations in the CPU's cache.
_STACKS_AT_ONCE = 64


@dataclass(frozen=True)
class Spaces:
    channels: int
    """Of one frame."""
    actions: int


class Views(NamedTuple):
    """Augmented stacks that are not built yet: the arguments of `ops.stack_frames`."""

    frames: Tensor
    indices: Tensor
    shifts: Tensor
    gains: Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ops.mlp(x, [ops.Layer(weight, bias)])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class ConvReLU(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        padding: Any = self.padding
        return ops.conv2d(x, self.weight, self.bias, stride=self.stride, padding=padding, relu=True)


def rescaled(maps: Tensor) -> Tensor:
    """Maps [N, C, h, w] as states [N, h * w * C], stretched to fill 0..1."""
    return ops.rescale(maps.permute(0, 2, 3, 1).flatten(1))


def dropped(maps: Tensor, share: float) -> Tensor:
    """Dropout on [N, C, h, w]. The CPU draws slowly, so there each random word decides four values."""
    if not share:
        return maps
    if not maps.is_cpu:
        return F.dropout(maps, share)
    pixels, levels = maps.permute(0, 2, 3, 1), 2**16
    words = torch.empty(-(-pixels.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    lost = min(round(share * levels), levels - 1)
    kept = words.view(torch.int16)[: pixels.numel()].view(pixels.shape).float().ge_(lost - levels // 2)
    return (pixels * kept.mul_(levels / (levels - lost)).to(maps.dtype)).permute(0, 3, 1, 2)


class Encoder(nn.Module):
    def __init__(self, planes: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList([ConvReLU(planes, 32, 8, 4), ConvReLU(32, 64, 4, 2), ConvReLU(64, CHANNELS, 3)])
        self.dropout = dropout

    def forward(self, stacks: Tensor | Views) -> Tensor:
        if isinstance(stacks, Views):
            frames, *per_stack = stacks
            size = _STACKS_AT_ONCE if frames.is_cpu else len(stacks.gains)
            parts = zip(*(tensor.split(size) for tensor in per_stack), strict=True)
            states = [self(ops.stack_frames(frames, *part)) for part in parts]
            return torch.cat(states) if len(states) > 1 else states[0]
        for conv in self.convs:
            stacks = dropped(conv(stacks), self.dropout * self.training)
        return rescaled(stacks)


class Transition(nn.Module):
    """Two convolutions over the state and a one-hot plane for each action."""

    def __init__(self, side: int, actions: int) -> None:
        super().__init__()
        self.side, self.actions = side, actions
        self.first, self.second = (
            ConvReLU(CHANNELS + actions, CHANNELS, 3, 1, 1),
            ConvReLU(CHANNELS, CHANNELS, 3, 1, 1),
        )
        self.norm = nn.BatchNorm2d(CHANNELS, track_running_stats=False)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        maps = states.view(-1, self.side, self.side, CHANNELS)
        planes = (actions.view(-1, 1, 1, 1) == torch.arange(self.actions, device=actions.device)).to(maps.dtype)
        inputs = torch.cat([maps, planes.expand(*maps.shape[:3], -1)], 3).permute(0, 3, 1, 2)
        return rescaled(self.second(self.norm(self.first(inputs))))


class Noise(nn.Module):
    """What factorised Gaussian noise adds to a linear layer's output (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))
        self.bias = nn.Parameter(torch.full((outputs,), sigma / outputs**0.5))

    def forward(self, x: Tensor, draws: int) -> Tensor:
        """The rows of x are `draws` equal groups, and each group has one draw. No noisy weight is ever built."""
        normal = torch.randn(draws, 1, sum(self.weight.shape), device=x.device)
        outer, inner = normal.abs().sqrt_().copysign_(normal).to(x.dtype).split(list(self.weight.shape), 2)
        product = linear((x.view(draws, -1, x.shape[1]) * inner).flatten(0, 1), self.weight, self.bias)
        return (product.view(draws, -1, len(self.bias)) * outer).flatten(0, 1)


class Head(nn.Module):
    """Rainbow's head. The noiseless first layers of its two streams, side by side, are MPR's projection."""

    def __init__(self, inputs: int, actions: int, config: Config) -> None:
        super().__init__()
        self.atoms, outputs = config.atoms, (config.atoms, config.atoms * actions)
        self.projection = Linear(inputs, 2 * config.hidden)
        self.hidden_noise = nn.ModuleList(Noise(inputs, config.hidden, config.noise) for _ in outputs)
        self.outputs = nn.ModuleList(Linear(config.hidden, size) for size in outputs)
        self.output_noise = nn.ModuleList(Noise(config.hidden, size, config.noise) for size in outputs)

    def forward(self, states: Tensor, draws: int, projected: Tensor | None = None) -> Tensor:
        """Log-probabilities [N, actions, atoms], under this many draws of noise. With 0 there is none."""
        streams = []
        for i, hidden in enumerate((self.projection(states) if projected is None else projected).chunk(2, 1)):
            hidden = (hidden + self.hidden_noise[i](states, draws) if draws else hidden).relu()
            out = self.outputs[i](hidden)
            streams.append(
                (out + self.output_noise[i](hidden, draws) if draws else out).view(len(states), -1, self.atoms)
            )
        value, advantage = streams
        return (value + advantage - advantage.mean(1, keepdim=True)).float().log_softmax(2)


class Agent(nn.Module):
    support: Tensor

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__()
        self.config, self.spaces = config, spaces
        side = (config.frame_size - 28) // 8
        self.encoder = Encoder(config.stack * spaces.channels, config.dropout)
        self.head = Head(CHANNELS * side**2, spaces.actions, config)
        self.register_buffer(
            "support", torch.linspace(-config.max_return, config.max_return, config.atoms), persistent=False
        )
        self.prediction = None
        if config.prediction_weight:
            self.prediction = MomentumPrediction(
                self.encoder,
                Transition(side, spaces.actions) if config.prediction_steps else nn.Identity(),
                self.head.projection,
                Linear(2 * config.hidden, 2 * config.hidden),
                decay=config.decay if config.momentum else None,
            )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def values(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities.exp() * self.support).sum(2)

    @torch.no_grad()
    def act(self, stacks: Any, *, explore: bool = False) -> list[int]:
        """Greedy actions for uint8 stacks [N, H, W, stack * C], oldest frame first. `explore` adds the head's noise."""
        return self.greedy(torch.as_tensor(stacks, device=self.support.device), explore=explore).tolist()

    def greedy(self, stacks: Tensor, *, explore: bool) -> Tensor:
        """`act`, with nothing copied to or from the device."""
        training, self.encoder.training = self.encoder.training, False  # no dropout
        states = self.encoder(stacks.permute(0, 3, 1, 2).float() / 255)
        self.encoder.training = training
        return self.values(self.head(states, int(explore))).argmax(1)
