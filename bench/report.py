"""The table, the JSON and the plot."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate


@dataclass
class Timing:
    forward_ms: float
    total_ms: float
    peak_mb: float
    error: float | None


@dataclass
class Result:
    op: str
    shape: str
    dtype: str
    floor_ms: float
    timings: dict[str, Timing]

    @property
    def title(self) -> str:
        return f"{self.op} {self.shape} {self.dtype}"

    @property
    def best_baseline(self) -> str:
        return min((name for name in self.timings if not name.startswith("pyrep")), key=self.speedup)

    def speedup(self, name: str) -> float:
        """How many times faster pyrep is than this contender. Below 1, pyrep loses."""
        return self.timings[name].total_ms / self.timings["pyrep"].total_ms


def table(result: Result) -> str:
    rows = [
        [
            name,
            timing.forward_ms,
            max(timing.total_ms - timing.forward_ms, 0),
            timing.total_ms,
            timing.peak_mb,
            "" if timing.error is None else f"{timing.error:.0e}",
            f"{result.floor_ms / timing.total_ms:.0%}",
            f"{result.speedup(name):.2f}x" + " SLOWER" * (name == result.best_baseline and result.speedup(name) < 1),
        ]
        for name, timing in result.timings.items()
    ]
    headers = ["", "forward ms", "backward ms", "total ms", "peak MB", "error", "of floor", "pyrep's gain"]
    return f"\n{result.title} (floor {result.floor_ms:.3g} ms)\n\n{tabulate(rows, headers, 'github', floatfmt='.4g')}\n"


def write(results: list[Result], machine: dict[str, str], folder: Path) -> None:
    heading = "".join(f"- {key}: {value}\n" for key, value in machine.items())
    (folder / "results.md").write_text(heading + "".join(map(table, results)))
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "results": list(map(asdict, results))}, indent=1)
    )
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    gains = [result.speedup(result.best_baseline) for result in results]
    colours = ["tab:blue" if gain >= 1 else "tab:red" for gain in gains]
    bars = axes.barh([result.title for result in results], gains, color=colours)
    axes.bar_label(
        bars, [f" {gain:.1f}x {r.best_baseline}" for gain, r in zip(gains, results, strict=True)], fontsize=8
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="speed against the fastest baseline, forward and backward", xlim=(0, 1.35 * max(1, *gains)))
    axes.invert_yaxis()
    figure.savefig(folder / "results.png", dpi=110)
