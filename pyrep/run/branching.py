"""Spreads a function's ops over CUDA streams, so that a graph captured meanwhile runs independent ones side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MOST_HELD_BYTES = 2**30
"""Past this the streams join, so that memory can be used again. Ops so large fill a GPU alone."""

# BatchNorm changes these, though its schema does not say so.
_SILENTLY_WRITTEN = ("running_mean", "running_var")


class _Launch(NamedTuple):
    number: int
    lane: int
    follows: int
    """A bit for this launch, and for each one that is sure to be over before it."""
    event: Any


@dataclass
class _Uses:
    storage: Any
    """Held, or the allocator could hand it out again while another stream still works on it."""
    writer: list[_Launch] = field(default_factory=list)
    readers: list[_Launch] = field(default_factory=list)


class Branching(TorchDispatchMode):
    """Each op waits only for those whose memory it shares. The results are those of running them in order."""

    def __init__(self, streams: Sequence[Any]) -> None:
        """The first stream must be the current one. On exit it has waited for all the others."""
        super().__init__()
        self._streams = streams
        self._tails: list[_Launch] = []
        self._join()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._join()

    def _join(self) -> None:
        """Whatever comes next follows all that came before."""
        for tail in self._tails[1:]:
            self._streams[0].wait_event(tail.event)
        self._start, self._tails, self._count, self._held_bytes = self._streams[0].record_event(), [], 0, 0
        self._uses: dict[int, _Uses] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        read, written = self._uses_of((args, kwargs)), self._uses_of(list(_changed_by(op, args, kwargs)))
        earlier = [launch for uses in read for launch in uses.writer]
        earlier += [launch for uses in written for launch in uses.readers]
        lane, follows = self._wait_for(earlier)
        with torch.cuda.stream(self._streams[lane]):
            result = op(*args, **kwargs)
        launch = _Launch(self._count, lane, follows | 1 << self._count, self._streams[lane].record_event())
        self._tails[lane : lane + 1] = [launch]
        self._count += 1
        for uses in read:
            uses.readers.append(launch)
        made = [uses for uses in self._uses_of(result) if not uses.readers]
        for uses in written + made:
            uses.writer, uses.readers = [launch], []
        self._held_bytes += sum(uses.storage.nbytes() for uses in made)
        if self._held_bytes > MOST_HELD_BYTES:
            self._join()
        return result

    def _uses_of(self, values: Any) -> list[_Uses]:
        storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)]
        return [self._uses.setdefault(storage._cdata, _Uses(storage)) for storage in storages]

    def _wait_for(self, earlier: list[_Launch]) -> tuple[int, int]:
        """Chooses a stream, and makes it wait for these. Gives its index, and all that it then follows."""
        needed = 0
        for launch in earlier:
            needed |= launch.follows
        if free := [tail for tail in self._tails if needed >> tail.number & 1]:
            _, lane, follows, _ = max(free)
        elif len(self._tails) < len(self._streams):
            lane, follows = len(self._tails), 0
            self._streams[lane].wait_event(self._start)
        else:
            _, lane, follows, _ = min(self._tails)
        for launch in sorted(earlier, key=lambda launch: -launch.number):
            if not follows >> launch.number & 1:
                self._streams[lane].wait_event(launch.event)
                follows |= launch.follows
        return lane, follows


def _changed_by(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for index, argument in enumerate(op._schema.arguments):
        if argument.is_write or argument.name in _SILENTLY_WRITTEN:
            yield args[index] if index < len(args) else kwargs.get(argument.name)
