"""A run's folder: config.json, metrics.jsonl, checkpoints/ and results.json."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from torch import nn

from pyrep.doctor import describe
from pyrep.errors import InputError
from pyrep.run.config import RunConfig
from pyrep.run.device import resolve_device
from pyrep.storage import atomic_file, check_format

FORMAT = 1

Model = TypeVar("Model", bound=nn.Module)


def check_unused(out: Path | None) -> None:
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use, and a run never overwrites anything: choose another --out")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, default=str, allow_nan=False) + "\n"


class RunFolder:
    """Opens an existing run. `create` starts one."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        try:
            record = json.loads((self.path / "config.json").read_bytes())
            check_format(record["format"], FORMAT)
            self.method: str = record["method"]
            self.settings: dict[str, Any] = record["settings"]
            self.facts: dict[str, Any] = record["facts"]
            """What the agent learned from its data or environment, and needs to rebuild its model."""
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot open the run {self.path}: {error}") from error

    @classmethod
    def create(cls, method: str, name: str, config: RunConfig, facts: Mapping[str, Any]) -> Self:
        """In `config.out`, or else in the first free runs/METHOD-NAME-N."""
        check_unused(config.out)
        path = config.out or _claim_folder(f"{method}-{''.join(c if c.isalnum() else '_' for c in name)[:40]}")
        (path / "checkpoints").mkdir(parents=True)  # fails for the second of two runs that race to one folder
        settings = {key: value.resolve() if isinstance(value, Path) else value for key, value in asdict(config).items()}
        with atomic_file(path / "config.json") as partial:
            partial.write_text(as_json({"format": FORMAT, "method": method, "settings": settings, "facts": facts}))
        return cls(path)

    def expect(self, method: str) -> Self:
        if self.method != method:
            raise InputError(f"{self.path} is a run of {self.method}, not of {method}")
        return self

    def log(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def save_model(self, model: nn.Module) -> None:
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
        with atomic_file(self.path / "checkpoints" / "model.safetensors") as partial:
            partial.write_bytes(safetensors.torch.save(tensors))

    def load_model(self, build: Callable[[dict[str, Any], dict[str, Any]], Model], device: str) -> Model:
        """`build(settings, facts)` with the run's weights, in eval mode and without gradients."""
        with torch.random.fork_rng([]):  # loading must not move the caller's random stream
            model = build(self.settings, self.facts)
        try:
            model.load_state_dict(safetensors.torch.load_file(self.path / "checkpoints" / "model.safetensors"))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.path} has no usable weights: {error}") from error
        return model.to(resolve_device(device)).eval().requires_grad_(False)

    def results(
        self, metrics: Mapping[str, float], timing: Mapping[str, float], protocol: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "method": self.method,
            "run": str(self.path),
            "metrics": dict(metrics),
            "timing": dict(timing),
            "protocol": dict(protocol),
            "machine": describe(),
        }

    def write_results(self, results: Mapping[str, Any]) -> None:
        with atomic_file(self.path / "results.json") as partial:
            partial.write_text(as_json(results))

    def timing_since(self, started: float) -> dict[str, float]:
        """An evaluation's own wall time, with the training's update time if there was any."""
        path = self.path / "results.json"
        training = json.loads(path.read_bytes())["timing"] if path.exists() else {}
        return training | {"wall_s": time.perf_counter() - started}


def _claim_folder(stem: str) -> Path:
    for number in count(1):
        try:
            (path := Path("runs") / f"{stem}-{number}").mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
