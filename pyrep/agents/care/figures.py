"""Pictures of what an agent has learned."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from pyrep.agents.care.model import Agent
from pyrep.agents.care.playing import Played
from pyrep.nn import AttentionMixture, ContextEncoder


def _labels(agent: Agent) -> list[str]:
    names = [name.removesuffix("-v3")[:40] for name in agent.names]
    return [name + " (held out)" * (index >= agent.spaces.trained) for index, name in enumerate(names)]


def _heat_map(axes: Any, values: Any, title: str, rows: Sequence[str], columns: Sequence[str], **options: Any) -> None:
    axes.figure.colorbar(axes.imshow(values, **options), shrink=0.7)
    axes.set_title(title)
    # A dollar sign in a task's name is not mathematics.
    axes.set_yticks(range(len(rows)), rows, fontsize=8, parse_math=False)
    axes.set_xticks(range(len(columns)), columns, fontsize=8, parse_math=False, rotation=90)


def success_figure(agent: Agent, history: Sequence[Mapping[str, float]]) -> Figure:
    """A row for each task, and a column for each evaluation. Where tasks report no success, it shows returns."""
    kind = "success" if "success" in history[-1] else "return"
    values = [[scores.get(f"{kind}/{name}", np.nan) for scores in history] for name in agent.names]
    figure = Figure(figsize=(8, 1.6 + 0.22 * len(values)), layout="constrained")
    every = -(-len(history) // 20)
    steps = [f"{scores['step']:,}" if (len(history) - 1 - i) % every == 0 else "" for i, scores in enumerate(history)]
    limits = {"vmin": 0, "vmax": 1} if kind == "success" else {}
    _heat_map(
        figure.subplots(), values, f"{kind} after each number of steps", _labels(agent), steps, aspect="auto", **limits
    )
    return figure


@torch.no_grad()
def similarity_figure(agent: Agent) -> Figure:
    """Cosines between tasks. The diagonal is left out, so that the colours fit the rest."""
    panels: dict[str, Tensor] = {"learned contexts": agent.context()}
    if isinstance(agent.context, ContextEncoder):
        panels = {"text vectors": agent.context.vectors} | panels
    side = 3.6 + 0.12 * len(agent.names)
    figure = Figure(figsize=(1.15 * side * len(panels), side), layout="constrained")
    for axes, (title, vectors) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        units = F.normalize(vectors.double().cpu())
        _heat_map(axes, (units @ units.T).fill_diagonal_(np.nan).numpy(), title, _labels(agent), _labels(agent))
    return figure


@torch.no_grad()
def attention_figure(agent: Agent, mixture: AttentionMixture, played: Sequence[Played]) -> Figure:
    """Each encoder's weight, averaged over states from each task's evaluation."""
    rows = []
    for context, episodes in zip(agent.context(), played, strict=True):
        states = torch.as_tensor(np.stack(episodes.states), device=context.device)
        rows.append(mixture(agent.scaled(states)[None], context[None]).attention[0].mean(0).cpu().numpy())
    figure = Figure(figsize=(3.5 + 0.3 * len(rows[0]), 1.4 + 0.22 * len(rows)), layout="constrained")
    columns = [f"encoder {index + 1}" for index in range(len(rows[0]))]
    _heat_map(figure.subplots(), rows, "attention", _labels(agent), columns, aspect="auto", vmin=0)
    return figure
