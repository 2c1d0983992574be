"""The auxiliary loss of MPR and SPR (Schwarzer et al., 2020), for any encoder and transition model."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep import ops
from pyrep.nn.ema import EMA
from pyrep.nn.schedules import Schedule


class Prediction(NamedTuple):
    loss: Tensor
    """The negative cosine, summed over steps and averaged over the batch. The paper multiplies it by 2."""
    spread: Tensor
    """The root-mean-square distance of the unit targets from their mean: at most 1, and 0 if they have collapsed."""


class MomentumPrediction(nn.Module):
    """Rolls a latent state forward under actions, and asks it to predict a momentum encoder's view of what came.

    The four modules become children of this one, and stay shared with their other users.

    Args:
        encoder: Observations [N, ...] to latent states.
        transition: `transition(states, actions)` gives the next states. Actions may be of any kind.
        projection: States to [N, D].
        predictor: [N, D] to [N, D], on the online side only.
        decay: Of the momentum encoder and projection. 0 makes them a plain stop-gradient. With None there are
            no copies, and the gradient flows into the targets too.
    """

    def __init__(
        self,
        encoder: nn.Module,
        transition: nn.Module,
        projection: nn.Module,
        predictor: nn.Module,
        *,
        decay: float | Schedule | None = 0.99,
        eps: float = 1e-3,
    ) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, projection)
        self.transition, self.predictor, self.eps = transition, predictor, eps
        self.momentum = None if decay is None else EMA(self.online, decay=decay)
        self.train()

    def train(self, mode: bool = True) -> "MomentumPrediction":
        super().train(mode)
        if self.momentum is not None:
            self.momentum.module.train(mode)  # targets get dropout too
        return self

    def forward(
        self,
        states: Tensor,
        actions: Tensor,
        futures: Tensor,
        *,
        ended: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Prediction:
        """
        Args:
            states: [B, ...], the encoder's output at time t.
            actions: [K, B, ...], taken at times t to t + K - 1.
            futures: [K, B, ...], the observations at times t + 1 to t + K. With K = 0, it is [1, B, ...]:
                another view of time t.
            ended: [K, B], true where that action ended its episode. Later observations are then left out.
            weight: [B], such as importance weights.
        """
        steps, batch = max(1, len(actions)), len(states)
        if futures.shape[:2] != (steps, batch) or actions.shape[1:2] != (batch,):
            raise ValueError(
                f"for {batch} states, actions must be [K, {batch}, ...] and futures [K, {batch}, ...], "
                f"not {list(actions.shape)} and {list(futures.shape)}"
            )
        if ended is not None and ended.shape != actions.shape[:2]:
            raise ValueError(f"ended must have shape {list(actions.shape[:2])}, not {list(ended.shape)}")
        projected = self.online[1](torch.cat(self.rollout(states, actions)))
        targets = self.targets(futures.flatten(0, 1))
        return self.compare(projected, targets.unflatten(0, (steps, batch)), ended=ended, weight=weight)

    def rollout(self, states: Tensor, actions: Tensor) -> list[Tensor]:
        """The states after each of K actions, or with K = 0 the states themselves."""
        return list(accumulate(actions, self.transition, initial=states))[-max(1, len(actions)) :]

    def targets(self, observations: Any) -> Tensor:
        with torch.set_grad_enabled(self.momentum is None and torch.is_grad_enabled()):
            return (self.momentum or self.online)(observations)

    def compare(
        self, projected: Tensor, targets: Tensor, *, ended: Tensor | None = None, weight: Tensor | None = None
    ) -> Prediction:
        """The loss between the rollout's projections [K * B, D] and the targets [K, B, D]."""
        if ended is not None and len(ended):
            present = ended.cumsum(0) == 0
            weight = present if weight is None else present * weight
        targets = targets.flatten(2)
        loss = ops.cosine_loss(self.predictor(projected).view_as(targets), targets, weight=weight, eps=self.eps)
        units = F.normalize(targets.detach().float().flatten(0, 1))
        return Prediction(len(targets) * loss, (units - units.mean(0)).norm() / len(units) ** 0.5)

    def update_targets(self) -> None:
        """Call after each optimiser step."""
        if self.momentum is not None:
            self.momentum.update()
