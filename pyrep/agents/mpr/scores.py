"""From games' scores to a run's metrics."""

import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from pyrep.storage import commented_csv


@cache
def published_scores() -> dict[str, dict[str, float]]:
    """By game, then by agent, with "random" and "human" among them. The file's header credits each column."""
    rows = commented_csv(files(__package__) / "atari100k_scores.csv")
    return {row.pop("game"): {key: float(value) for key, value in row.items()} for row in rows}


def human_normalised(score: float, game: str) -> float:
    known = published_scores()[game]
    return (score - known["random"]) / (known["human"] - known["random"])


def metrics_of(scores: Sequence[float], game: str | None) -> dict[str, float]:
    if not scores:
        return {}
    metrics = {"score": statistics.fmean(scores), "score_sd": statistics.pstdev(scores), "episodes": len(scores)}
    if game and (known := published_scores().get(game)):
        normalised = human_normalised(metrics["score"], game)
        metrics |= {"human_normalised": normalised, "random_score": known["random"], "human_score": known["human"]}
    return metrics


def summarise(metrics: Mapping[str, float]) -> str:
    if not metrics:
        return "No score: evaluation was skipped."
    text = "Score {score:.1f}, with s.d. {score_sd:.1f} over {episodes} games."
    if "human_normalised" in metrics:
        text += " Human-normalised {human_normalised:.3f} (random {random_score}, human {human_score})."
    return text.format(**metrics)
