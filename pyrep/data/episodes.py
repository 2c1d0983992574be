"""Episodes in memory, with each frame stored once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pyrep.errors import InputError

Array = NDArray[Any]


@dataclass(frozen=True)
class Episodes:
    """An episode of length T has T actions and T + 1 frames. Episodes lie end to end in each array."""

    frames: Array
    """uint8 [frames, H, W, C]."""
    lengths: Array
    """int64 [episodes]."""
    actions: Array | None = None
    """int64 [transitions], or float32 [transitions, A] if continuous."""
    action_count: int | None = None
    """How many discrete actions there are, if that is known and not just inferred."""
    positions: Array | None = None
    """float32 [frames, objects, 2], where the true positions are known."""
    world: str | None = None
    """The environment that made them."""

    def __post_init__(self) -> None:
        if self.frames.dtype != np.uint8 or self.frames.ndim != 4:
            raise InputError(f"frames must be uint8 [N, H, W, C], not {self.frames.dtype} {list(self.frames.shape)}")
        if not len(self.lengths) or self.lengths.min() < 1:
            raise InputError("there must be at least one episode, and each needs two frames or more")
        if len(self.frames) != self.transitions + len(self):
            raise InputError(
                f"the episodes' lengths call for {self.transitions + len(self)} frames, not {len(self.frames)}"
            )
        if self.positions is not None and (
            len(self.positions) != len(self.frames) or not np.isfinite(self.positions).all()
        ):
            raise InputError("positions must be finite, with one row for each frame")
        if self.actions is None:
            return
        if len(self.actions) != self.transitions:
            raise InputError(f"there are {self.transitions} transitions, but {len(self.actions)} actions")
        if not np.isfinite(self.actions).all():
            raise InputError(f"action {np.argwhere(~np.isfinite(self.actions))[0, 0]} is NaN or infinite")
        if self.discrete:
            self.check_actions_below(self.action_count)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def transitions(self) -> int:
        return int(self.lengths.sum())

    @property
    def discrete(self) -> bool:
        return self.actions is not None and self.actions.ndim == 1

    @cached_property
    def first_actions(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def first_frames(self) -> Array:
        return self.first_actions + np.arange(len(self))

    def check_actions_below(self, count: int | None) -> None:
        assert self.actions is not None
        wrong = np.flatnonzero((self.actions < 0) | (self.actions >= (count or np.inf)))
        if len(wrong):
            episode = np.searchsorted(self.first_actions, wrong[0], "right") - 1
            raise InputError(
                f"action {self.actions[wrong[0]]}, "
                f"at step {wrong[0] - self.first_actions[episode]} of episode {episode}, "
                f"is out of range: actions run from 0{f' to {count - 1}' if count else ' up'}"
            )

    def spans(self, episodes: Array, offsets: Array, lengths: Array) -> Self:
        """A copy with one episode for each span: `lengths` transitions, from `offsets` within `episodes`."""

        def gather(array: Array | None, firsts: Array, counts: Array) -> Any:
            shifts = firsts[episodes] + offsets - (np.cumsum(counts) - counts)
            return None if array is None else array[np.repeat(shifts, counts) + np.arange(counts.sum())]

        frames, positions = (gather(array, self.first_frames, lengths + 1) for array in (self.frames, self.positions))
        actions = gather(self.actions, self.first_actions, lengths)
        return replace(self, frames=frames, lengths=lengths, actions=actions, positions=positions)

    def head(self, transitions: int) -> Self:
        """A view of the first transitions."""
        lengths = np.minimum(self.lengths, transitions - self.first_actions)[self.first_actions < transitions]
        frames, actions, positions = (
            None if array is None else array[: transitions + extra]
            for array, extra in ((self.frames, len(lengths)), (self.actions, 0), (self.positions, len(lengths)))
        )
        assert frames is not None
        return replace(self, frames=frames, lengths=lengths, actions=actions, positions=positions)

    def first(self, count: int | None) -> Self:
        """A view of the first episodes, or of all."""
        return self if count is None or count >= len(self) else self.head(int(self.lengths[:count].sum()))

    def hold_out(self, fraction: float, piece: int) -> tuple[Self, Self]:
        """Splits off the last transitions, cut into episodes of `piece` steps so that long ones count for more."""
        cut = self.transitions - max(1, int(fraction * self.transitions))
        if cut < 1:
            raise InputError("one transition is too few to both train and evaluate on")
        if len(self) * fraction >= 1:  # enough episodes to keep each on one side
            cut = int(self.first_actions[max(1, int(np.searchsorted(self.first_actions, cut, "right")) - 1)])
        skipped = np.clip(cut - self.first_actions, 0, self.lengths)
        spans = [
            (episode, offset, min(piece, self.lengths[episode] - offset))
            for episode in np.flatnonzero(skipped < self.lengths)
            for offset in range(skipped[episode], self.lengths[episode], piece)
        ]
        return self.head(cut), self.spans(*np.array(spans).T)
