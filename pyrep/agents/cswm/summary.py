"""A run's scores, for the terminal."""

from collections.abc import Mapping

from tabulate import tabulate

_COLUMNS = {
    "Hits@1": "hits1",
    "MRR": "mrr",
    "paper Hits@1": "paper_hits1",
    "paper MRR": "paper_mrr",
    "do-nothing Hits@1": "static_hits1",
    "chance Hits@1": "chance_hits1",
    "episodes": "episodes",
    "tied": "tied",
}


def summarise(metrics: Mapping[str, float]) -> str:
    horizons = [name[6:-4] for name in metrics if name.startswith("hits1_")]
    rows = [[n, *(metrics[f"{key}_{n}step"] for key in _COLUMNS.values())] for n in horizons]
    table = (
        tabulate(rows, ["steps", *_COLUMNS], floatfmt=".4f")
        if rows
        else "No scores: ranking needs two evaluation episodes."
    )
    match = (
        f"\n\nSlots explain {metrics['slot_match']:.1%} of the objects' positions." if "slot_match" in metrics else ""
    )
    return table + match
