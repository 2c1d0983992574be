"""Times an update of every preset, as short runs of the real training loop report it."""

import argparse
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from pyrep.agents import METHODS, package_of

_CSWM = {"steps": 4, "episodes": 110}
_MPR = {"env": "jamesbond", "warmup": 200, "steps": 210}
_CARE = {"warmup": 4, "steps": 16, "update_every": 1, "action_repeat": 1}


def runs_of(method: str) -> Iterator[dict[str, Any]]:
    if method == "cswm":
        for preset in ("paper", "quick"):
            yield from (_CSWM | {"env": env, "preset": preset} for env in ("shapes", "cubes", "balls", "pong"))
        variants = "no-gnn", "unfactored", "pixel-loss", "ae", "vae"
        yield from (_CSWM | {"env": "shapes", "preset": preset} for preset in variants)
    else:
        presets = importlib.import_module(f"pyrep.agents.{method}.config").PRESETS
        yield from ((_MPR if method == "mpr" else _CARE) | {"preset": preset} for preset in presets)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.presets", description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", default="cpu")
    args, rows = parser.parse_args(), []
    for method in args.methods:
        package = package_of(method)
        for settings in runs_of(method):
            with tempfile.TemporaryDirectory() as folder:
                common = {"eval_episodes": 0, "precision": args.precision, "device": args.device, "out": Path(folder)}
                timing = package.train(package.configure(**settings, **common))["timing"]
            rows.append([method, settings.get("env", "MT10"), settings["preset"], timing["update_ms"]])
    print(tabulate(rows, ["Method", "Environment", "Preset", "Update, ms"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
