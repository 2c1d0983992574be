"""Where, and in what precision, a run computes."""

import re
from collections.abc import Callable, Mapping

import torch

from pyrep.errors import InputError
from pyrep.memory import check_fits


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    return device


def build_if_fits[Model: torch.nn.Module](
    build: Callable[[], Model], sizes: Mapping[str, float], device: torch.device, copies: int = 4
) -> Model:
    """`sizes` has the bytes of all that the run holds besides its model.

    A trained weight has `copies` in all: by default itself, a gradient and Adam's two moments.
    """
    with torch.device("meta"):
        weights = sum(p.nbytes * (copies if p.requires_grad else 1) for p in build().parameters())
    sizes = {"the model": weights, **sizes}
    parts = ", ".join(f"{size / 1e9:.1f} GB for {name}" for name, size in sizes.items())
    check_fits(f"this run ({parts})", sum(sizes.values()), device)
    return build().to(device)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)
