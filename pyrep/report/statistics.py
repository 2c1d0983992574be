"""Means over seeds, and the aggregates over games of Agarwal et al. (2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrep.pixels import Array

_RESAMPLES = 10_000
_SCORES_AT_ONCE = 2**20


class Mean(NamedTuple):
    value: float
    error: float | None
    """The standard error, if there are two seeds or more."""
    seeds: int


class Interval(NamedTuple):
    value: float
    low: float | None
    high: float | None


def mean_of(values: Sequence[float]) -> Mean:
    error = float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
    return Mean(float(np.mean(values)), error, len(values))


def _statistics(games: Sequence[Array]) -> Array:
    """From [samples, seeds] for each game to [3, samples]."""
    means, pooled = np.stack([scores.mean(1) for scores in games], 1), np.concatenate(games, 1)
    # Each game weighs the same, however many seeds it has. With equal counts, this is scipy's trim_mean.
    order = pooled.argsort(1)
    weights = np.concatenate([np.full(scores.shape[1], 1 / scores.shape[1] / len(games)) for scores in games])[order]
    cut, ends = pooled.shape[1] // 4 / pooled.shape[1], weights.cumsum(1)
    kept = ends.clip(cut, 1 - cut) - (ends - weights).clip(cut, 1 - cut)
    middle = (np.take_along_axis(pooled, order, 1) * kept).sum(1) / (1 - 2 * cut)
    return np.stack([means.mean(1), np.median(means, 1), middle])


def aggregates(games: Sequence[Sequence[float]]) -> dict[str, Interval]:
    """The mean, median and IQM of each game's scores, one for each seed, with 95% stratified bootstrap intervals.

    A game with one seed would pass for one without noise, so then there are no intervals.
    """
    scores, names = [np.asarray(seeds, np.float64) for seeds in games], ("mean", "median", "IQM")
    if not scores or any(seeds.ndim != 1 or not len(seeds) for seeds in scores):
        raise ValueError("games must hold one or more lists of scores, and none may be empty")
    values = _statistics([seeds[None] for seeds in scores])[:, 0].tolist()
    if min(map(len, scores)) < 2:
        return {name: Interval(value, None, None) for name, value in zip(names, values, strict=True)}
    random, size = np.random.default_rng(0), min(_RESAMPLES, 1 + _SCORES_AT_ONCE // sum(map(len, scores)))
    draws = [_statistics([random.choice(s, (size, len(s))) for s in scores]) for _ in range(0, _RESAMPLES, size)]
    lows, highs = np.percentile(np.concatenate(draws, 1), [2.5, 97.5], axis=1).tolist()
    return dict(zip(names, map(Interval, values, lows, highs), strict=True))
