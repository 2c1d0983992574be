"""Reads checkpoints of the authors' code, github.com/tkipf/c-swm."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrep.agents.cswm.config import ActionMode, configure
from pyrep.agents.cswm.extractor import CONVS, REDUCTION
from pyrep.agents.cswm.model import Spaces, WorldModel
from pyrep.errors import InputError
from pyrep.run.folder import RunFolder

_RENAMES = {
    "obj_encoder.fc1": "encoder.0",
    "obj_encoder.fc2": "encoder.2",
    "obj_encoder.ln": "encoder.3",
    "obj_encoder.fc3": "encoder.5",
    "transition_model.edge_mlp": "transition.edge",
    "transition_model.node_mlp": "transition.node",
    **{f"obj_extractor.cnn{i + 1}": f"extractor.convs.{i}" for i in range(4)},
    **{f"obj_extractor.ln{i + 1}": f"extractor.norms.{i}" for i in range(3)},
}


def our_name(theirs: str) -> str:
    return re.sub("|".join(map(re.escape, _RENAMES)), lambda match: _RENAMES[match[0]], theirs.removeprefix("module."))


def model_from(weights: Mapping[str, Tensor], actions: ActionMode | None = None, **settings: Any) -> WorldModel:
    """Sizes come from the tensors. The action mode cannot, so by default it is the authors' for that extractor."""
    state = {our_name(name): tensor for name, tensor in weights.items()}
    conv_width, channels, kernel, _ = state["extractor.convs.0.weight"].shape
    extractor = {convs[0].kernel: name for name, convs in CONVS.items()}[kernel]
    slots = len(state[f"extractor.convs.{len(CONVS[extractor]) - 1}.weight"])
    (width, features), dim = state["encoder.0.weight"].shape, len(state["encoder.5.weight"])
    side = math.isqrt(features)
    if side**2 != features:
        raise InputError(f"its maps have {features} pixels, so its images were not square, and their shape is unknown")
    action_size = state["transition.node.0.weight"].shape[1] - dim
    if slots > 1 or action_size >= width:
        action_size -= width
    if slots == 1:  # it gets no messages
        state = {name: tensor for name, tensor in state.items() if not name.startswith("transition.edge")}
        state["transition.node.0.weight"] = state["transition.node.0.weight"][:, : dim + action_size]
    if (actions == "none") != (action_size == 0) and actions is not None:
        raise InputError(f"it takes {action_size} action values per slot, which does not fit --actions {actions}")
    actions = "none" if action_size == 0 else actions or ("copied" if extractor == "medium" else "per-slot")

    sizes = {"extractor": extractor, "conv_width": conv_width, "slots": slots, "dim": dim, "width": width}
    config = configure(**sizes, actions=actions, anchor="current", shared_statistics=False, **settings)
    side *= REDUCTION[extractor]
    model = WorldModel(config, Spaces(channels, side, side, action_size * (slots if actions == "per-slot" else 1)))
    model.load_state_dict(state)
    return model


def import_checkpoint(
    checkpoint: str | PathLike[str], out: str | PathLike[str] | None = None, *, actions: ActionMode | None = None
) -> Path:
    """Makes a run from the authors' model.pt, without running any pickled code. Returns its folder."""
    path = Path(checkpoint).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        weights = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # damaged pickles raise almost anything
        raise InputError(f"{path} is damaged, or holds more than tensors, and only tensors are loaded") from error
    try:
        model = model_from(weights, actions, out=out and Path(out))
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a state dict of the authors' C-SWM: {error}") from error
    with RunFolder.create("cswm", "imported", model.config, {"spaces": asdict(model.spaces)}) as folder:
        folder.checkpoints.save_weights(model.state_dict())
    return folder.path
