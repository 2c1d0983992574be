"""Checks the order that the streams promise against what each op really does to memory."""

from contextlib import contextmanager
from itertools import combinations
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyrep.run import branching
from tests.learners import CASES

pytestmark = pytest.mark.usefixtures("float_images")


class Stream:
    """Knows which ops CUDA would have finished before its next one."""

    def __init__(self):
        self.finished = frozenset()

    def record_event(self):
        return self.finished

    def wait_event(self, event):
        self.finished |= event


class Seen(NamedTuple):
    op: object
    follows: frozenset
    read: set
    written: set


class Witness(TorchDispatchMode):
    """Finds writes by comparing bytes, and so trusts no schema."""

    def __init__(self, stream):
        super().__init__()
        self.stream, self.seen, self.alive = stream, [], []

    @contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        yield
        self.stream = before

    def contents(self, values):
        storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        self.alive += storages
        return {s._cdata: torch.empty(0, dtype=torch.uint8).set_(s).numpy().tobytes() for s in storages}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = self.contents((args, kwargs))
        result = op(*args, **kwargs or {})
        after = self.contents((args, kwargs, result))
        if written := {key for key, value in after.items() if value != before.get(key)}:
            self.seen.append(Seen(op, self.stream.finished, set(before), written))
            self.stream.finished |= {len(self.seen) - 1}
        return result


def watch(function, monkeypatch, count=8):
    streams = [Stream() for _ in range(count)]
    with Witness(streams[0]) as witness:
        monkeypatch.setattr(torch.cuda, "stream", witness.on)
        with branching.Branching(streams):
            function()
    assert len(streams[0].finished) == len(witness.seen)
    return witness.seen


def races(seen):
    return [
        (first.op, second.op)
        for (index, first), (_, second) in combinations(enumerate(seen), 2)
        if index not in second.follows
        and (first.written & (second.read | second.written) or first.read & second.written)
    ]


def longest_chain(seen):
    lengths = []
    for each in seen:
        lengths.append(1 + max((lengths[index] for index in each.follows), default=0))
    return max(lengths)


@pytest.mark.parametrize("held", [2**30, 50_000])
@pytest.mark.parametrize("case", CASES)
def test_ops_that_share_memory_keep_their_order(case, held, monkeypatch):
    make, settings = CASES[case]
    monkeypatch.setattr(branching, "MOST_HELD_BYTES", held)
    seen = watch(make(graph="off", **settings).update, monkeypatch)
    assert races(seen) == []
    assert longest_chain(seen) < len(seen)


def test_batch_norms_statistics_would_race_if_schemas_were_trusted(monkeypatch):
    norm, batches = torch.nn.BatchNorm1d(3), torch.randn(2, 4, 3)
    assert races(watch(lambda: [norm(batch) for batch in batches], monkeypatch)) == []
    monkeypatch.setattr(branching, "_SILENTLY_WRITTEN", ())
    assert races(watch(lambda: [norm(batch) for batch in batches], monkeypatch)) != []


def test_independent_chains_run_side_by_side(monkeypatch):
    x = torch.randn(3, 4)
    seen = watch(lambda: torch.stack([row.sin().cos().exp() for row in x]), monkeypatch, 3)
    assert (len(seen), longest_chain(seen)) == (10, 4)
