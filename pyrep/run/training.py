"""The one training loop: it starts or resumes a run, saves it as it goes, and writes its results."""

import shlex
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from pyrep.errors import DivergedError
from pyrep.run.config import RunConfig
from pyrep.run.device import resolve_device
from pyrep.run.folder import Outcome, RunFolder, check_unused
from pyrep.run.lock import locked
from pyrep.run.log import Log
from pyrep.run.monitor import Monitor
from pyrep.run.signals import HeldSignals
from pyrep.run.state import restore, snapshot

# The pause after a save is at least this many times the save, which so takes about 1% of a run.
_REST_PER_SAVE = 100


class Training(ABC):
    """What a method gives the loop. Building one checks its inputs, and writes nothing."""

    method: str
    name: str
    """For a default folder."""
    config: Any
    model: nn.Module
    facts: Mapping[str, Any]
    checkpointed: tuple[str, ...]
    """All that changes in training, besides the model and torch's global generators."""

    @abstractmethod
    def step(self, monitor: Monitor) -> None: ...

    def review(self, monitor: Monitor) -> Mapping[str, float]:
        """Scores to log between steps. After a pause inside it, it is called again for the same step."""
        return {}

    @abstractmethod
    def finish(self, folder: RunFolder) -> Outcome: ...

    def close(self) -> None:  # noqa: B027
        """Frees environments and workers."""


Build = Callable[[Any, torch.device], Training]


def start(build: Build, config: RunConfig) -> dict[str, Any]:
    check_unused(config.out)
    return _Loop(build, config, None).run()


def go_on(build: Build, configure: Callable[..., RunConfig], folder: RunFolder, device: str | None) -> dict[str, Any]:
    """A finished run is left as it is."""
    with locked(folder.path):
        if (results := folder.read_results()) is not None:
            return results
        return _Loop(build, configure(**folder.settings | ({"device": device} if device else {})), folder).run()


class _Loop:
    checkpointed = ("model", "cpu_random", "device_random", "monitor", "training")

    def __init__(self, build: Build, config: RunConfig, folder: RunFolder | None) -> None:
        self._build, self._config, self._resumed = build, config, folder
        self._started, self._device, self._signals = time.perf_counter(), resolve_device(config.device), HeldSignals()

    def run(self) -> dict[str, Any]:
        # glibc keeps freed memory up to twice the largest block that it has seen freed, if that was under 32 MB.
        # Without this one, it would return each update's tensors to the system, and fault them in again.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        torch.manual_seed(self._config.seed)
        with self._signals, ExitStack() as stack:
            self.training = training = stack.enter_context(closing(self._build(self._config, self._device)))
            self.model, self.cpu_random = training.model, torch.default_generator
            self.device_random = _generator_of(self._device)
            self._folder = folder = self._resumed or stack.enter_context(
                RunFolder.create(training.method, training.name, training.config, training.facts)
            )
            folder.check_facts(training.facts)
            self.monitor = Monitor(
                Log(folder.path), training.config.steps, self._device, self._started, self._may_pause
            )
            self._restore()
            self._train()
            folder.checkpoints.save_weights(self.model.eval().state_dict())
            results = folder.results(training.finish(folder), self.monitor.timing())
            folder.write_results(results)
            folder.checkpoints.remove()
            return results

    def _restore(self) -> None:
        if (saved := self._folder.checkpoints.latest()) is not None:
            restore(self, saved)
        self._next_save = time.perf_counter() + self._config.checkpoint_seconds

    def _train(self) -> None:
        monitor = self.monitor
        print(f"Training in {self._folder.path}, from step {monitor.step}.", file=sys.stderr, flush=True)
        self._signals.hold()
        with monitor:
            while True:
                if monitor.reviewed < monitor.step:
                    monitor.write_row(self.training.review(monitor))
                if monitor.step == monitor.total:
                    break
                monitor.pause_point()
                self.training.step(monitor)
                monitor.advance()
        self._next_save = 0  # since evaluation can take long
        self._may_pause()
        self._signals.release()

    def _may_pause(self) -> None:
        began, stopping = time.perf_counter(), self._signals.caught
        if began < self._next_save and not stopping:
            return
        self.monitor.read_updates()
        for name, tensor in self.model.state_dict().items():
            if not tensor.isfinite().all():
                raise DivergedError(
                    f"{name} is not finite at step {self.monitor.step}. A lower learning rate may help."
                )
        self._folder.checkpoints.save(snapshot(self))
        now, seconds = time.perf_counter(), self._config.checkpoint_seconds
        self._next_save = now + (seconds and max(seconds, _REST_PER_SAVE * (now - began)))
        if stopping:
            command = f"pyrep resume {shlex.quote(str(self._folder.path))}"
            print(f"\nSaved at step {self.monitor.step}. To go on: {command}", file=sys.stderr, flush=True)
            raise SystemExit(128 + stopping)


def _generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
