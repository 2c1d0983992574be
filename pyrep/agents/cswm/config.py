"""C-SWM's settings, and the presets of each world."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pyrep.run.config import Count, Fraction, Natural, Positive, RunConfig, Seed, Unsigned, build_config

World = Literal["shapes", "cubes", "balls", "pong", "space_invaders"]
ActionMode = Literal["per-slot", "copied", "none"]
Extractor = Literal["small", "medium", "large"]


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Trains a contrastive structured world model.

    Presets: paper and quick; the ablations no-gnn, unfactored and pixel-loss; the baselines ae and vae.
    """

    env: World | None = None
    """The world to collect data from. With --data, only its settings are used."""
    data: Path | None = None
    """Train on this HDF5 or .npz file."""
    eval_data: Path | None = None
    """Evaluate on this file. With --data alone, the last tenth of that is held out."""
    episodes: Count
    """Training episodes to collect."""
    episode_steps: Count
    """Steps in each of them."""
    eval_episodes: Natural
    """Episodes to evaluate on, at most. 0 skips evaluation."""
    data_seed: Seed = 1
    """Seeds the training episodes. Evaluation episodes use the next seed."""
    size: Count | None = None
    """Cells along the side of a grid, or the box of balls in tens of pixels. Default: 5."""
    objects: Count | None = None
    """Objects in shapes, cubes or balls. Default: 5, 5 and 3. Slots follow it."""

    extractor: Extractor
    """The convolutions that give each slot its map: at a tenth, a fifth or all of the image's resolution."""
    conv_width: Count = 32
    """Channels in the extractor's hidden layers."""
    slots: Count
    """Object slots, K."""
    feature_maps: Count = 1
    """Maps for each slot."""
    dim: Count
    """Latent values for each slot, D."""
    width: Count = 512
    """Width of the three MLPs."""
    actions: ActionMode
    """per-slot: action K * A + a goes to one slot. copied: every slot gets it. none: ignored."""
    messages: bool = True
    """Pass messages between slots."""
    factored: bool = True
    """Keep slots apart. Otherwise one MLP sees all maps, and gives one state of K * D values."""

    objective: Literal["contrastive", "pixels", "ae", "vae"] = "contrastive"
    """pixels: decode the next frame. ae, vae: train an autoencoder for half the steps, then its transition."""
    negatives: Literal["shuffled", "all", "time-aligned", "same-episode", "mixed"] = "shuffled"
    """One other sample of the batch, all of them, the same step of any episode, another step of this one, or
    (mixed) that half of the time and any frame otherwise."""
    anchor: Literal["next", "current"] = "next"
    """The state that negatives are pushed from: next as in the paper, or current as in the authors' code."""
    margin: Unsigned = 1.0
    """The hinge's margin, gamma."""
    sigma: Positive = 0.5
    """The energy is the squared distance over 2 sigma^2."""

    shared_statistics: bool = False
    """Normalise current and next frames as one batch. Apart, as in the authors' code, BatchNorm can tell them from
    each other in training but not in evaluation, which wrecks a model if episodes start or end in a typical way."""

    steps: Count
    """Updates."""
    batch_size: Count = 1024
    """Transitions in each update."""
    learning_rate: Positive = 5e-4
    """Adam's rate."""
    decay_share: Fraction = 0.2
    """The share of the run, at its end, over which the rate falls to zero."""


_GRID = {
    "episodes": 1000,
    "episode_steps": 100,
    "eval_episodes": 10_000,
    "slots": 5,
    "dim": 2,
    "actions": "per-slot",
    "steps": 9800,
}
_VIDEO = {
    "episodes": 1000,
    "episode_steps": 10,
    "eval_episodes": 100,
    "slots": 3,
    "dim": 4,
    "actions": "copied",
    "steps": 2000,
    "extractor": "medium",
}
_PAPER: dict[str | None, dict[str, Any]] = {
    "shapes": _GRID | {"extractor": "small"},
    "cubes": _GRID | {"extractor": "large", "data_seed": 3},
    "balls": _VIDEO | {"episodes": 5000, "eval_episodes": 1000, "actions": "none", "steps": 4900},
    "pong": _VIDEO,
    "space_invaders": _VIDEO,
    None: _VIDEO | {"slots": 5, "eval_episodes": 10_000, "shared_statistics": True},
}

# Small batches make the one-negative hinge too noisy. "all" is its average, so it needs far fewer updates.
_SMALL = {"width": 128, "batch_size": 128, "learning_rate": 1e-3, "decay_share": 0.4, "negatives": "all", "steps": 4000}
_PATCHES = _SMALL | {"extractor": "small", "conv_width": 64}
_QUICK: dict[str | None, dict[str, Any]] = {
    "shapes": _SMALL,
    "cubes": _PATCHES | {"steps": 5000},
    "balls": _PATCHES | {"steps": 10_000, "learning_rate": 2e-3},
    "pong": _PATCHES | {"steps": 2000, "shared_statistics": True},
    "space_invaders": _PATCHES | {"steps": 2000, "shared_statistics": True},
    None: _PATCHES,
}

_WHOLE_SCENE = {"factored": False, "slots": 32, "dim": 1}
_VARIANTS: dict[str, dict[str, Any]] = {
    "paper": {},
    "no-gnn": {"messages": False},
    "unfactored": {"factored": False},
    "pixel-loss": {"objective": "pixels"},
    "ae": _WHOLE_SCENE | {"objective": "ae"},
    "vae": _WHOLE_SCENE | {"objective": "vae"},
}


def configure(**settings: Any) -> Config:
    """The settings of `env` and `preset`, overridden by any others that are given."""
    env = settings.get("env") if settings.get("env") in list(_PAPER) else None
    base = _PAPER[env] | ({"slots": settings["objects"]} if settings.get("objects") else {})
    return build_config(Config, base, _VARIANTS | {"quick": _QUICK[env]}, settings)
