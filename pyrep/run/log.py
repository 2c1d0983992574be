"""A run's log: metrics.jsonl, and the same rows for TensorBoard."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pyrep.storage import atomic_file

Row = dict[str, float]


class Log:
    """Checkpoints hold the rows, so a resumed run writes both files again, whatever state they were left in."""

    checkpointed = ("rows",)

    def __init__(self, folder: Path) -> None:
        self.rows: list[Row] = []
        self._lines = folder / "metrics.jsonl"
        self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def rewrite(self) -> None:
        with atomic_file(self._lines) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self._events.parent.mkdir(exist_ok=True)
        for old in self._events.parent.glob("events.out.tfevents.*"):
            old.unlink()
        # The start mark tells a running TensorBoard to forget what it read before.
        start = Event(step=0, session_log=SessionLog(status=SessionLog.START))
        self._append_events([Event(file_version="brain.Event:2"), start, *map(_event, self.rows)])

    def add(self, row: Row) -> None:
        self.rows.append(row)
        with self._lines.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._append_events([_event(row)])

    def _append_events(self, events: Sequence[Any]) -> None:
        with self._events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(row: Mapping[str, float]) -> Any:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
    return Event(wall_time=time.time(), step=int(row["step"]), summary=Summary(value=values))
