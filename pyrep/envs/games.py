"""Games with frames and discrete actions: Atari under the 100k protocol, or any Gymnasium environment."""

import difflib
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from pyrep.envs.ale import emulator_for, find_game, games
from pyrep.envs.external import FrameReader, make_with_images
from pyrep.errors import InputError
from pyrep.extras import from_extra
from pyrep.pixels import Array


class Step(NamedTuple):
    frame: Array
    """uint8 [H, W, C]."""
    reward: float
    terminal: bool
    """No later reward counts. If the game is not over, as after a lost life, `frame` starts a new episode."""
    over: bool
    """The game needs a reset. If this is not terminal too, it was only cut short."""


class Game(Protocol):
    actions: int

    def reset(self) -> Array: ...
    def step(self, action: int) -> Step: ...
    def screen(self) -> Array: ...


class AtariGame:
    """The protocol of SPR's experiments. docs/mpr.md states it in full."""

    checkpointed = ("random", "lives", "steps", "machine")

    def __init__(self, game: str, seed: Any, *, side: int, max_steps: int, training: bool) -> None:
        self.emulator, self._cv2 = emulator_for(game), from_extra("atari", "cv2")
        self.buttons = self.emulator.getMinimalActionSet()
        self.actions, self.side, self.max_steps, self.training = len(self.buttons), side, max_steps, training
        self.random = np.random.default_rng(seed)

    @property
    def machine(self) -> Array:
        return np.frombuffer(self.emulator.cloneState(include_rng=True).serialize(), np.uint8)

    @machine.setter
    def machine(self, state: Array) -> None:
        self.emulator.restoreState(from_extra("atari", "ale_py").ALEState(state.tobytes()))

    def reset(self) -> Array:
        while True:
            self.emulator.reset_game()
            self.emulator.act(0)
            self.lives, self.steps = self.emulator.lives(), 0
            for _ in range(self.random.integers(1, 31)):
                self.emulator.act(0)
            if not self._lost_life():
                return self._shrunk(self.emulator.getScreenGrayscale())

    def step(self, action: int) -> Step:
        act, screen, button = self.emulator.act, self.emulator.getScreenGrayscale, self.buttons[action]
        reward = act(button) + act(button) + act(button)
        third = screen()
        reward += act(button)
        image, lost_life = np.maximum(third, screen()), self._lost_life()
        if lost_life:
            act(0)
            self.lives = self.emulator.lives()
        self.steps += 1
        over = self.emulator.game_over() or self.steps >= self.max_steps
        restart = lost_life and self.training
        return Step(self._shrunk(screen() if restart else image), float(reward), over or restart, over)

    def screen(self) -> Array:
        return self.emulator.getScreenRGB()

    def _lost_life(self) -> bool:
        return 0 < self.emulator.lives() < self.lives

    def _shrunk(self, image: Array) -> Array:
        return self._cv2.resize(image, (self.side, self.side), interpolation=self._cv2.INTER_LINEAR)[..., None]


class GymGame:
    """Gymnasium cannot save an environment, so a resumed run plays its last episode again from that episode's seed."""

    checkpointed = ("random", "episode_seed", "taken")

    def __init__(self, env: gymnasium.Env[Any, Any], seed: Any, *, side: int, max_steps: int) -> None:
        if not isinstance(env.action_space, gymnasium.spaces.Discrete):
            raise InputError(f"the agent needs discrete actions, not {env.action_space}")
        self.env, self.read, self.max_steps = env, FrameReader(env, side), max_steps
        self.actions, self.first_action = int(env.action_space.n), int(env.action_space.start)
        self.random = np.random.default_rng(seed)

    def reset(self) -> Array:
        self.episode_seed = int(self.random.integers(2**31))
        return self._restart()

    def _restart(self) -> Array:
        self.taken: list[int] = []
        self.frame = self.read(self.env.reset(seed=self.episode_seed)[0])
        return self.frame

    def restored(self) -> None:
        taken = self.taken
        self._restart()
        for action in taken:
            if self.step(action).over:  # only if the seed does not decide everything
                self._restart()
                break

    def step(self, action: int) -> Step:
        observation, reward, terminated, truncated, _ = self.env.step(self.first_action + action)
        self.taken.append(action)
        self.frame = self.read(observation)
        return Step(
            self.frame,
            float(reward),
            bool(terminated),
            bool(terminated or truncated or len(self.taken) >= self.max_steps),
        )

    def screen(self) -> Array:
        return self.frame[..., -3:] if self.frame.shape[2] >= 3 else self.frame[..., -1:].repeat(3, 2)


def atari_name(name: str) -> str | None:
    """The ROM id, or None for an id that Gymnasium knows or can import, and that is not one of ale-py's."""
    spec = gymnasium.registry.get(name)
    if ":" in name or (spec is not None and not str(spec.entry_point).startswith("ale_py")):
        return None
    return find_game(name)


def make_game(name: str, seed: Any, *, side: int, max_steps: int, training: bool) -> Game:
    if game := atari_name(name):
        return AtariGame(game, seed, side=side, max_steps=max_steps, training=training)
    close = (
        []
        if ":" in name or name in gymnasium.registry
        else difflib.get_close_matches(name.lower().removeprefix("ale/"), games(), 1)
    )
    if close:
        raise InputError(f"unknown game {name!r}. Did you mean {close[0]!r}?")
    return GymGame(make_with_images(name, "It is not an Atari game either."), seed, side=side, max_steps=max_steps)
