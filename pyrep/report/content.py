"""What a report is made of, whatever format it is written in."""

from typing import NamedTuple

from pyrep.report.statistics import Interval, Mean

Cell = str | int | float | Mean | Interval | None


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str = ""
    digits: int = 3


class Picture(NamedTuple):
    title: str
    kind: str
    """A media type."""
    data: bytes


class Section(NamedTuple):
    title: str
    protocol: str
    tables: list[Table]
    pictures: list[Picture]
    galleries: dict[str, list[Picture]]
    """The figures that a run drew itself, for the first seed of each experiment."""


def shown(cell: Cell, digits: int) -> str:
    match cell:
        case None:
            return ""
        case Mean(value, error):
            return shown(value, digits) + ("" if error is None else f" ± {error:.{digits}f}")
        case Interval(value, low, high):
            return shown(value, digits) + ("" if low is None else f" [{low:.{digits}f}, {high:.{digits}f}]")
        case float():
            return f"{cell:.{digits}f}"
    return str(cell)


def text_columns(table: Table) -> list[bool]:
    return [any(isinstance(row[column], str) for row in table.rows) for column in range(len(table.columns))]
