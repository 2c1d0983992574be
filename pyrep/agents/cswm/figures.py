"""Pictures of what a model has learned."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pyrep.agents.cswm.evaluation import encode_frames
from pyrep.agents.cswm.model import WorldModel
from pyrep.data.episodes import Array, Episodes

_MOST_SLOTS, _FRAMES, _TRANSITIONS = 8, 2, 1500


def _picture(frame: Array) -> Array:
    """Stacked frames are shown as their mean."""
    layers = frame.reshape(*frame.shape[:2], -1, 3 if frame.shape[2] % 3 == 0 else 1)
    return np.broadcast_to(layers.mean(2) / 255, (*frame.shape[:2], 3))


def _plane(states: Array) -> Array:
    """The axes [D, 2] to draw along: the states' own, or their first two principal components."""
    if states.shape[1] <= 2:
        return np.eye(states.shape[1], 2)
    return np.linalg.eigh(np.cov(states.T)).eigenvectors[:, :-3:-1]


@torch.no_grad()
def slots_figure(model: WorldModel, episodes: Episodes) -> Figure:
    """A column for each slot: its mask over a few frames, and its latent states with their predicted moves."""
    shown = min(model.slots, _MOST_SLOTS)
    transitions = np.linspace(0, episodes.transitions - 1, min(_TRANSITIONS, episodes.transitions)).astype(int)
    frames = transitions + np.searchsorted(episodes.first_actions, transitions, "right") - 1
    z = encode_frames(model, episodes, frames)
    moved = model.step(z, None if episodes.actions is None else episodes.actions[transitions])
    examples = episodes.frames[frames[np.linspace(0, len(frames) - 1, _FRAMES).astype(int)]]
    masks = model.maps(examples).unflatten(1, (model.slots, -1)).mean(2).cpu().numpy()

    figure = Figure(figsize=(1.7 * (shown + 1), 1.8 * (_FRAMES + 1)), layout="constrained")
    grid: Any = figure.subplots(_FRAMES + 1, shown + 1, subplot_kw={"xticks": [], "yticks": [], "box_aspect": 1})
    for row, frame, slot_masks in zip(grid, examples, masks, strict=False):
        for axes in row:
            axes.imshow(_picture(frame), extent=(0, 1, 0, 1))
        for axes, mask in zip(row[1:], slot_masks, strict=False):
            # A slot may mark its object with low values as well as high ones.
            contrast = np.abs(mask - np.median(mask))
            veil = np.ones((*mask.shape, 4))
            veil[..., 3] = 0.9 * (1 - contrast / max(contrast.max(), 1e-6))
            axes.imshow(veil, extent=(0, 1, 0, 1), interpolation="nearest")
    grid[0, 0].set_title("frame")
    grid[-1, 0].axis("off")
    grid[-1, 0].text(0.5, 0.5, "latent states,\nand their\npredicted moves", ha="center", va="center")
    for slot, axes in enumerate(grid[-1, 1:]):
        grid[0, slot + 1].set_title(f"slot {slot + 1}")
        before, after = (states[:, slot].double().cpu().numpy() for states in (z, moved))
        plane = _plane(before)
        axes.add_collection(LineCollection(list(np.stack([before, after], 1) @ plane), colors="0.6", linewidths=0.4))
        axes.scatter(*(before @ plane).T, s=6, color=f"C{slot}", zorder=2)
    return figure


def horizon_figure(metrics: Mapping[str, float]) -> Figure:
    """Scores against the number of steps predicted."""
    horizons = sorted(int(name[6:-4]) for name in metrics if name.startswith("hits1_"))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2), {"hits1": "Hits@1", "mrr": "MRR"}.items(), strict=True):
        for prefix, label, style in (
            ("", "model", "o-"),
            ("static_", "do nothing", "s--"),
            ("chance_", "chance", "k:"),
        ):
            axes.plot(
                horizons, [metrics[f"{prefix}{metric}_{n}step"] for n in horizons], style, label=label, markersize=4
            )
        axes.set(title=title, xlabel="steps predicted", ylim=(-0.03, 1.03), xticks=horizons)
    axes.legend()
    return figure
