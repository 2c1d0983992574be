"""Prioritised replay of frame stacks, with each frame stored once.

It lives on the training device, and sampling reads nothing back from there. Priorities are integers, so their
running sum is exact, and an entry of priority zero can never be drawn.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrep.pixels import Array

_UNIT = 2**20  # a priority of 1


class Windows(NamedTuple):
    """B start entries, and what followed each. Stacks are indices into `frames`, oldest first, with -1 for black."""

    entries: Tensor
    """[B]."""
    priorities: Tensor
    """[B], in proportion to the chance of being drawn."""
    stacks: Tensor
    """[lookahead + 1, B, stack]."""
    actions: Tensor
    """[lookahead, B]."""
    ended: Tensor
    """[lookahead, B]: whether the episode has no entry after this step's."""
    returns: Tensor
    """[B]: the discounted rewards of up to n steps."""
    discounts: Tensor
    """[B]: the weight of the value at `bootstrap_stacks`. Zero after a terminal step."""
    bootstrap_stacks: Tensor
    """[B, stack]."""


class FrameReplay:
    """An entry is a frame, the action taken there, and the reward and ending that followed."""

    checkpointed = (
        "count",
        "_age",
        "filled_frames",
        "actions",
        "ages",
        "priorities",
        "rewards",
        "last",
        "terminal",
        "_drawable",
    )

    def __init__(
        self,
        capacity: int,
        frame_shape: tuple[int, ...],
        *,
        stack: int,
        n_step: int,
        lookahead: int,
        discount: float,
        device: torch.device,
    ) -> None:
        self.stack, self.n_step, self.lookahead, self.discount = stack, n_step, lookahead, discount
        self.reach = max(n_step, lookahead)
        self.capacity = max(capacity, 2 * (self.reach + stack))
        self.frames = torch.empty((self.capacity, *frame_shape), dtype=torch.uint8, device=device)
        self.actions, self.ages, self.priorities = torch.zeros(3, self.capacity, dtype=torch.int64, device=device)
        self.rewards = torch.zeros(self.capacity, device=device)
        self.last, self.terminal = torch.zeros(2, self.capacity, dtype=torch.bool, device=device)
        self.count = self._age = 0
        self._drawable = np.zeros(self.capacity, bool)

    @property
    def filled_frames(self) -> Tensor:
        return self.frames[: self.count]

    @property
    def ready(self) -> bool:
        """Whether anything can be drawn. The first entry always has an action."""
        return self.count > self.reach

    def add(self, frame: Array, action: int, reward: float, terminal: bool) -> None:
        self.begin(frame)
        self.end(action, reward, terminal)

    def begin(self, frame: Array) -> None:
        """The first half of `add`. Nothing that can be drawn depends on the second."""
        at = self.count % self.capacity
        self.frames[at].copy_(torch.as_tensor(frame), non_blocking=True)
        self.ages[at].fill_(self._age)
        # This entry, and those whose stacks held the frame that it replaced.
        self.priorities[at : at + self.stack].zero_()
        self.priorities[: max(0, at + self.stack - self.capacity)].zero_()
        self.count += 1
        if self.ready:
            complete = (at - self.reach) % self.capacity
            self.priorities[complete].fill_(_UNIT * int(self._drawable[complete]))

    def end(self, action: int, reward: float, terminal: bool) -> None:
        self._end(action, reward, terminal, last=terminal)

    def truncate(self, frame: Array) -> None:
        """Ends an episode that was only cut short, with the frame that its last action led to."""
        self.begin(frame)
        self._end(0, 0.0, terminal=False, last=True)

    def _end(self, action: int, reward: float, terminal: bool, *, last: bool) -> None:
        at = (self.count - 1) % self.capacity
        columns = self.actions, self.rewards, self.last, self.terminal
        for column, value in zip(columns, (action, reward, last, terminal), strict=True):
            column[at].fill_(value)  # assigning would wait for a GPU
        self._drawable[at], self._age = terminal or not last, 0 if last else self._age + 1

    def sample(self, size: int) -> Windows:
        """Independent draws, with replacement."""
        if not self.ready:
            raise ValueError(f"sampling needs more than {self.reach} entries, and there are {self.count}")
        totals = self.priorities.cumsum(0)
        tickets = torch.randint(2**62, (size,), device=totals.device) % totals[-1]
        return self.windows(torch.searchsorted(totals, tickets, right=True))

    def windows(self, entries: Tensor) -> Windows:
        offsets = torch.arange(self.reach + 1, device=entries.device)[:, None]
        window = (entries + offsets) % self.capacity
        back = torch.arange(self.stack - 1, -1, -1, device=entries.device)
        stacks = ((window[..., None] - back) % self.capacity).where(back <= self.ages[window, None], -1)
        last, steps = self.last[window], window[: self.n_step]
        ends = last[: self.n_step].cumsum(0)
        counted = (ends - last[: self.n_step].long()) == 0  # up to and including the episode's last entry
        length = (ends == 0).sum(0)
        stopped = (self.terminal[steps] & counted).any(0)
        return Windows(
            entries,
            self.priorities[entries] / _UNIT,
            stacks[: self.lookahead + 1],
            self.actions[window[: self.lookahead]],
            last[: self.lookahead],
            (self.rewards[steps] * counted * self.discount ** offsets[: self.n_step]).sum(0),
            self.discount**length * ~stopped,
            stacks[length, torch.arange(len(entries), device=entries.device)],
        )

    def prioritise(self, entries: Tensor, priorities: Tensor) -> None:
        """For entries just drawn. New entries have priority 1. One that was drawn twice takes the larger value."""
        scaled = (priorities.nan_to_num(1.0).clamp(1 / _UNIT, 2**16) * _UNIT).long()
        self.priorities.scatter_reduce_(0, entries, scaled, "amax", include_self=False)
