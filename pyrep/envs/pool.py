"""Environments with vector observations and continuous actions, stepped here or in worker processes."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from pyrep.errors import DivergedError, InputError
from pyrep.pixels import Array

Make = Callable[[], gymnasium.Env[Any, Any]]
Command = tuple[str, Any]
"""A method of `ControlTask`, and its argument."""


class Step(NamedTuple):
    state: Array
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    """None if the environment does not say."""


class ControlTask:
    """Flat float32 states, and actions from -1 to 1."""

    def __init__(self, name: str, env: gymnasium.Env[Any, Any]) -> None:
        actions = env.action_space
        if not (isinstance(actions, gymnasium.spaces.Box) and actions.is_bounded()):
            raise InputError(f"{name} must have bounded continuous actions, not {actions}")
        if not env.observation_space.is_np_flattenable:
            raise InputError(f"the observations of {name} cannot be flattened: {env.observation_space}")
        self.name, self.env, self._dtype = name, env, actions.dtype
        self._middle, self._reach = (actions.high + actions.low) / 2, (actions.high - actions.low) / 2

    def sizes(self, _: None) -> tuple[int, int]:
        return gymnasium.spaces.flatdim(self.env.observation_space), self._middle.size

    def reset(self, seed: int) -> Array:
        return self._state(self.env.reset(seed=seed)[0])

    def step(self, action: Array) -> Step:
        scaled = (self._middle + self._reach * action.reshape(self._middle.shape)).astype(self._dtype)
        observation, reward, terminated, truncated, info = self.env.step(scaled)
        success = info.get("success", info.get("is_success"))
        state = self._state(observation, float(reward))
        return Step(state, float(reward), bool(terminated), bool(truncated), None if success is None else bool(success))

    def hold(self, held: tuple[Array, int]) -> Step:
        """An action for some number of steps, or until the episode ends. The reward is their total."""
        (action, count), total = held, 0.0
        for _ in range(count):
            step = self.step(action)
            total += step.reward
            if step.terminated or step.truncated:
                break
        return step._replace(reward=total)

    def _state(self, observation: Any, reward: float = 0) -> Array:
        state = np.array(gymnasium.spaces.flatten(self.env.observation_space, observation), np.float32)
        if not (np.isfinite(state).all() and np.isfinite(reward)):
            raise DivergedError(f"{self.name} gave an observation or a reward that is not finite")
        return state


class _Shard:
    def __init__(self, names: Sequence[str], makers: Sequence[Make]) -> None:
        self._names, self._makers = names, makers
        self._tasks: dict[int, ControlTask] = {}

    def send(self, commands: Mapping[int, Command]) -> None:
        self._commands = commands

    def receive(self) -> dict[int, Any]:
        for index in sorted(self._commands.keys() - self._tasks.keys()):
            self._tasks[index] = ControlTask(self._names[index], self._makers[index]())
        return {index: getattr(self._tasks[index], name)(value) for index, (name, value) in self._commands.items()}

    def close(self) -> None:
        for task in self._tasks.values():
            task.env.close()


class _Worker:
    """A shard in a forked process, so that makers need not be picklable. It ends when its pipe does."""

    def __init__(self, shard: _Shard, others: Sequence["_Worker"]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        ours = [worker._pipe for worker in (*others, self)]
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(shard, theirs, ours))
        self._process.start()
        theirs.close()

    def send(self, commands: Mapping[int, Command]) -> None:
        self._pipe.send(commands)

    def receive(self) -> dict[int, Any]:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError("a worker process died while it stepped an environment") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._pipe.close()
        self._process.join(2)
        self._process.kill()
        self._process.join()


def _serve(shard: _Shard, pipe: Connection, parents_ends: Sequence[Connection]) -> None:
    for end in parents_ends:
        end.close()
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, while the run must finish its step
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        while True:
            shard.send(pipe.recv())
            try:
                reply: Any = shard.receive()
            except (InputError, DivergedError) as error:
                reply = error
            except Exception:
                reply = RuntimeError(f"an environment failed in its worker:\n{traceback.format_exc()}")
            pipe.send(reply)
    except (EOFError, ConnectionError):
        shard.close()


class Pool:
    """Nothing resets by itself. With workers, commands run between `send` and `receive`."""

    def __init__(self, names: Sequence[str], makers: Sequence[Make], workers: int | None = None) -> None:
        """By default there is a worker for each of torch's threads, if there are at least four."""
        if workers is None:
            workers = torch.get_num_threads() if torch.get_num_threads() >= 4 else 0
        shard = _Shard(names, makers)
        self._shards: list[Any] = [] if workers else [shard]
        try:
            for _ in range(min(workers, len(names))):
                self._shards.append(_Worker(shard, self._shards))
            sizes = self.run(dict.fromkeys(range(len(names)), ("sizes", None)))
            for index, name in enumerate(names):
                if sizes[index] != sizes[0]:
                    raise InputError(
                        f"all tasks need the same sizes of state and action, but {names[0]} has {sizes[0]} "
                        f"and {name} has {sizes[index]}"
                    )
        except BaseException:
            self.close()
            raise
        self.state_size, self.action_size = sizes[0]

    def send(self, commands: Mapping[int, Command]) -> None:
        for number, shard in enumerate(self._shards):
            shard.send({index: command for index, command in commands.items() if index % len(self._shards) == number})

    def receive(self) -> dict[int, Any]:
        return dict(sorted(item for shard in self._shards for item in shard.receive().items()))

    def run(self, commands: Mapping[int, Command]) -> dict[int, Any]:
        self.send(commands)
        return self.receive()

    def close(self) -> None:
        while self._shards:
            self._shards.pop().close()
