"""Uniform replay with the same number of transitions from every task. It lives on the training device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrep.pixels import Array

_REWARD_DECAY = 0.999


class Transitions(NamedTuple):
    """Each is [tasks, B, ...]."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor


class TaskReplay:
    checkpointed = ("count", "filled", "filled_rows", "reward_moments", "reward_scales")

    def __init__(
        self, capacity: int, tasks: int, state_size: int, action_size: int, *, scale_rewards: bool, device: torch.device
    ) -> None:
        """With `scale_rewards`, a sample's rewards are divided by their task's running deviation as it is now."""
        self._widths = [state_size, action_size, 1, state_size, 1]
        self.rows = torch.empty(capacity, tasks, sum(self._widths), device=device)
        self.count, self.filled = 0, torch.zeros((), dtype=torch.int64, device=device)
        self.reward_moments = np.repeat([[0.0], [1.0]], tasks, 1) if scale_rewards else None
        self.reward_scales = torch.ones(tasks, 1, device=device)

    @property
    def filled_rows(self) -> Tensor:
        return self.rows[: self.count]

    @property
    def states(self) -> Tensor:
        return self.filled_rows[..., : self._widths[0]]

    def add(self, states: Array, actions: Array, rewards: Array, next_states: Array, terminated: Array) -> None:
        """One transition from each task."""
        row = np.column_stack([states, actions, rewards, next_states, terminated])
        self.rows[self.count % len(self.rows)].copy_(torch.from_numpy(row), non_blocking=True)
        self.count += 1
        self.filled.fill_(min(self.count, len(self.rows)))
        if self.reward_moments is not None:
            mean, variance = self.reward_moments
            mean += (1 - _REWARD_DECAY) * (rewards - mean)
            variance += (1 - _REWARD_DECAY) * ((rewards - mean) ** 2 - variance)
            # The floor keeps a task whose reward has long been constant from swamping the others.
            self.reward_scales.copy_(torch.from_numpy(np.sqrt(variance).clip(1e-2))[:, None], non_blocking=True)

    def sample(self, per_task: int) -> Transitions:
        if not self.count:
            raise ValueError("there is nothing to sample yet")
        tasks, device = self.rows.shape[1], self.rows.device
        steps = torch.randint(2**62, (tasks, per_task), device=device) % self.filled
        if steps.is_cpu:  # neighbours in age come from like policies and leave the same ReLUs off, which it skips
            steps = steps.sort().values
        rows = self.rows.flatten(0, 1).index_select(
            0, (steps * tasks + torch.arange(tasks, device=device)[:, None]).flatten()
        )
        states, actions, rewards, next_states, terminated = rows.view(tasks, per_task, -1).split(self._widths, 2)
        return Transitions(
            states.contiguous(),
            actions,
            rewards[..., 0] / self.reward_scales,
            next_states.contiguous(),
            terminated[..., 0],
        )
