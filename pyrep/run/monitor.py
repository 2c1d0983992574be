"""Watches a training loop: times its updates, logs their losses, and shows progress."""

import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyrep.errors import DivergedError
from pyrep.progress import Bar
from pyrep.run.log import Log
from pyrep.run.stopwatch import Timed

_ROWS_PER_RUN = 200
_SECONDS_PER_PLAIN_LINE = 10
_UPDATES_AHEAD = 4


class Monitor:
    checkpointed = ("step", "reviewed", "log", "wall_s", "window", "update_medians", "update_seconds")

    def __init__(
        self, log: Log, total: int, device: torch.device, started: float, may_pause: Callable[[], None]
    ) -> None:
        """`started` is when this process began on the run, by `time.perf_counter`."""
        self.log, self.total, self._started, self._may_pause = log, total, started, may_pause
        self.step = 0
        """How many are done."""
        self.reviewed = 0
        """The last step whose row was written, or found not to be due."""
        self.window: dict[str, list[float]] = {}
        self.update_seconds: list[float] = []
        self.update_medians: list[float] = []
        """One for each row of the log, so that a checkpoint does not grow with the run."""
        self._earlier_seconds, self._shown, self._device = 0.0, "", device
        self._unread: deque[tuple[int, Timed]] = deque()

    @property
    def wall_s(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._started

    @wall_s.setter
    def wall_s(self, seconds: float) -> None:
        self._earlier_seconds = seconds

    def __enter__(self) -> "Monitor":
        self.log.rewrite()
        self._bar = Bar(total=self.total, initial=self.step, unit="step", disable=None, dynamic_ncols=True)
        self._first_step, self._began = self.step, time.perf_counter()
        self._next_line = self._began + 2
        return self

    def __exit__(self, *_: Any) -> None:
        self._next_line = 0
        self._show()
        self._bar.close()

    def advance(self) -> None:
        self.step += 1
        self._bar.update()

    def pause_point(self) -> None:
        """Call wherever the state is whole. The run may be saved here, and may stop."""
        self._show()
        self._may_pause()

    def update(self, update: Callable[[], Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        """Starts one update, which returns its losses. A GPU's are read later, so that it always has work."""
        self._unread.append((self.step + 1, latest := Timed(update, self._device)))
        self.read_updates(leave=_UPDATES_AHEAD)
        return latest.terms

    def read_updates(self, leave: int = 0) -> None:
        """Logs those that are done, and waits until at most `leave` are not."""
        while self._unread and (len(self._unread) > leave or self._unread[0][1].done):
            step, update = self._unread.popleft()
            values, seconds = update.read()
            self.update_seconds.append(seconds)
            for name, value in values.items():
                if not math.isfinite(value):
                    raise DivergedError(f"{name} became {value} at step {step}. A lower learning rate may help.")
            self.record(values)

    def record(self, values: Mapping[str, float]) -> None:
        """Each is averaged into the log's next row."""
        for name, value in values.items():
            self.window.setdefault(name, []).append(value)

    def write_row(self, scores: Mapping[str, float]) -> None:
        """If there are scores, or if one is due."""
        self.reviewed = self.step
        due = self.step % math.ceil(self.total / _ROWS_PER_RUN) == 0 or self.step == self.total
        if scores or due:
            self.read_updates()
        if not (scores or (due and self.window)):
            return
        row = {name: statistics.fmean(values) for name, values in self.window.items()} | dict(scores)
        if self.update_seconds:
            self.update_medians.append(statistics.median(self.update_seconds))
        self.window, self.update_seconds = {}, []
        self.log.add({"step": self.step, "wall_s": round(self.wall_s, 2), **row})
        self._shown = ", ".join(f"{name} {value:.3g}" for name, value in list(row.items())[:4])
        self._bar.set_postfix_str(self._shown, refresh=False)

    def timing(self) -> dict[str, float]:
        updates = {"update_ms": 1e3 * statistics.median(self.update_medians)} if self.update_medians else {}
        return updates | {"wall_s": self.wall_s}

    def _show(self) -> None:
        """A terminal has the bar, and anything else gets a plain line now and then."""
        now = time.perf_counter()
        if self._bar.disable and now >= self._next_line:
            options: Any = {"ncols": 0, "unit": "step", "postfix": self._shown, "initial": self._first_step}
            print(Bar.format_meter(self.step, self.total, now - self._began, **options), file=sys.stderr, flush=True)
            self._next_line = now + _SECONDS_PER_PLAIN_LINE
