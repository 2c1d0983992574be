"""Tables that more than one method has."""

from collections.abc import Mapping, Sequence
from importlib.resources import files

from pyrep.report.content import Cell, Table
from pyrep.report.runs import Experiment
from pyrep.storage import commented_csv

SEEDS_NOTE = "The mean over seeds, with its standard error."


def scores_table(experiments: Sequence[Experiment], metrics: Mapping[str, str], note: str = "") -> Table:
    """A row for each experiment. `metrics` maps headings to metrics, and those that no run has are left out."""
    present = {heading: metric for heading, metric in metrics.items() if any(e.values(metric) for e in experiments)}
    rows: list[list[Cell]] = [[e.label, len(e.runs), *map(e.mean, present.values())] for e in experiments]
    return Table("Scores", ["Experiment", "Seeds", *present], rows, f"{SEEDS_NOTE} {note}".strip())


def published_table(method: str, env: str, columns: Sequence[str], source: str) -> list[Table]:
    rows: list[list[Cell]] = [
        [row["agent"], row["preset"], *(float(row[key]) if row[key] else None for key in ("first", "second", "third"))]
        for row in commented_csv(files(__package__) / "published.csv")
        if (row["method"], row["env"]) == (method, env)
    ]
    rows = [row[: 2 + len(columns)] for row in rows]
    return [Table("Published", ["Agent", "Preset", *columns], rows, source)] if rows else []
