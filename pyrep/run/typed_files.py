"""Reads the TOML files that users type."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pyrep.errors import InputError
from pyrep.run.config import hints_of

_MOST_BYTES = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    """In UTF-8, 16 or 32, with or without a byte order mark, and with any line endings."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES // 2**20} MiB")
        return tomllib.loads(data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: save it as UTF-8 ({error})") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def with_plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be spelt as flags are, with hyphens."""
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in plain:
            raise InputError(f"{name} is given twice")
        plain[name] = value
    return plain


def settings_in(table: Mapping[str, Any], kind: type, file: Path) -> dict[str, Any]:
    """The table as settings for the config class `kind`. Paths count from the file's own folder."""
    paths = {name for name, hint in hints_of(kind).items() if Path in get_args(hint)}
    return {
        key: file.expanduser().parent / Path(value).expanduser() if key in paths and isinstance(value, str) else value
        for key, value in with_plain_keys(table).items()
    }
