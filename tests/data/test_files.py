"""However the same episodes were saved, they load the same, or the error names the cause."""

import os
import subprocess
import sys
import tracemalloc

import gymnasium
import h5py
import numpy as np
import pytest

from pyrep import data
from pyrep.errors import InputError

random = np.random.default_rng(0)
LENGTHS = [3, 1, 5, 2, 4, 4, 3, 2, 5, 1, 2, 3]
FRAMES = [random.integers(0, 256, (n + 1, 20, 24, 3), np.uint8) for n in LENGTHS]
FRAMES[0][0] //= 200  # a frame so dark that, alone, it could be in 0..1
ACTIONS = [random.integers(0, 4, n) for n in LENGTHS]
cat = np.concatenate


def ragged(parts):
    array = np.empty(len(parts), object)
    array[:] = parts
    return array


def padded(parts):
    longest = max(map(len, parts))
    return np.stack([np.pad(p, [(0, longest - len(p))] + [(0, 0)] * (p.ndim - 1)) for p in parts])


def flags(counts, at):
    return cat([np.arange(n) == at % n for n in counts])


FULL = [n + 1 for n in LENGTHS]
ONE_PER_FRAME = [np.append(a, 0) for a in ACTIONS]
LAYOUTS = {
    "ragged": lambda f: {"obs": ragged(f), "actions": ragged(ACTIONS)},
    "numbered": lambda f: {f"{k}_{i}": v for i in range(len(f)) for k, v in (("obs", f[i]), ("action", ACTIONS[i]))},
    "lengths in steps": lambda f: {"frames": cat(f), "actions": cat(ACTIONS), "lengths": LENGTHS},
    "lengths in frames": lambda f: {"Images": cat(f), "Action": cat(ONE_PER_FRAME)[:, None], "episode_lengths": FULL},
    "padded": lambda f: {"observations": padded(f), "actions": padded(ACTIONS), "lengths": LENGTHS},
    "padded, in frames": lambda f: {"obs": padded(f), "actions": padded(ONE_PER_FRAME), "lengths": FULL},
    "dones per step": lambda f: {"obs": cat(f), "actions": cat(ACTIONS).astype(float), "dones": flags(LENGTHS, -1)},
    "terminated or truncated": lambda f: {
        "obs": cat(f),
        "actions": cat(ONE_PER_FRAME),
        "terminated": flags(FULL, -1) & (np.arange(sum(FULL)) < 20),
        "truncated": flags(FULL, -1) & (np.arange(sum(FULL)) >= 20),
    },
    "starts": lambda f: {"obs": cat(f), "actions": cat(ONE_PER_FRAME), "episode_starts": flags(FULL, 0)},
    "ids": lambda f: {"obs": cat(f), "actions": cat(ONE_PER_FRAME), "episode": np.repeat(np.arange(len(f)), FULL)},
    "pairs": lambda f: {"obs": cat([x[:-1] for x in f]), "next_obs": cat([x[1:] for x in f]), "action": cat(ACTIONS)},
}
PIXELS = {
    "uint8": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "0..1": lambda x: x.astype(np.float32) / 255,
    "0..1 in half precision": lambda x: (x / 255).astype(np.float16),
    "0..255": lambda x: x.transpose(0, 3, 1, 2).astype(np.float64),
    "big-endian integers": lambda x: x.astype(">i4"),
}


def saved(tmp_path, **arrays):
    np.savez_compressed(tmp_path / "episodes.npz", **arrays)
    return tmp_path / "episodes.npz"


def assert_clean(episodes, frames=FRAMES):
    assert episodes.lengths.tolist() == LENGTHS
    assert np.array_equal(episodes.frames, cat(frames))
    assert np.array_equal(episodes.actions, cat(ACTIONS))
    assert episodes.actions.dtype == np.int64


