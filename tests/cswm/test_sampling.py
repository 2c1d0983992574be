from collections import Counter

import numpy as np
import pytest
import torch

from pyrep.agents import cswm
from pyrep.agents.cswm.sampling import Sampler
from pyrep.data import Episodes

LENGTHS = [4, 1, 2, 4]
# Each frame holds its episode and its time, and each action those of the frame that it is taken at.
FRAMES = np.array([[[[e, t]]] for e, n in enumerate(LENGTHS) for t in range(n + 1)], np.uint8)
EPISODES = Episodes(FRAMES, np.array(LENGTHS), np.array([10 * e + t for e, n in enumerate(LENGTHS) for t in range(n)]))


def draws(count, **settings):
    sampler = Sampler(EPISODES, cswm.configure(batch_size=4, **settings), torch.device("cpu"))
    parts = zip(*(sampler.advance() or sampler.batch()[:4] for _ in range(count)), strict=True)
    return [None if part[0] is None else torch.cat(part).squeeze().long() for part in parts]


def test_each_epoch_has_every_transition_once():
    frames, actions, next_frames, _ = draws(11)
    assert torch.equal(actions, frames @ torch.tensor([10, 1]))
    assert torch.equal(next_frames, frames + torch.tensor([0, 1]))
    assert all(sorted(epoch) == EPISODES.actions.tolist() for epoch in actions.view(4, 11).tolist())
    assert actions[:11].tolist() != actions[11:22].tolist()


@pytest.mark.parametrize("anchor", ["next", "current"])
def test_time_aligned_negatives(anchor):
    frames, _, next_frames, negatives = draws(500, negatives="time-aligned", anchor=anchor)
    times = (next_frames if anchor == "next" else frames)[:, 1]
    assert torch.equal(negatives[:, 1], times)
    counts = Counter(negatives[times == 2, 0].tolist())
    assert counts.keys() == {0, 2, 3}
    assert min(counts.values()) > 0.7 * max(counts.values())


def test_same_episode_and_mixed_negatives():
    _, _, anchors, negatives = draws(500, negatives="same-episode")
    assert torch.equal(negatives[:, 0], anchors[:, 0])
    assert (negatives[:, 1] != anchors[:, 1]).all()
    assert len(negatives.unique(dim=0)) == len(FRAMES) - 1  # an episode of one step has only one choice
    _, _, anchors, negatives = draws(500, negatives="mixed")
    by_chance = sum(n * (n + 1) for n in LENGTHS) / (11 * 15)
    assert (negatives[:, 0] == anchors[:, 0]).float().mean() == pytest.approx(0.5 + by_chance / 2, abs=0.04)
