"""Times work on a device, and fetches its results, without waiting for it."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


class Timed:
    """Starts work that returns named numbers."""

    def __init__(self, work: Callable[[], Mapping[str, Tensor]], device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._began, start = self._mark(), time.perf_counter()
        self.terms = work()
        self._ended, self._seconds = self._mark(), time.perf_counter() - start
        self._values = torch.stack([term.float() for term in self.terms.values()]).to("cpu", non_blocking=True)
        self._fetched = self._mark()

    def _mark(self) -> Any:
        return None if self._stream is None else self._stream.record_event(torch.cuda.Event(enable_timing=True))

    @property
    def done(self) -> bool:
        return self._fetched is None or self._fetched.query()

    def read(self) -> tuple[dict[str, float], float]:
        """Waits for the numbers, and gives them with the seconds that they took."""
        if self._fetched is not None:
            self._fetched.synchronize()
            self._seconds = self._began.elapsed_time(self._ended) / 1e3
        return dict(zip(self.terms, self._values.tolist(), strict=True)), self._seconds
