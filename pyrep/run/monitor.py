"""Watches a training loop: times its updates, logs their losses, and shows progress."""

import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from tqdm import tqdm

from pyrep.errors import DivergedError
from pyrep.run.folder import RunFolder

_ROWS_PER_RUN = 200
_SECONDS_PER_PLAIN_LINE = 10


class Monitor:
    def __init__(self, folder: RunFolder, total: int, started: float) -> None:
        """`started` is when the run began, by `time.perf_counter`."""
        self.folder, self.total, self.started = folder, total, started
        self.step = 0
        # glibc keeps freed memory up to twice the largest block that it has seen freed, if that was under 32 MB.
        # Without this one, it would return each update's tensors to the system, and fault them in again.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self._update_seconds: list[float] = []
        self._window: defaultdict[str, list[float]] = defaultdict(list)

    def steps(self) -> Iterator[int]:
        """0 to total - 1. A terminal gets a bar, and anything else a plain line now and then."""
        began, every, shown = time.perf_counter(), math.ceil(self.total / _ROWS_PER_RUN), ""
        next_line = began + 2
        with tqdm(total=self.total, unit="step", disable=None, dynamic_ncols=True) as bar:
            for self.step in range(1, self.total + 1):  # noqa: B020
                yield self.step - 1
                bar.update()
                if self.step % every == 0 or self.step == self.total:
                    shown = self._flush() or shown
                    bar.set_postfix_str(shown, refresh=False)
                now = time.perf_counter()
                if bar.disable and (now >= next_line or self.step == self.total):
                    line = tqdm.format_meter(self.step, self.total, now - began, 0, unit="step", postfix=shown)
                    print(line, file=sys.stderr, flush=True)
                    next_line = now + _SECONDS_PER_PLAIN_LINE

    def update(self, update: Callable[[], Mapping[str, Tensor]]) -> None:
        """Runs and times one update, which returns its losses."""
        start = time.perf_counter()
        terms = update()
        values = dict(zip(terms, torch.stack([term.detach().float() for term in terms.values()]).tolist(), strict=True))
        self._update_seconds.append(time.perf_counter() - start)
        for name, value in values.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} became {value} at step {self.step}. A lower learning rate may help.")
        self.record(values)

    def record(self, values: Mapping[str, float]) -> None:
        """Each is averaged into the log's next row."""
        for name, value in values.items():
            self._window[name].append(value)

    def timing(self) -> dict[str, float]:
        updates = {"update_ms": 1e3 * statistics.median(self._update_seconds)} if self._update_seconds else {}
        return updates | {"wall_s": time.perf_counter() - self.started}

    def _flush(self) -> str:
        means = {name: statistics.fmean(values) for name, values in self._window.items()}
        self._window.clear()
        if means:
            self.folder.log({"step": self.step, "wall_s": round(time.perf_counter() - self.started, 2), **means})
        return ", ".join(f"{name} {value:.3g}" for name, value in list(means.items())[:4])