@pytest.mark.parametrize("pixels", PIXELS.values(), ids=PIXELS)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_npz(layout, pixels, tmp_path):
    assert_clean(data.load(saved(tmp_path, **layout([pixels(x) for x in FRAMES]))))


@pytest.mark.parametrize("form", [lambda x: x[..., 0], lambda x: x[:, None, ..., 0], lambda x: x[..., :1]])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_grey_npz(layout, form, tmp_path):
    assert_clean(data.load(saved(tmp_path, **layout([form(x) for x in FRAMES]))), [x[..., :1] for x in FRAMES])


@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, lambda x: x.astype(object)])
def test_equal_episodes_with_continuous_actions(store, tmp_path):
    frames, actions = np.stack(FRAMES[4:6]), random.normal(size=(2, 4, 3))
    episodes = data.load(saved(tmp_path, obs=store(frames), actions=actions))
    assert np.array_equal(episodes.frames, cat(frames))
    assert np.array_equal(episodes.actions, cat(actions).astype(np.float32))


def test_one_episode_without_actions(tmp_path):
    episodes = data.load(saved(tmp_path, frames=FRAMES[2]))
    assert (episodes.lengths.tolist(), episodes.actions) == ([5], None)


def write_authors(path, frames=FRAMES, actions=ACTIONS):
    with h5py.File(path, "w") as file:
        for index, (x, taken) in enumerate(zip(frames, actions, strict=True)):
            x = x.transpose(0, 3, 1, 2) / 255
            file.update({f"{index}/obs": x[:-1], f"{index}/next_obs": x[1:], f"{index}/action": taken})
    return path


def test_the_authors_layout(tmp_path):
    assert_clean(data.load(write_authors(tmp_path / "theirs.h5")))


def test_the_first_episodes_are_read_alone(tmp_path):
    data.save(data.collect("shapes", 300, 9), tmp_path / "many.h5")
    tracemalloc.start()
    few = data.load(tmp_path / "many.h5", episodes=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * few.frames.nbytes
    wanted = data.collect("shapes", 3, 9)
    for name in ("frames", "lengths", "actions", "positions"):
        assert np.array_equal(getattr(few, name), getattr(wanted, name))
    assert len(data.load(tmp_path / "many.h5", episodes=301)) == 300


def test_a_file_too_large_for_memory_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.attrs["pyrep_format"], file["lengths"] = 1, [10**10 - 1]
        file.create_dataset("frames", (10**10, 50, 50, 3), np.uint8, chunks=(9, 50, 50, 3))
    with pytest.raises(InputError, match="its frames"):
        data.load(tmp_path / "huge.h5")


def test_our_format_round_trips_and_never_overwrites(tmp_path):
    episodes, path = data.collect("shapes", 30, 10), tmp_path / "new" / "ours.h5"
    data.save(episodes, path)
    loaded = data.load(path)
    for field in ("frames", "lengths", "actions", "positions", "action_count", "world"):
        assert np.array_equal(getattr(loaded, field), getattr(episodes, field))
    assert path.stat().st_size < episodes.frames.nbytes / 10
    with pytest.raises(InputError, match="exists already"):
        data.save(episodes, path)
    assert list(path.parent.iterdir()) == [path]
    with h5py.File(path, "r+") as file:
        file.attrs["pyrep_format"] = 2
    with pytest.raises(InputError, match="format 2"):
        data.load(path)


@pytest.mark.parametrize("kind", ["ours", "authors", "npz"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_truncated_files(kind, share, tmp_path):
    path = saved(tmp_path, **LAYOUTS["ragged"](FRAMES)) if kind == "npz" else tmp_path / "file.h5"
    if kind != "npz":
        write_authors(path) if kind == "authors" else data.save(data.collect("shapes", 3, 3), path)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(InputError, match="truncated"):
        data.load(path)


class Hostile:
    def __reduce__(self):
        return print, ("ran",)


X, A = FRAMES[2], ACTIONS[2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X}, "it has arr_0, but no frames"),
        ({"obs": X, "images": X}, "both obs and images"),
        ({"obs": np.where(X == 7, np.nan, X)}, "NaN"),
        ({"obs": X / 127.5 - 1}, "from -1 to 1"),
        ({"obs": X / 200}, "neither 0..1 nor 0..255"),
        ({"obs": X[:, 0, 0]}, "must be images"),
        ({"obs": X[:1]}, "no transitions"),
        ({"obs": np.zeros((2, 4, 20, 20), np.uint8)}, "grey episodes of 4 steps, or images with 4 channels"),
        ({"obs": np.zeros((2, 2, 20, 20, 20), np.uint8)}, "neither end looks like channels"),
        ({"obs": X, "actions": A[:3]}, r"6 frames in 1 episodes, but actions of shape \[3\]"),
        ({"obs": X, "actions": [0, 1, -1, 2, 3]}, "action -1, at step 2 of episode 0, is out of range"),
        ({"obs": X, "actions": [0, 1, np.nan, 2, 3]}, "action 2 is NaN"),
        ({"obs": X, "actions": list("abcde")}, "must be numbers"),
        ({"obs": X, "lengths": [2, 1]}, "cover 3 steps in 2 episodes, but there are 6 frames"),
        ({"obs": X[None], "lengths": [3]}, "not clear whether lengths count frames or actions"),
        ({"obs": ragged([X, X[:, :19]])}, "earlier ones are"),
        ({"obs": ragged([Hostile()])}, "pickled builtins.print"),
    ],
)
def test_bad_files_name_the_cause(arrays, message, tmp_path):
    with pytest.raises(InputError, match=f"episodes.npz.*{message}"):
        data.load(saved(tmp_path, **arrays))


