"""Rules for everything that pyrep stores: files appear whole, never replace a user's, and carry a format version."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from pyrep.errors import InputError


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already: choose another name, or remove it")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    check_new(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as partial:
        yield partial


def commented_csv(file: Traversable) -> list[dict[str, str]]:
    """A table that ships with pyrep, whose sources stand above it after #."""
    return list(csv.DictReader(line for line in file.read_text().splitlines() if not line.startswith("#")))


def check_format(found: Any, known: int) -> None:
    if found != known:
        raise InputError(f"it has format {found}, and this pyrep reads format {known}: upgrade pyrep")
