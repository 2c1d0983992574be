"""Ranking metrics for predictions in a latent space."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrep import ops


class Ranking(NamedTuple):
    hits1: float
    """The share of predictions whose nearest candidate is the right one."""
    mrr: float
    """The mean reciprocal rank of the right candidate."""
    candidates: int
    tied: int
    """How many predictions were exactly as close to a wrong candidate as to the right one."""

    @property
    def chance_hits1(self) -> float:
        return 1 / self.candidates

    @property
    def chance_mrr(self) -> float:
        return _harmonic(torch.tensor(self.candidates)).item() / self.candidates


def ranking(predictions: Tensor, targets: Tensor, *, state_ids: Tensor | None = None) -> Ranking:
    """Ranks all true states by their distance from each prediction. Both tensors are [N, ...].

    Ties count as if broken at random, so a collapsed or constant model scores at chance. Values that are not
    finite are refused. Rows with equal `state_ids` [N] are the same true state, and make one candidate.
    """
    predictions, targets = _flat_pair(predictions, targets)
    candidates = targets
    if state_ids is not None:
        if state_ids.shape != (len(targets),):
            raise ValueError(f"state_ids must have shape [{len(targets)}], not {list(state_ids.shape)}")
        distinct, state = state_ids.to(targets.device).unique(return_inverse=True)
        rows = torch.arange(len(state), device=state.device)
        candidates = targets[rows.new_empty(len(distinct)).scatter_reduce(0, state, rows, "amin", include_self=False)]
        targets = candidates[state]
    closer, level = (
        ops.count_closer(predictions, targets, candidates).cpu().double().unbind(1)
    )  # `level` counts its own
    reciprocal = (_harmonic(closer + level) - _harmonic(closer)) / level
    return Ranking(
        ((closer == 0) / level).mean().item(), reciprocal.mean().item(), len(candidates), int((level > 1).sum())
    )


def paper_ranking(predictions: Tensor, targets: Tensor) -> Ranking:
    """The C-SWM authors' rule, for comparison with published tables only.

    It ranks predictions for each true state, and gives ties to the model, so a collapsed model scores 1.
    """
    predictions, targets = _flat_pair(predictions, targets)
    closer, level = ops.count_closer(targets, predictions, predictions).cpu().double().unbind(1)
    return Ranking(
        (closer == 0).double().mean().item(), (1 / (1 + closer)).mean().item(), len(targets), int((level > 1).sum())
    )


def _harmonic(n: Tensor) -> Tensor:
    return torch.digamma(n.double() + 1) - torch.digamma(torch.ones((), dtype=torch.float64))


def _flat_pair(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if predictions.shape != targets.shape or predictions.dim() == 0 or predictions.numel() == 0:
        raise ValueError(
            f"predictions and targets must have one shape [N, ...], and not be empty: "
            f"got {list(predictions.shape)} and {list(targets.shape)}"
        )
    for name, tensor in (("predictions", predictions), ("targets", targets)):
        if not tensor.isfinite().all():
            raise ValueError(f"{name} hold NaN or infinite values, so they cannot be ranked")
    pair = torch.stack([predictions, targets]).detach().reshape(2, len(targets), -1)
    # Scaling by a power of two changes no comparison, and keeps the squares in range.
    scaled = torch.ldexp(pair.double(), -torch.frexp(pair.abs().max().double()).exponent)
    scaled = scaled.to(torch.promote_types(pair.dtype, torch.float32))
    return scaled[0], scaled[1]
