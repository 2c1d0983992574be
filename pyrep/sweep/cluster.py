"""Joins a Ray cluster, or starts one that nothing outside this machine can reach or hear from."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from pyrep.errors import InputError
from pyrep.extras import from_extra

LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 100 * 2**20  # runs return almost nothing, and Ray would reserve 30% of memory
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_USUAL_PRIORITY = {"RAY_worker_niceness": "0"}  # at Ray's 15, runs all but stop on a busy machine


@contextmanager
def loopback_only() -> Iterator[Any]:
    """Gives the ray module, set up so that nodes started meanwhile keep to this machine.

    Ray has no option for two of these steps. If its internals move, patching raises, and nothing starts.
    """
    # Otherwise Ray swaps a loopback address for the one that routes to 8.8.8.8, and listens on every interface.
    with patch.dict(os.environ, _NO_REPORTS | _USUAL_PRIORITY, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        ray = from_extra("ray", "ray")
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and usage reports off, this process asks clouds' metadata servers where it is.
            patch("ray._private.node.Node.start_api_server"),
        ):
            yield ray


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Gives the ray module. Without an address, Ray runs on this machine until the block ends."""
    with ExitStack() as stack:
        if address is None:
            # Other users of the machine can reach loopback too.
            stack.enter_context(patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)))
            ray = stack.enter_context(loopback_only())
            where = {"address": "local", "_node_ip_address": LOOPBACK, "include_dashboard": False}
            where |= {"object_store_memory": _OBJECT_STORE_BYTES}
        else:
            stack.enter_context(patch.dict(os.environ, _NO_REPORTS))
            ray, where = from_extra("ray", "ray"), {"address": address}
        if ray.is_initialized():
            raise InputError("this process is connected to Ray already: call ray.shutdown(), and give its address")
        stack.callback(ray.shutdown)
        try:
            ray.init(**where, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address or LOOPBACK}: {error}") from error
        yield ray
