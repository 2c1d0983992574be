"""A run's folder: config.json, metrics.jsonl, checkpoints/ and results.json."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pyrep.errors import InputError
from pyrep.run.config import RunConfig
from pyrep.run.lock import locked
from pyrep.storage import atomic_file, check_format

if TYPE_CHECKING:  # reports and sweeps read folders without waiting for torch
    from torch import nn

    from pyrep.run.checkpoints import Checkpoints

FORMAT = 1


class Outcome(NamedTuple):
    metrics: Mapping[str, float]
    protocol: Mapping[str, Any]
    """Scores are comparable only if this is the same."""


def check_unused(out: Path | None) -> None:
    """What a run leaves if it is killed before it has a config does not count."""
    if out is None or not out.exists():
        return
    if not out.is_dir() or {*out.iterdir()} - {out / ".lock", *out.glob(".*.config.json")}:
        hint = f", or go on with `pyrep resume {out}`" if RunFolder.exists(out) else ""
        raise InputError(f"{out} is in use, and a run never overwrites anything: choose another --out{hint}")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, default=str, allow_nan=False) + "\n"


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """Without `out`, since a folder may be moved."""
    settings = {key: value for key, value in vars(config).items() if key != "out"}
    return {key: str(value.resolve()) if isinstance(value, Path) else value for key, value in settings.items()}


class RunFolder:
    """Opens an existing run. `create` starts one."""

    def __init__(self, path: str | PathLike[str], method: str | None = None) -> None:
        """If `method` is given, the run must be one of that."""
        self.path = Path(path).expanduser()
        with self._reading("config.json") as record:
            self.method: str = record["method"]
            self.settings: dict[str, Any] = dict(record["settings"])
            self.facts: dict[str, Any] = dict(record["facts"])
            """What the agent learned from its data or environment, and needs to rebuild its model."""
        if method not in (None, self.method):
            raise InputError(f"{self.path} is a run of {self.method}, not of {method}")
        self.step: int | None = self.settings.get("steps")
        """Where the weights that were last loaded come from."""

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / "config.json").is_file()

    @classmethod
    @contextmanager
    def create(cls, method: str, name: str, config: RunConfig, facts: Mapping[str, Any]) -> Iterator[Self]:
        """In `config.out`, or else in the first free runs/METHOD-NAME-N. It is locked meanwhile."""
        check_unused(config.out)
        path = config.out or _claim_folder(f"{method}-{''.join(c if c.isalnum() else '_' for c in name)[:40]}")
        path.mkdir(parents=True, exist_ok=True)
        with locked(path):
            check_unused(path)  # another process may have been quicker
            record = {"format": FORMAT, "method": method, "settings": stored_settings(config), "facts": facts}
            with atomic_file(path / "config.json") as partial:
                partial.write_text(as_json(record))
            yield cls(path)

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from pyrep.run.checkpoints import Checkpoints

        return Checkpoints(self.path / "checkpoints")

    def check_facts(self, facts: Mapping[str, Any]) -> None:
        for key, value in json.loads(as_json(facts)).items():
            if self.facts.get(key) != value:
                raise InputError(f"cannot resume {self.path}: its inputs have changed, and differ in {key!r}")

    def load_model[Model: "nn.Module"](
        self, build: Callable[[dict[str, Any], dict[str, Any]], Model], device: str
    ) -> Model:
        """`build(settings, facts)` with the run's latest weights, in eval mode and without gradients."""
        import torch

        from pyrep.run.device import resolve_device

        with torch.random.fork_rng([]):  # loading must not move the caller's random stream
            model = build(self.settings, self.facts)
        if self.checkpoints.weights.exists():
            weights = self.checkpoints.load_weights()
        elif (saved := self.checkpoints.latest()) is not None:
            weights, self.step = saved["model"], saved["monitor"]["step"]
        else:
            raise InputError(f"{self.path} has no weights yet. If it has stopped, `pyrep resume {self.path}` goes on")
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"the weights in {self.path} do not fit its settings: {error}") from error
        return model.to(resolve_device(device)).eval().requires_grad_(False)

    def results(self, outcome: Outcome, timing: Mapping[str, float]) -> dict[str, Any]:
        from pyrep.doctor import describe

        return {
            "format": FORMAT,
            "method": self.method,
            "run": str(self.path),
            "step": self.step,
            "metrics": dict(outcome.metrics),
            "timing": dict(timing),
            "protocol": dict(outcome.protocol),
            "machine": describe(),
        }

    def write_results(self, results: Mapping[str, Any]) -> None:
        with atomic_file(self.path / "results.json") as partial:
            partial.write_text(as_json(results))

    def read_results(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        if not (self.path / "results.json").exists():
            return None
        with self._reading("results.json") as results:
            return (
                results
                | {key: dict(results[key]) for key in ("metrics", "timing", "protocol")}
                | {"run": str(self.path)}
            )

    def read_log(self) -> list[dict[str, float]]:
        """Without a last row that is still being written."""
        path = self.path / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        except ValueError as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def timing_since(self, started: float) -> dict[str, float]:
        """An evaluation's own wall time, with the training's update time if there was any."""
        return (self.read_results() or {}).get("timing", {}) | {"wall_s": time.perf_counter() - started}

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        try:
            record = json.loads((self.path / name).read_bytes())
            check_format(record["format"], FORMAT)
            yield record
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot open the run {self.path}: {name}: {error}") from error


def _claim_folder(stem: str) -> Path:
    for number in count(1):
        try:
            (path := Path("runs") / f"{stem}-{number}").mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
