"""The world model: an encoder from images to slots, and a graph network that moves the slots."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyrep import ops
from pyrep.agents.cswm.config import Config
from pyrep.agents.cswm.extractor import Extractor, deconvolutions, map_shape
from pyrep.errors import InputError
from pyrep.nn import FusedMLP
from pyrep.nn.sequential import layers_of


@dataclass(frozen=True)
class Spaces:
    """What the data says about the model's size."""

    channels: int
    height: int
    width: int
    action_size: int = 0
    """How many discrete actions there are, or the length of a continuous one. 0 if there are none."""
    continuous: bool = False


def block(inputs: int, width: int, outputs: int) -> FusedMLP:
    """The form of all the paper's MLPs."""
    return FusedMLP(
        nn.Linear(inputs, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


class Transition(nn.Module):
    """`node([z_i, a_i, sum over j != i of edge([z_i, z_j])])`: the change in each slot."""

    def __init__(self, dim: int, action_size: int, width: int, messages: bool) -> None:
        super().__init__()
        self.edge = block(2 * dim, width, width) if messages else None
        self.node = block(dim + action_size + width * messages, width, dim)

    def forward(self, z: Tensor, actions: Tensor) -> Tensor:
        if self.edge is None:
            return self.node(torch.cat([z, actions], -1))
        # The edge network ends in a linear layer, and the node network starts with one. As a single matrix they
        # cost one product per node instead of two.
        (*hidden, last), (first, *rest) = layers_of(self.edge), layers_of(self.node)
        own, received = first.weight.split([z.shape[2] + actions.shape[2], len(last.weight)], 1)
        weight = torch.cat([own, ops.mlp(received, [ops.Layer(last.weight.T)])], 1)
        bias = first.bias + (z.shape[1] - 1) * (received * last.bias).sum(1)
        sums = ops.edge_network(z, hidden)
        inputs = torch.cat([z.to(sums.dtype), actions.to(sums.dtype), sums], -1)
        return ops.mlp(inputs, [first._replace(weight=weight, bias=bias), *rest])


class WorldModel(nn.Module):
    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__()
        self.config, self.spaces = config, spaces
        self.slots, self.dim = (config.slots, config.dim) if config.factored else (1, config.slots * config.dim)
        self.map_shape = map_shape(config.extractor, spaces.height, spaces.width)
        maps = config.slots * config.feature_maps
        features = maps // self.slots * self.map_shape[0] * self.map_shape[1]
        self.action_size = 0 if config.actions == "none" else spaces.action_size
        self.per_slot = config.actions == "per-slot" and self.action_size > 0
        if self.per_slot and self.action_size % self.slots:
            raise InputError(
                f"per-slot actions must divide among the slots, and {self.action_size} do not among {self.slots}: "
                "change --slots, or use --actions copied"
            )
        slot_actions = self.action_size // self.slots if self.per_slot else self.action_size

        self.extractor = Extractor(config.extractor, spaces.channels, config.conv_width, maps)
        self.encoder = block(features, config.width, self.dim * (2 if config.objective == "vae" else 1))
        self.transition = Transition(self.dim, slot_actions, config.width, config.messages and self.slots > 1)
        if config.objective != "contrastive":
            image_shape = spaces.channels, spaces.height, spaces.width
            self.unencoder = block(
                self.dim, config.conv_width if config.objective == "pixels" else config.width, features
            )
            self.painter = deconvolutions(config.extractor, maps, config.conv_width, image_shape)

    def maps(self, images: Any) -> Tensor:
        """Each slot's maps, [B, K * feature_maps, h, w]."""
        return self.extractor(self._as_images(images))

    def encode(self, images: Any) -> Tensor:
        """A batch of images as latent states [B, K, D].

        They may be a tensor or an array, with channels first, last or (if grey) absent, as uint8 or floats in 0..1.
        """
        return self.encoder_output(images)[..., : self.dim]

    def encoder_output(self, images: Any) -> Tensor:
        """The states, followed for a VAE by their log-variances."""
        maps = self.maps(images)
        return self.encoder(maps.reshape(len(maps), self.slots, -1)).to(self._any_weight.dtype)

    def step(self, z: Tensor, actions: Any = None) -> Tensor:
        """The next states. Actions are integers [B], or floats [B, A] if continuous, or None if the model has none."""
        return self.advance(z, self._as_actions(actions, len(z)))

    def advance(self, z: Tensor, actions: Tensor | None) -> Tensor:
        """`step` for actions that are known to be valid, so that nothing is read back from the device."""
        if actions is None or not self.action_size:
            return z + self.transition(z, z[..., :0])
        if not self.spaces.continuous:
            actions = actions[:, None] == torch.arange(self.action_size, device=z.device)
        actions = actions.to(z.dtype).view(len(z), self.slots if self.per_slot else 1, -1)
        return z + self.transition(z, actions.expand(-1, self.slots, -1))

    def rollout(self, z: Tensor, actions: Any = None, *, steps: int | None = None) -> Tensor:
        """The states after each of the actions [B, T] or [B, T, A], as [B, T, K, D]. Without actions, give `steps`."""
        if (actions is None) == (steps is None):
            raise InputError("give either actions or steps")
        plan = [None] * steps if steps is not None else torch.as_tensor(actions)
        if isinstance(plan, Tensor) and plan.dim() < 2:
            raise InputError(f"actions must have shape [B, T] or [B, T, A], not {list(plan.shape)}")
        states = [z]
        for taken in plan.unbind(1) if isinstance(plan, Tensor) else plan:
            states.append(self.step(states[-1], taken))
        return torch.stack(states, 1)[:, 1:]

    def decode(self, z: Tensor) -> Tensor:
        """An image's logits [B, C, H, W], for the objectives that have a decoder."""
        maps = self.unencoder(z).view(len(z), -1, *self.map_shape)
        return self.painter(maps.contiguous(memory_format=torch.channels_last)).to(z.dtype)

    @property
    def _any_weight(self) -> Tensor:
        return next(self.encoder.parameters())

    def _as_images(self, images: Any) -> Tensor:
        images = images if isinstance(images, Tensor) else torch.from_numpy(np.require(images, requirements=["C", "W"]))
        images = images.to(self._any_weight.device)
        channels, height, width = self.spaces.channels, self.spaces.height, self.spaces.width
        if images.shape[1:] == (height, width) and channels == 1:
            images = images[:, None]
        elif images.shape[1:] == (height, width, channels):
            images = images.permute(0, 3, 1, 2)
        elif images.shape[1:] != (channels, height, width):
            raise InputError(
                f"the model takes a batch of {height} x {width} images with {channels} channels, "
                f"not {list(images.shape)}"
            )
        if images.dtype != torch.uint8 and not (
            images.is_floating_point() and ((images > -0.01) & (images < 1.01)).all()
        ):
            raise InputError("images must be uint8, or floats in 0..1")
        return images

    def _as_actions(self, actions: Any, batch: int) -> Tensor | None:
        if not self.action_size:
            return None
        shape = (batch, self.action_size) if self.spaces.continuous else (batch,)
        actions = None if actions is None else torch.as_tensor(actions, device=self._any_weight.device)
        if actions is None or actions.shape != shape:
            raise InputError(
                f"actions must have shape {list(shape)}, not {actions if actions is None else list(actions.shape)}"
            )
        if not self.spaces.continuous and ((actions < 0) | (actions >= self.action_size) | (actions % 1 != 0)).any():
            raise InputError(f"actions must be integers from 0 to {self.action_size - 1}")
        return actions
