import numpy as np
import pytest
import torch

from pyrep.data.frame_replay import FrameReplay

STACK, N_STEP, LOOKAHEAD, DISCOUNT = 4, 3, 5, 0.5


def new_replay(capacity):
    options = {"stack": STACK, "n_step": N_STEP, "lookahead": LOOKAHEAD, "discount": DISCOUNT}
    return FrameReplay(capacity, (1, 1, 1), **options, device=torch.device("cpu"))


def frame(number):
    return np.full((1, 1, 1), number, np.uint8)


def naive_window(episode, t):
    """From a whole episode, in which each frame is its own number and 0 is black."""
    frames, actions, rewards, terminal = episode

    def stack(at):
        return ([0] * STACK + frames[: at + 1])[-STACK:]

    steps = min(N_STEP, len(rewards) - t)
    bootstraps = t + steps < len(frames)
    assert bootstraps or terminal
    return {
        "stacks": [stack(at) for at in range(t, min(t + LOOKAHEAD + 1, len(frames)))],
        "actions": actions[t : t + LOOKAHEAD],
        "return": sum(DISCOUNT**i * rewards[t + i] for i in range(steps)),
        "discount": DISCOUNT**steps * bootstraps,
        "bootstrap": stack(t + steps) if bootstraps else None,
    }


@pytest.mark.parametrize("capacity", [23, 300])
def test_matches_a_naive_buffer_at_episode_ends_and_after_wrapping(capacity):
    random, replay, origins, number, drawn = np.random.default_rng(0), new_replay(capacity), {}, 0, set()
    while number < 230:
        length, terminal = int(random.integers(1, 13)), random.random() < 0.6
        frames = list(range(number + 1, number + length + 1 + (not terminal)))
        episode = frames, random.integers(9, size=length).tolist(), random.integers(-1, 2, length).tolist(), terminal
        number = frames[-1]
        for t in range(length):
            origins[frames[t]] = episode, t
            replay.add(frame(frames[t]), episode[1][t], episode[2][t], terminal and t == length - 1)
        if not terminal:
            replay.truncate(frame(number))
        if not replay.ready:
            continue
        batch = replay.sample(64)
        stacks, bootstraps = (
            replay.frames.flatten()[s].where(s >= 0, 0) for s in (batch.stacks, batch.bootstrap_stacks)
        )
        for b, start in enumerate(stacks[0, :, -1].tolist()):
            drawn.add(start)
            expected = naive_window(*origins[start])
            valid = 1 + int((batch.ended[:, b].cumsum(0) == 0).sum())
            assert stacks[:valid, b].tolist() == expected["stacks"]
            assert batch.actions[: len(expected["actions"]), b].tolist() == expected["actions"]
            assert (batch.returns[b], batch.discounts[b]) == (expected["return"], expected["discount"])
            assert expected["bootstrap"] in (None, bootstraps[b].tolist())
    assert len(drawn) > 0.85 * len(origins)


def test_draws_follow_priorities_and_never_land_on_an_unfilled_entry():
    replay = new_replay(1000)
    for number in range(LOOKAHEAD + 4):
        if not replay.ready:
            with pytest.raises(ValueError, match="sampling needs"):
                replay.sample(1)
        replay.add(frame(number), 0, 0, False)
    replay.prioritise(torch.tensor([0, 1, 1, 2]), torch.tensor([4, 0.5, 3, 0]))
    shares = replay.sample(100_000).entries.bincount() / 100_000
    assert shares.tolist() == pytest.approx([4 / 8, 3 / 8, 0, 1 / 8], abs=0.006)


@pytest.mark.parametrize("n_step", [1, N_STEP, LOOKAHEAD, 8])
def test_no_window_depends_on_what_ends_the_newest_entry(n_step):
    """So MPR may update while the game takes that step."""
    options = {"stack": STACK, "n_step": n_step, "lookahead": LOOKAHEAD, "discount": DISCOUNT}
    replay = FrameReplay(30, (1, 1, 1), **options, device=torch.device("cpu"))
    for number in range(100):
        replay.begin(frame(number))
        entries = replay.priorities.nonzero()[:, 0]
        before = replay.windows(entries)
        replay.end(1 + number, 1.0 + number, number % 7 == 0)
        torch.testing.assert_close(replay.windows(entries), before, rtol=0, atol=0)
    assert len(entries) == 30 - replay.reach - (STACK - 1)
