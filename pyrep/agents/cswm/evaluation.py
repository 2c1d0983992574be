"""Scores a model by ranking its predictions, 1, 5 and 10 steps from the start of each episode."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrep.agents.cswm.config import Config
from pyrep.agents.cswm.model import WorldModel
from pyrep.data.episodes import Array, Episodes
from pyrep.errors import DivergedError
from pyrep.metrics import paper_ranking, ranking
from pyrep.run.folder import Outcome

HORIZONS = (1, 5, 10)
_PIXELS_AT_ONCE = 80_000  # so that activations stay in cache
_STATES_AT_ONCE = 4096


@torch.no_grad()
def encode_frames(model: WorldModel, episodes: Episodes, indices: Array) -> Tensor:
    step = max(1, _PIXELS_AT_ONCE // episodes.frames[0, ..., 0].size)
    return torch.cat([model.encode(episodes.frames[indices[i : i + step]]) for i in range(0, len(indices), step)])


@torch.no_grad()
def score(model: WorldModel, episodes: Episodes, horizons: Iterable[int] = HORIZONS) -> dict[str, float]:
    """Metrics for each horizon that at least two episodes reach. docs/cswm.md defines them."""
    was_training, horizons = model.training, set(horizons)
    model.eval()
    running = np.arange(len(episodes))
    start = predicted = encode_frames(model, episodes, episodes.first_frames)
    metrics = slot_match(start, episodes) if episodes.positions is not None and model.config.factored else {}
    for horizon in range(1, max(horizons) + 1):
        still = np.flatnonzero(episodes.lengths[running] >= horizon).tolist()
        running, start, predicted = running[still], start[still], predicted[still]
        if len(running) < 2:
            break
        actions = None if episodes.actions is None else episodes.actions[episodes.first_actions[running] + horizon - 1]
        pieces = [slice(i, i + _STATES_AT_ONCE) for i in range(0, len(running), _STATES_AT_ONCE)]
        predicted = torch.cat([model.step(predicted[p], None if actions is None else actions[p]) for p in pieces])
        if horizon in horizons:
            scores = _rank(model, episodes, episodes.first_frames[running] + horizon, start, predicted)
            metrics |= {f"{name}_{horizon}step": value for name, value in scores.items()}
    model.train(was_training)
    return metrics


def _rank(model: WorldModel, episodes: Episodes, frames: Array, start: Tensor, predicted: Tensor) -> dict[str, float]:
    targets = encode_frames(model, episodes, frames)
    if not (predicted.isfinite().all() and targets.isfinite().all()):
        raise DivergedError("the model's states are not finite, so they cannot be ranked")
    # Equal images are one state. Equal latents are not, or a collapsed encoder would leave nothing to rank.
    digests = b"".join(hashlib.sha1(episodes.frames[i].tobytes()).digest()[:8] for i in frames)
    states = torch.from_numpy(np.frombuffer(digests, np.int64).copy())
    ours, static = (ranking(guess, targets, state_ids=states) for guess in (predicted, start))
    # The authors read episodes in the alphabetical order of their numbers, and drop a last batch short of 100.
    read = sorted(range(len(frames)), key=str)[: len(frames) // 100 * 100 or None]
    theirs = paper_ranking(predicted[read], targets[read])
    return {
        "hits1": ours.hits1,
        "mrr": ours.mrr,
        "paper_hits1": theirs.hits1,
        "paper_mrr": theirs.mrr,
        "static_hits1": static.hits1,
        "static_mrr": static.mrr,
        "chance_hits1": ours.chance_hits1,
        "chance_mrr": ours.chance_mrr,
        "episodes": len(frames),
        "tied": ours.tied,
    }


def explained(z: Array, positions: Array) -> Array:
    """[slots, objects]: the R^2 of an affine map from slot to position, fitted on even rows and tested on odd."""
    inputs = np.concatenate([z, np.ones_like(z[..., :1])], -1).transpose(1, 0, 2).astype(np.float64)
    outputs = positions.reshape(len(positions), -1).astype(np.float64)
    errors = inputs[:, 1::2] @ (np.linalg.pinv(inputs[:, ::2]) @ outputs[::2]) - outputs[1::2]
    unexplained = np.square(errors).mean(1).reshape(len(inputs), *positions.shape[1:]).sum(-1)
    return (1 - unexplained / positions[1::2].var(0).sum(-1).clip(1e-12)).clip(0)


def slot_match(z: Tensor, episodes: Episodes) -> dict[str, float]:
    """The mean of `explained` over objects, with slots matched to objects one to one."""
    assert episodes.positions is not None
    if len(z) < 4 * (z.shape[2] + 1) or not z.isfinite().all():
        return {}
    fits = explained(z.cpu().numpy(), episodes.positions[episodes.first_frames])
    return {"slot_match": float(fits[linear_sum_assignment(fits, maximize=True)].sum() / fits.shape[1])}


def outcome_of(model: WorldModel, config: Config, held_out: Episodes | None) -> Outcome:
    source = config.eval_data or (
        f"the last tenth of {config.data}" if config.data else f"{config.env}, seed {config.data_seed + 1}"
    )
    protocol = {"episodes": len(held_out) if held_out else 0, "source": str(source), "horizons": list(HORIZONS)}
    world = {key: value for key in ("size", "objects") if (value := getattr(config, key))}
    return Outcome(score(model, held_out) if held_out else {}, protocol | world)
