"""From games' scores to a run's metrics."""

import csv
import statistics
from collections.abc import Mapping, Sequence
from importlib.resources import files


def published_scores() -> dict[str, dict[str, float]]:
    """By game, then by agent, with "random" and "human" among them. The file's header credits each column."""
    lines = files(__package__).joinpath("atari100k_scores.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row.pop("game"): {key: float(value) for key, value in row.items()} for row in list(rows)}


def metrics_of(scores: Sequence[float], game: str | None) -> dict[str, float]:
    if not scores:
        return {}
    metrics = {"score": statistics.fmean(scores), "score_sd": statistics.pstdev(scores), "episodes": len(scores)}
    if known := published_scores().get(game or ""):
        normalised = (metrics["score"] - known["random"]) / (known["human"] - known["random"])
        metrics |= {"human_normalised": normalised, "random_score": known["random"], "human_score": known["human"]}
    return metrics


def summarise(metrics: Mapping[str, float]) -> str:
    if not metrics:
        return "No score: evaluation was skipped."
    text = "Score {score:.1f}, with s.d. {score_sd:.1f} over {episodes} games."
    if "human_normalised" in metrics:
        text += " Human-normalised {human_normalised:.3f} (random {random_score}, human {human_score})."
    return text.format(**metrics)
