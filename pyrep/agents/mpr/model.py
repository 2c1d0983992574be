"""The encoder, the noisy dueling head, and the transition model."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On the CPU a wide layer runs as a 1 x 1 convolution, which reaches oneDNN: on AMD that is twice as fast as MKL.

    The weight plays the image, because a kernel would be repacked at each call.
    """
    if not x.is_cpu or len(x) == 1 or weight.numel() < 2**18:
        return F.linear(x, weight, bias)
    image, kernels = weight.view(1, len(weight), 1, -1), x.view(len(x), 1, 1, -1)
    out = F.conv2d(image.permute(0, 3, 1, 2), kernels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return out.view(len(weight), -1).T.contiguous() + bias.to(out.dtype)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def rescaled(maps: Tensor) -> Tensor:
    """Maps [N, C, h, w] as states [N, h * w * C], rectified and then stretched to fill 0..1."""
    return _Rescale.apply(maps.permute(0, 2, 3, 1).flatten(1))


class _Rescale(torch.autograd.Function):
    """`x = relu(x); (x - min) / (max - min + 1e-5)`, in fewer passes than autograd would make."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        low, high = x.amin(1, keepdim=True).relu_(), x.amax(1, keepdim=True).relu_()
        gain = (high - low).add_(1e-5).reciprocal_()
        out = (x - low).relu_().mul_(gain)
        ctx.save_for_backward(x, out, gain)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError("MPR's rescaling has no second derivative")
        x, out, gain = ctx.saved_tensors
        grad = grad * gain
        to_high = -torch.linalg.vecdot(grad, out)[:, None]
        to_low = -to_high - grad.sum(1, keepdim=True)
        extremes = torch.stack([x.max(1).indices, x.min(1).indices], 1)
        grad.scatter_add_(1, extremes, torch.cat([to_high, to_low], 1).to(grad.dtype))
        return torch.ops.aten.threshold_backward(grad, x, 0)


class Encoder(nn.Module):
    def __init__(self, planes: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(planes, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, CHANNELS, 3)])
        self.dropout = dropout

    def forward(self, stacks: Tensor) -> Tensor:
        if stacks.is_cpu and len(stacks) > _STACKS_AT_ONCE:
            return torch.cat([self(part) for part in stacks.split(_STACKS_AT_ONCE)])
        for index, conv in enumerate(self.convs):  # dropout commutes with ReLU, and `rescaled` has the last one
            stacks = F.dropout(conv(stacks.relu_() if index else stacks), self.dropout, self.training)
        return rescaled(stacks)


class Transition(nn.Module):
    """Two convolutions over the state and a one-hot plane for each action."""

    def __init__(self, side: int, actions: int) -> None:
        super().__init__()
        self.side, self.actions = side, actions
        self.first, self.second = (
            nn.Conv2d(CHANNELS + actions, CHANNELS, 3, 1, 1),
            nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1),
        )
        self.norm = nn.BatchNorm2d(CHANNELS, track_running_stats=False)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        maps = states.view(-1, self.side, self.side, CHANNELS)
        planes = (actions.view(-1, 1, 1, 1) == torch.arange(self.actions, device=actions.device)).to(maps.dtype)
        inputs = torch.cat([maps, planes.expand(*maps.shape[:3], -1)], 3).permute(0, 3, 1, 2)
        return rescaled(self.second(self.norm(self.first(inputs).relu_())))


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
        self.outputs = nn.ModuleList(nn.Linear(config.hidden, size) for size in outputs)
        self.output_noise = nn.ModuleList(Noise(config.hidden, size, config.noise) for size in outputs)

    def forward(self, states: Tensor, draws: int) -> Tensor:
        """Log-probabilities [N, actions, atoms], under this many draws of noise. With 0 there is none."""
        streams = []
        for i, hidden in enumerate(self.projection(states).chunk(2, 1)):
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
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def values(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities.exp() * self.support).sum(2)

    @torch.no_grad()
    def act(self, stacks: Any, *, explore: bool = False) -> list[int]:
        """Greedy actions for uint8 stacks [N, H, W, stack * C], oldest frame first. `explore` adds the head's noise."""
        inputs = torch.as_tensor(stacks, device=self.support.device).permute(0, 3, 1, 2).float().div_(255)
        training, self.encoder.training = self.encoder.training, False  # no dropout
        states = self.encoder(inputs)
        self.encoder.training = training
        return self.values(self.head(states, int(explore))).argmax(1).tolist()