@pytest.mark.parametrize("kind", ["authors", "npz"])
def test_memory_follows_the_uint8_size(kind, tmp_path):
    frames = np.zeros((150, 101, 50, 50, 3), np.uint8) + np.arange(101, dtype=np.uint8)[:, None, None, None]
    path = tmp_path / "big.npz"
    write_authors(path, frames, np.zeros((150, 100), int)) if kind == "authors" else np.savez(
        path, obs=frames / np.float32(255)
    )
    script = """
import sys
from pyrep import data
def peak(): return int(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
before = peak(); data.load(sys.argv[1]); print(1024 * (peak() - before))
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, path]))
    path.unlink()
    assert grown < 1.25 * frames.nbytes + 50e6


@pytest.mark.parametrize(("episodes", "steps", "held"), [(30, 25, [10, 10, 5] * 3), (1, 250, [10, 10, 5])])
def test_holding_out_shares_no_transition(episodes, steps, held):
    whole = data.collect("shapes", episodes, steps)
    training, rest = whole.hold_out(0.1, 10)
    assert rest.lengths.tolist() == held
    assert np.array_equal(cat([training.actions, rest.actions]), whole.actions)
    assert np.array_equal(rest.frames[-6:], whole.frames[-6:])


class Dimmer(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict({"camera": gymnasium.spaces.Box(0, 1, (1, 12, 12))})
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.left = 4
        return {"camera": np.ones((1, 12, 12))}, {}

    def step(self, action):
        self.left -= 1
        return {"camera": np.full((1, 12, 12), self.left / 5)}, 0, self.left == 0, False, {}


def test_collecting_from_gymnasium():
    episodes = data.collect(Dimmer(), 2, 10)
    assert (episodes.lengths.tolist(), episodes.actions.shape) == ([4, 4], (8, 2))
    assert episodes.frames[:5, 0, 0, 0].tolist() == [255, 153, 102, 51, 0]
    game, again = (data.collect("ALE/Breakout-v5", 2, 5, image_size=40) for _ in range(2))
    assert (game.frames.shape, game.action_count) == ((12, 40, 40, 3), 4)
    assert np.array_equal(game.frames, again.frames)
