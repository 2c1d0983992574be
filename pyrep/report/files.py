"""From run folders to a report's four files."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from pyrep.errors import InputError
from pyrep.report import care, cswm, formats, mpr
from pyrep.report.content import Picture, Section
from pyrep.report.runs import Experiment, Group, gather
from pyrep.storage import atomic_file

_DESCRIBERS = {"cswm": cswm.describe, "mpr": mpr.describe, "care": care.describe}
_NAMES = ("report.html", "report.md", "scores.csv", "runs.csv")
_KEYS = ["method", "protocol", "env", "experiment"]


def write_report(runs: Iterable[str | PathLike[str]], out: str | PathLike[str] = "report") -> list[Path]:
    """`runs` are runs, or folders with runs anywhere inside. Returns the files, with the page first."""
    paths = [Path(out).expanduser() / name for name in _NAMES]
    if not (paths[0].is_file() and formats.MARK.encode() in paths[0].read_bytes()):
        for path in filter(Path.exists, paths):
            raise InputError(f"{path} is not from an earlier report, so it is not replaced: choose another --out")
    groups, left_out = gather([runs] if isinstance(runs, str | PathLike) else runs)
    reasons = "".join(f"\n  {run}: {why}" for run, why in left_out.items())
    if not groups:
        raise InputError(f"there is no finished run to report{reasons}")
    if left_out:
        print(f"These are left out:{reasons}", file=sys.stderr)
    sections = [section_of(group) for group in groups]
    texts = [formats.html(sections, left_out), formats.markdown(sections, left_out)]
    texts += [formats.spreadsheet(rows(groups)) for rows in (_score_rows, _run_rows)]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, texts, strict=True):
        with atomic_file(path) as partial:
            partial.write_bytes(text.encode(errors="replace"))
    return paths


def _protocol(group: Group) -> str:
    listed = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in group.protocol.items() if v != []}
    return "; ".join(f"{key} {value}" for key, value in listed.items())


def section_of(group: Group) -> Section:
    title, tables, pictures = _DESCRIBERS[group.method](group)
    galleries = {}
    for experiment in group.experiments:
        folder = experiment.runs[0].folder
        drawn = [path for path in sorted(folder.path.glob("*.png")) if not path.is_symlink()]
        if drawn:
            name = f"{experiment.label}, seed {folder.settings['seed']}"
            galleries[name] = [Picture(path.stem, "image/png", path.read_bytes()) for path in drawn]
    return Section(title, _protocol(group), tables, pictures, galleries)


def _keys(group: Group, experiment: Experiment) -> list[str]:
    return [group.method, _protocol(group), experiment.env, experiment.label]


def _score_rows(groups: Sequence[Group]) -> Iterator[list[Any]]:
    yield [*_KEYS, "metric", "mean", "standard_error", "seeds"]
    for group in groups:
        for experiment in group.experiments:
            keys = _keys(group, experiment)
            for metric in dict.fromkeys(name for run in experiment.runs for name in run.results["metrics"]):
                yield [*keys, metric, *(experiment.mean(metric) or ())]


def _run_rows(groups: Sequence[Group]) -> Iterator[list[Any]]:
    runs = [(group, e, run) for group in groups for e in group.experiments for run in e.runs]
    numbers = [run.results["metrics"] | run.results["timing"] for _, _, run in runs]
    columns = [*dict.fromkeys(name for row in numbers for name in row)]
    yield [*_KEYS, "seed", "run", *columns]
    for (group, experiment, run), row in zip(runs, numbers, strict=True):
        yield [*_keys(group, experiment), run.folder.settings["seed"], str(run.folder.path), *map(row.get, columns)]
