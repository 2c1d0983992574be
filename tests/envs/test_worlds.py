import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image
from scipy.ndimage import gaussian_filter

from pyrep import data
from pyrep.envs import cubes
from pyrep.envs.balls import BallsWorld
from pyrep.envs.grid import GridWorld
from pyrep.errors import InputError


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"size": 6, "objects": 2}, {"size": 8, "objects": 4}])
@pytest.mark.parametrize("name", ["Shapes", "Cubes", "Balls"])
def test_gymnasium_checker(name, options):
    env = gymnasium.make(f"pyrep.envs:pyrep/{name}-v0", **options)
    check_env(env.unwrapped)
    frame, info = env.reset(seed=0)
    assert frame.shape[:2] == (10 * options.get("size", 5),) * 2
    assert len(info["positions"]) == options.get("objects", 3 if name == "Balls" else 5)
    with pytest.raises(InputError, match="action must be"):
        env.step(env.action_space.n)


@pytest.mark.parametrize(
    ("seed", "start", "actions", "end"),
    [
        (1, "34 01 30 44 12", [5, 11, 12, 8, 9, 11, 5, 15, 0, 16], "24 03 20 43 02"),
        (2, "00 32 30 21 44", [8, 15, 13, 8, 11, 18, 11, 8, 7, 2], "00 31 10 22 44"),
        (3, "20 13 00 03 23", [10, 3, 8, 0, 19, 10, 11, 9, 10, 6], "10 23 11 03 22"),
        (4, "21 00 24 10 42", [14, 5, 1, 8, 8, 18, 9, 7, 13, 8], "22 00 04 21 42"),
    ],
)
def test_the_papers_first_episodes(seed, start, actions, end):
    states, taken = GridWorld().play(2, 10, seed)
    assert [" ".join(f"{r}{c}" for r, c in states[0, t]) for t in (0, 10)] == [start, end]
    assert taken[0].tolist() == actions


def test_the_papers_evaluation_set_has_its_known_duplicates():
    states, _ = GridWorld().play(10_000, 10, 2)
    assert [10_000 - len(np.unique(states[:, t], axis=0)) for t in (1, 5, 10)] == [5, 5, 7]


def test_shapes_pixels():
    frame = GridWorld().render(np.array([[[0, 0], [0, 1], [0, 2], [4, 3], [2, 4]]]))[0]
    rows = ["".join("#" if pixel.any() else "." for pixel in row) for row in frame[:10, :21]]
    assert rows == [
        "....................#",
        "...#####.......#....#",
        "..#######.....##....#",
        ".#########....###...#",
        ".#########...####...#",
        ".#########...#####..#",
        ".#########..######..#",
        ".#########..#######.#",
        "..#######..########.#",
        "...#####...##########",
    ]
    assert frame[45, 35].tolist() == [152, 78, 163]
    assert frame.any(-1).sum() == 2 * 69 + 2 * 45 + 100


def test_cubes_equal_painting_back_to_front_and_resizing():
    cells = np.array([[2, 2], [2, 3], [1, 3], [3, 1], [0, 4]])  # several hide each other
    renderer = cubes.CubesRenderer(5, 5)
    low, high = -1 / 48, 49 / 48
    floor, outline = cubes._draw(
        cubes._project(np.array([[[low, low, low], [high, low, low], [high, high, low], [low, high, low]]])),
        cubes._PIXELS,
    )
    canvas = np.repeat((np.where(floor, 128, 255) * (1 - outline / 2))[:, None], 3, 1)
    for index in np.argsort(cells[:, 0] - cells[:, 1]):
        inside, outline = cubes._draw(
            cubes._project((cubes._VISIBLE_FACES + np.append(cells[index] + 0.25, 0)) / [5.5, 5.5, 5]), cubes._PIXELS
        )
        covered = inside | (outline >= 0.5)
        canvas[covered] = (1 - outline[covered, None]) * renderer.colours[index]
    expected = Image.fromarray(canvas.round().astype(np.uint8).reshape(240, 490, 3)).resize(
        (50, 50), Image.Resampling.LANCZOS
    )
    gaps = np.abs(renderer(cells[None])[0].astype(int) - expected)
    assert gaps.mean() < 0.5
    assert gaps.max() < 20  # Pillow clips overshoot between its two passes


def test_balls_follow_newton_from_the_papers_draws():
    random, (path,) = np.random.RandomState(1), BallsWorld().play(1, 10, np.random.RandomState(1))
    while True:
        u, spin, drift = random.random_sample(6), 2 * random.randint(2) - 1, random.random_sample(2) - 0.5
        angles = 2 * np.pi * (u[2] + np.arange(3) / 3) + [0, (u[3] - 0.5) / 2, (u[4] - 0.5) / 2]
        z = 25 + 25j + 12.5 * (0.75 + u[5] / 2) * np.exp(1j * angles)
        v, history = 0.5 * np.exp(1j * (angles + spin * np.pi / 2)) + complex(*drift), [z]
        for _ in range(120):
            v = v - 0.2 * 9.8 * np.array([sum((a - b) / abs(a - b) ** 3 for b in z if b != a) for a in z])
            history.append(z := z + 0.2 * v)
        xy = np.array(history).view(float).reshape(-1, 3, 2)
        if xy.min() > 3 and xy.max() < 47 and np.abs(history - np.roll(history, 1, 1)).min() > 4:
            break
    np.testing.assert_allclose(path, xy[:120:10])


def test_balls_pixels():
    points = np.array([[3.21, 46.5], [25.07, 20.99], [27.5, 23.33]])
    frames = BallsWorld().render(np.stack([points, points[::-1]])[None])[0, 0]
    rows, columns = np.mgrid[:500, :500]
    for body, (x, y) in enumerate((10 * points).astype(int)):
        blurred = gaussian_filter(((rows - y) ** 2 + (columns - x) ** 2 < 900).astype(float), 4.5, mode="mirror")
        expected = 255 * blurred.reshape(50, 10, 50, 10)[:, 4:6, :, 4:6].mean((1, 3))
        assert np.abs(frames[..., 2 - body] - np.floor(expected)).max() <= 1
        assert np.array_equal(frames[..., 3 + body], frames[..., 2 - body])


@pytest.mark.parametrize("game", ["pong", "space_invaders"])
def test_atari_clips(game):
    episodes, again = (data.collect(game, 2, 10, seed=3) for _ in range(2))
    assert episodes.frames.shape == (22, 50, 50, 6)
    assert np.array_equal(episodes.frames, again.frames)
    assert np.array_equal(episodes.frames[1:11, ..., 3:], episodes.frames[:10, ..., :3])  # the newer frame is first
    assert not np.array_equal(episodes.frames[0], episodes.frames[10])
    assert set(episodes.actions) <= set(range(6))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("shapes", {"objects": 26}, "1 to 25 objects"),
        ("cubes", {"size": 99}, "size must be from 2 to 12"),
        ("balls", {"size": 3, "objects": 8}, "never last"),
        ("pong", {"objects": 2}, "not for pong"),
        ("shape", {}, "built-in worlds are shapes"),
        ("shapes", {"episodes": 10**9}, "GB of memory"),
    ],
)
def test_impossible_worlds(env, options, message):
    with pytest.raises(InputError, match=message):
        data.collect(env, **{"episodes": 1, "steps": 10} | options)
