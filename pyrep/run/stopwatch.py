"""Times work on a device without waiting for it."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], float]]:
    """The result, and a function that gives the seconds, once the device has finished."""
    if device.type == "cpu":
        start, result = time.perf_counter(), work()
        seconds = time.perf_counter() - start
        return result, lambda: seconds
    stream = torch.cuda.current_stream(device)
    began = stream.record_event(torch.cuda.Event(enable_timing=True))
    result = work()
    ended = stream.record_event(torch.cuda.Event(enable_timing=True))

    def elapsed() -> float:
        ended.synchronize()
        return began.elapsed_time(ended) / 1e3

    return result, elapsed
