"""The auxiliary loss of MPR and SPR (Schwarzer et al., 2020), for any encoder and transition model."""

from typing import NamedTuple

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
        rollout = [states]
        for action in actions:
            rollout.append(self.transition(rollout[-1], action))
        guesses = self.predictor(self.online[1](torch.cat(rollout[-steps:])))
        with torch.set_grad_enabled(self.momentum is None and torch.is_grad_enabled()):
            targets = (self.momentum or self.online)(futures.flatten(0, 1))
        if ended is not None and len(ended):
            present = ended.cumsum(0) == 0
            weight = present if weight is None else present * weight
        loss = ops.cosine_loss(
            guesses.view(steps, batch, -1), targets.view(steps, batch, -1), weight=weight, eps=self.eps
        )
        units = F.normalize(targets.detach().float().flatten(1))
        return Prediction(steps * loss, (units - units.mean(0)).norm() / len(units) ** 0.5)

    def update_targets(self) -> None:
        """Call after each optimiser step."""
        if self.momentum is not None:
            self.momentum.update()
