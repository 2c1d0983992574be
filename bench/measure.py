"""Time, peak memory, and the machine's ceilings."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from pyrep.ops import _workspace

ROUNDS = 7


def _time(function: Callable[[], object], calls: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def seconds_per_call[Key](functions: dict[Key, Callable[[], object]], device: str, seconds: float) -> dict[Key, float]:
    """Medians over rounds in which the functions take turns, so that drift in the machine touches all alike."""
    once = {}
    for key, function in functions.items():
        _time(function, 1, device)
        once[key] = _time(function, 1, device)
        if once[key] < 0.01:
            once[key] = _time(function, 10, device)
    calls = {key: max(1, round(seconds / ROUNDS / duration)) for key, duration in once.items()}
    count = ROUNDS if max(once.values()) < 2 else 3
    rounds = [{key: _time(f, calls[key], device) for key, f in functions.items()} for _ in range(count)]
    return {key: statistics.median(times[key] for times in rounds) for key in functions}


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """The most that torch's allocator holds during a call, beyond what it held before."""
    if device != "cpu":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    _workspace.release()  # so that it counts
    with torch.profiler.profile(profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@functools.cache
def matmul_flops(dtype: torch.dtype, device: str) -> float:
    """The best rate that torch reaches on a large product. On AMD CPUs oneDNN is much faster than the default."""
    size = 1536 if device == "cpu" else 8192
    x, weight = torch.randn(2, size, size, dtype=dtype, device=device)
    ways = {"default": lambda: F.linear(x, weight)}
    if device == "cpu" and dtype == torch.float32:
        ways["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return 2 * size**3 / min(seconds_per_call(ways, device, 0.7).values())


@functools.cache
def bandwidth(device: str) -> float:
    """Bytes read and written per second, far outside any cache: the better of a copy and an in-place add."""
    source, target = torch.ones(2, 2**26, device=device)
    seconds = seconds_per_call({2: lambda: target.copy_(source), 3: lambda: target.add_(source)}, device, 0.7)
    return max(passes * source.nbytes / time for passes, time in seconds.items())
