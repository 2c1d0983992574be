"""A run's scores, for the terminal."""

from collections.abc import Mapping

from tabulate import tabulate

_MEANS = {
    "success": "Final success",
    "best_success": "Best success",
    "zero_shot_success": "Success on held-out tasks",
    "return": "Final return",
    "best_return": "Best return",
    "zero_shot_return": "Return on held-out tasks",
}


def summarise(metrics: Mapping[str, float]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for key, value in metrics.items():
        kind, _, task = key.partition("/")
        if task:
            rows.setdefault(task, {"task": task})[kind] = f"{value:.2f}"
    if not rows:
        return "No scores: evaluation was skipped."
    means = " ".join(f"{label} {metrics[key]:.3f}." for key, label in _MEANS.items() if key in metrics)
    return f"{tabulate(rows.values(), 'keys', disable_numparse=True)}\n\n{means}"
