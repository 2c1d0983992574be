"""Draws batches of transitions, and frames to serve as their negatives, on the training device."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrep.agents.cswm.config import Config
from pyrep.data.episodes import Episodes


class Batch(NamedTuple):
    frames: Tensor
    actions: Tensor | None
    next_frames: Tensor
    negative_frames: Tensor | None
    """None if negatives come from the batch itself."""
    shuffle: Tensor


class Sampler:
    """Goes through the transitions in a new order each epoch. A batch may span two epochs, so all have one size."""

    checkpointed = ("generator", "queue")

    def __init__(self, episodes: Episodes, config: Config, device: torch.device) -> None:
        def placed(array: object) -> Tensor:
            return torch.as_tensor(array, device=device)

        self.config, self.device = config, device
        self.generator = torch.Generator(device).manual_seed(config.seed)
        self.frames, self.lengths, self.first_frames = map(
            placed, (episodes.frames, episodes.lengths, episodes.first_frames)
        )
        self.actions = None if episodes.actions is None else placed(episodes.actions)
        self.episode_of = torch.repeat_interleave(self.lengths)
        self.size = min(config.batch_size, episodes.transitions)
        self.queue = self.episode_of[:0]
        self.ascending_lengths, self.by_length = self.lengths.sort()
        self._chosen = self.episode_of.new_empty(4, self.size)
        self._has_negatives = config.negatives not in ("shuffled", "all") and config.objective == "contrastive"

    def advance(self) -> None:
        """Chooses the next batch. An epoch's end changes shapes, so this part stays outside a CUDA graph."""
        if len(self.queue) < self.size:
            self.queue = torch.cat([self.queue, self._permutation(len(self.episode_of))])
        transitions, self.queue = self.queue[: self.size], self.queue[self.size :]
        episodes = self.episode_of[transitions]
        frames = transitions + episodes  # each earlier episode has one more frame than transitions
        anchors = frames + (self.config.anchor == "next")
        negatives = self._negatives_for(anchors, episodes) if self._has_negatives else anchors
        torch.stack([transitions, frames, negatives, self._permutation(self.size)], out=self._chosen)

    def batch(self) -> Batch:
        transitions, frames, negatives, shuffle = self._chosen
        return Batch(
            self.frames.index_select(0, frames),
            None if self.actions is None else self.actions[transitions],
            self.frames.index_select(0, frames + 1),
            self.frames.index_select(0, negatives) if self._has_negatives else None,
            shuffle,
        )

    def _negatives_for(self, anchors: Tensor, episodes: Tensor) -> Tensor:
        """Frame indices, after Biza, van der Pol and Kipf (2021)."""
        kind = self.config.negatives
        first, lengths = self.first_frames[episodes], self.lengths[episodes]
        times = anchors - first
        if kind == "time-aligned":
            too_short = torch.searchsorted(self.ascending_lengths, times)
            return self.first_frames[self.by_length[too_short + self._below(len(self.lengths) - too_short)]] + times
        same_episode = first + (times + 1 + self._below(lengths)) % (lengths + 1)
        if kind == "same-episode":
            return same_episode
        anywhere = self._below(torch.full_like(times, len(self.frames)))
        return same_episode.where(self._below(torch.full_like(times, 2)) == 0, anywhere)

    def _permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self.generator, device=self.device)

    def _below(self, limits: Tensor) -> Tensor:
        return torch.randint(2**62, limits.shape, generator=self.generator, device=self.device) % limits
