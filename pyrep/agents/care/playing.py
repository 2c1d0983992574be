"""Episodes in every task at once: for training, and for evaluation."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from pyrep.envs.pool import Command, ControlTask, Pool, Step
from pyrep.errors import InputError
from pyrep.pixels import Array

# Evaluation seeds its episodes from zero upwards.
_TRAINING_SEEDS = 2**20, 2**31
_STATES_KEPT = 256


class Episodes:
    """The training tasks' running episodes. Each can be played again from its seed and its actions."""

    checkpointed = ("random", "seeds", "taken")

    def __init__(self, pool: Pool, count: int, max_steps: int, seed: int, repeat: int = 1) -> None:
        self.pool, self.max_steps, self.random = pool, max_steps, np.random.default_rng(seed)
        self.repeat = repeat
        self.states = np.zeros((count, pool.state_size), np.float32)
        self.seeds, self.returns = [0] * count, np.zeros(count)
        self.taken: list[list[list[float]]] = [[] for _ in range(count)]
        self._restart(range(count))

    def begin(self, actions: Array) -> None:
        for taken, action in zip(self.taken, actions.tolist(), strict=True):
            taken.append(action)
        self.pool.send({task: self._command(task, len(taken) - 1) for task, taken in enumerate(self.taken)})

    def end(self) -> tuple[list[Step], list[float]]:
        """What followed, with each episode's true last state, and the returns of those that ended."""
        steps = self.pool.receive()
        most = self.max_steps / self.repeat
        over = [task for task, step in steps.items() if self._note(task, step) or len(self.taken[task]) >= most]
        returns = self.returns[over].tolist()
        self._restart(over)
        return list(steps.values()), returns

    def restored(self) -> None:
        """Brings the environments back to where they were, after a resume or an evaluation."""
        self._reset(range(len(self.seeds)))
        astray: list[int] = []  # they ended early, so their seeds do not decide everything
        for time in range(max(map(len, self.taken))):
            behind = [task for task, taken in enumerate(self.taken) if time < len(taken) and task not in astray]
            steps = self.pool.run({task: self._command(task, time) for task in behind})
            astray += [task for task, step in steps.items() if self._note(task, step)]
        self._restart(astray)

    def _command(self, task: int, time: int) -> Command:
        count = min(self.repeat, self.max_steps - time * self.repeat)
        return "hold", (np.array(self.taken[task][time], np.float32), count)

    def _note(self, task: int, step: Step) -> bool:
        self.states[task] = step.state
        self.returns[task] += step.reward
        return step.terminated or step.truncated

    def _restart(self, tasks: Sequence[int]) -> None:
        for task in tasks:
            self.seeds[task], self.taken[task] = int(self.random.integers(*_TRAINING_SEEDS)), []
        if tasks:
            self._reset(tasks)

    def _reset(self, tasks: Sequence[int]) -> None:
        for task, state in self.pool.run({task: ("reset", self.seeds[task]) for task in tasks}).items():
            self.states[task], self.returns[task] = state, 0


class Trial(NamedTuple):
    """How many episodes a task is evaluated on, and whether one may end at its first success."""

    episodes: int
    until_success: bool


class Played(NamedTuple):
    successes: list[bool | None]
    returns: list[float]
    states: list[Array]
    """A few from each of the first episodes."""


def play(
    act: Callable[[Array], Array],
    pool: Pool,
    trials: Sequence[Trial],
    max_steps: int,
    pause: Callable[[], None] | None = None,
) -> list[Played]:
    """Episode n of each task has seed n. `act` maps every task's state to its action."""
    played = [Played([], [], []) for _ in trials]
    states, times = np.zeros((len(trials), pool.state_size), np.float32), [0] * len(trials)
    starting, running = [task for task, trial in enumerate(trials) if trial.episodes], set()  # type: ignore[var-annotated]
    while starting or running:
        if pause:
            pause()
        if starting:
            for task, state in pool.run({task: ("reset", len(played[task].returns)) for task in starting}).items():
                states[task], times[task] = state, 0
                played[task].successes.append(None)
                played[task].returns.append(0.0)
        running, starting, actions = running | {*starting}, [], act(states)
        for task, step in pool.run({task: ("step", actions[task]) for task in running}).items():
            successes, returns, seen = played[task]
            if times[task] % 10 == 0 and len(seen) < _STATES_KEPT:
                seen.append(step.state)
            states[task], times[task] = step.state, times[task] + 1
            returns[-1] += step.reward
            successes[-1] = successes[-1] if step.success is None else successes[-1] or step.success
            solved = step.success and trials[task].until_success
            if solved or step.terminated or step.truncated or times[task] >= max_steps:
                running.remove(task)
                starting += [task] * (len(returns) < trials[task].episodes)
    return played


def film(task: ControlTask, act: Callable[[Array], Array], max_steps: int, add_frame: Callable[[Array], None]) -> None:
    """The task's first evaluation episode, until a little after it succeeds."""
    with closing(task.env):
        state, left = task.reset(0), max_steps
        while left:
            try:
                frame = task.env.render()
            except Exception as error:  # each OpenGL backend fails in its own way
                hint = "Without a screen, MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and that library."
                raise InputError(f"cannot render {task.name}: {error}. {hint}") from error
            if not isinstance(frame, np.ndarray):
                raise InputError(f"{task.name} does not render in the mode 'rgb_array'")
            add_frame(frame)
            state, _, terminated, truncated, success = task.step(act(state))
            left = 0 if terminated or truncated else min(left - 1, 20 if success else max_steps)
