"""A folder of checkpoints. Each is one safetensors file, whose header holds the rest as JSON, and a checksum."""

import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from pyrep.errors import InputError
from pyrep.storage import atomic_file, check_format

FORMAT = 1


def _split(value: Any, tensors: dict[str, Tensor], path: str) -> Any:
    """Moves tensors and arrays into `tensors`. Everything that JSON lacks becomes a pair [kind, content]."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach().cpu().contiguous()
        return ["tensor", path]
    if isinstance(value, np.ndarray):
        tensors[path] = torch.from_numpy(value.copy())
        return ["array", path]
    if isinstance(value, Mapping):
        return {key: _split(item, tensors, f"{path}/{key}") for key, item in value.items()}
    if isinstance(value, list):
        return ["list", [_split(item, tensors, f"{path}/{index}") for index, item in enumerate(value)]]
    return value


def _joined(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case ["tensor", path]:
            return tensors[path]
        case ["array", path]:
            return tensors[path].numpy().copy()
        case ["list", items]:
            return [_joined(item, tensors) for item in items]
        case dict():
            return {key: _joined(item, tensors) for key, item in value.items()}
    return value


def _checksum(outline: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def _write(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> None:
    """They may share memory, as the weights of a shared module do."""
    seen: set[int] = set()
    own = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        own[name] = tensor.to("cpu", copy=address in seen).contiguous()
        seen.add(address)
    path.parent.mkdir(exist_ok=True)
    try:
        with atomic_file(path) as partial:
            safetensors.torch.save_file(own, partial, {"format": str(FORMAT), **header})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if header.get("format", "").isdecimal():
            try:
                check_format(int(header["format"]), FORMAT)
            except InputError as error:
                raise InputError(f"cannot open {path}: {error}") from error
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118


class Checkpoints:
    """Keeps the last two, so that one is left if the other turns out damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights = path / "model.safetensors"
        """The trained model alone, which outlasts the others."""
        self._good: Path | None = None

    def files(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("state-" + "[0-9]" * 8 + ".safetensors"), reverse=True)

    def save(self, state: Mapping[str, Any]) -> None:
        files, tensors = self.files(), {}  # type: ignore[var-annotated]
        outline = json.dumps(_split(state, tensors, ""))
        path = self.path / f"state-{int(files[0].stem[6:]) + 1 if files else 1:08}.safetensors"
        self.remove(keep=self._good)  # first, so that the disk never holds three
        _write(path, tensors, {"outline": outline, "checksum": _checksum(outline, tensors)})
        self._good = path

    def latest(self) -> Any:
        """The newest state that is whole, or None."""
        for path in self.files():
            try:
                tensors, header = _read(path)
                if header["checksum"] == _checksum(header["outline"], tensors):
                    self._good = path
                    return _joined(json.loads(header["outline"]), tensors)
            except (SafetensorError, KeyError, FileNotFoundError):
                pass
            print(f"{path} is damaged, and is passed over.", file=sys.stderr)
        return None

    def save_weights(self, weights: Mapping[str, Tensor]) -> None:
        _write(self.weights, weights, {})

    def load_weights(self) -> dict[str, Tensor]:
        try:
            return _read(self.weights)[0]
        except SafetensorError as error:
            raise InputError(f"{self.weights} is damaged: {error}") from error

    def remove(self, keep: Path | None = None) -> None:
        """Also what a killed process left half written."""
        for path in {*self.files(), *self.path.glob(".*")} - {keep}:
            path.unlink()
