"""The Atari 100k protocol, against a bare emulator."""

import cv2
import numpy as np
import pytest

from pyrep.agents.mpr.playing import pushed
from pyrep.agents.mpr.scores import published_scores
from pyrep.envs.ale import emulator_for, find_game, games
from pyrep.envs.games import AtariGame, make_game
from pyrep.errors import InputError

FIRE = 1


def atari(name, *, training=True, max_steps=27_000, seed=0):
    return AtariGame(name, seed, side=84, max_steps=max_steps, training=training)


def small(image):
    return cv2.resize(image, (84, 84), interpolation=cv2.INTER_LINEAR)[..., None]


def test_a_step_is_four_frames_pooled_and_never_sticky():
    game, bare = atari("space_invaders"), emulator_for("space_invaders")
    first = game.reset()
    bare.restoreState(game.emulator.cloneState())
    assert np.array_equal(first, small(game.emulator.getScreenGrayscale()))
    total = 0
    for action in np.random.default_rng(0).integers(game.actions, size=120):
        rewards, screens = zip(
            *[(bare.act(game.buttons[action]), bare.getScreenGrayscale()) for _ in range(4)], strict=True
        )
        step = game.step(action)
        assert np.array_equal(step.frame, small(np.maximum(*screens[2:])))
        assert step.reward == sum(rewards)
        total += step.reward
    assert total >= 5  # not clipped
    assert game.emulator.getFloat("repeat_action_probability") == 0


def test_a_reset_takes_2_to_31_idle_frames():
    game, counts = atari("breakout"), set()
    for _ in range(200):
        game.reset()
        counts.add(game.emulator.getEpisodeFrameNumber())
    assert counts == set(range(2, 32))


@pytest.mark.parametrize("training", [True, False])
def test_a_lost_life_ends_an_episode_only_in_training_and_never_the_game(training):
    game, endings = atari("breakout", training=training), []
    game.reset()
    while not endings or not endings[-1][2]:
        lives, frames = game.emulator.lives(), game.emulator.getEpisodeFrameNumber()
        step = game.step(FIRE)
        if game.emulator.lives() == lives:
            assert not step.terminal
            continue
        endings.append((game.emulator.lives(), step.terminal, step.over))
        if not step.over:
            assert game.emulator.getEpisodeFrameNumber() == frames + 5
        if training and not step.over:
            assert np.array_equal(step.frame, small(game.emulator.getScreenGrayscale()))
    assert endings == [
        (4, training, False),
        (3, training, False),
        (2, training, False),
        (1, training, False),
        (0, True, True),
    ]


def test_the_cap_is_terminal_and_nothing_presses_fire():
    game = atari("breakout", max_steps=300)
    game.reset()
    assert [game.step(0)[2:] for _ in range(300)] == [(False, False)] * 299 + [(True, True)]
    assert game.emulator.lives() == 5


def test_the_stack_starts_black_and_keeps_the_oldest_first():
    stack, seen = None, []
    for value in range(1, 6):
        stack = pushed(stack, np.full((1, 1, 1), value, np.uint8), 4)
        seen.append(stack.ravel().tolist())
    assert (seen[0], seen[2], seen[4]) == ([0, 0, 0, 1], [0, 1, 2, 3], [2, 3, 4, 5])


@pytest.mark.parametrize("name", ["MsPacman", "ms_pacman", "ALE/MsPacman-v5", "Ms. Pac-Man", "MsPacmanNoFrameskip-v4"])
def test_names_as_people_type_them(name):
    assert find_game(name) == "ms_pacman"


def test_all_26_games_are_there_and_others_are_explained():
    assert len(set(published_scores()) & set(games())) == 26
    for name, message in {
        "Brekout": "Did you mean 'breakout'",
        "combat": "cannot run it",
        "Nothing-v9": "not an Atari game",
    }.items():
        with pytest.raises(InputError, match=message):
            make_game(name, 0, side=84, max_steps=1, training=True)
