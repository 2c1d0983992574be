"""Figures across seeds."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pyrep.pixels import Array
from pyrep.report.content import Picture
from pyrep.report.runs import Experiment
from pyrep.report.statistics import Interval

_COLUMNS = 4
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a user's name is not mathematics
    "svg.fonttype": "none",  # the browser sets the text, so that any script shows
    "svg.hashsalt": "pyrep",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _picture(title: str, figure: Figure) -> Picture:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(title, "image/svg+xml", buffer.getvalue())


def _printable(text: str, width: int) -> str:
    return textwrap.fill("".join(c if c.isprintable() else " " for c in text), width, max_lines=3)


def curves_of(experiment: Experiment, metric: str) -> tuple[Array, Array] | None:
    """Steps, and [seeds, steps]. Seeds may log at different steps, so each is interpolated where all have begun."""
    logs = [np.array([(row["step"], row[metric]) for row in run.log if metric in row]) for run in experiment.runs]
    if not (logs := [log for log in logs if len(log)]):
        return None
    steps = np.unique(np.concatenate([log[:, 0] for log in logs]))
    steps = steps[steps >= max(log[0, 0] for log in logs)]
    return steps, np.stack([np.interp(steps, *log.T) for log in logs])


@rc_context(_STYLE)
def curves(title: str, panels: Mapping[str, tuple[str, Sequence[Experiment]]], *, log: bool = False) -> list[Picture]:
    """Each panel has a title, a metric and its experiments. A band is one standard error."""
    lines = {name: {e.label: c for e in es if (c := curves_of(e, metric))} for name, (metric, es) in panels.items()}
    if not (lines := {name: found for name, found in lines.items() if found}):
        return []
    labels = list(dict.fromkeys(label for found in lines.values() for label in found))
    rows, columns = -(-len(lines) // _COLUMNS), min(len(lines), _COLUMNS)
    size = max(7, 2.7 * columns), (2.9 if columns < 3 else 2) * rows + 0.2 * len(labels)
    figure, handles = Figure(figsize=size, layout="constrained"), {}
    for place, (name, found) in enumerate(lines.items()):
        axes = figure.add_subplot(rows, columns, place + 1, title=_printable(name, 36))
        for label, (steps, values) in found.items():
            index, mean = labels.index(label), values.mean(0)
            style: Any = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            (handles[label],) = axes.plot(steps, mean, **style, marker="." * (len(steps) < 20), linewidth=1.3)
            if len(values) > 1:
                error = values.std(0, ddof=1) / len(values) ** 0.5
                axes.fill_between(steps, mean - error, mean + error, color=style["color"], alpha=0.2, linewidth=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params("x", nbins=4)
        if log and all((values > 0).all() for _, values in found.values()):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
    figure.legend(handles.values(), [_printable(k, 100) for k in handles], loc="outside lower center", frameon=False)
    return [_picture(f"{title}, against steps", figure)]


@rc_context(_STYLE)
def intervals(title: str, rows: Mapping[str, Mapping[str, Interval]]) -> Picture:
    figure = Figure(figsize=(10, 0.9 + 0.35 * len(rows)), layout="constrained")
    names = list(next(iter(rows.values())))
    for axes, name in zip(figure.subplots(1, len(names), sharey=True), names, strict=True):
        for index, (value, low, high) in enumerate(row[name] for row in rows.values()):
            if low is not None and high is not None:
                axes.barh(index, high - low, 0.6, low, color=f"C{index % 10}", alpha=0.6)
            axes.vlines(value, index - 0.3, index + 0.3, "black")
        axes.set(title=name, ylim=(len(rows) - 0.5, -0.5))
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(rows)), [_printable(label, 40) for label in rows])
    return _picture(title, figure)
