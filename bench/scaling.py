"""Times whole commands, start-up included, at one size and at ten times that, with their peak memory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

_BRIEF = "--eval-episodes 0 --device cpu"
_THREE_TASKS = "--env reach,push,window-open --preset quick"
# What grows, its smaller size, and the command. Later commands read what earlier ones wrote.
JOBS = [
    ("Collect shapes to a file, episodes", 1000, "collect --env shapes --episodes {n} --out {scale}.h5"),
    (
        "Load them and start training",
        1000,
        "train cswm --data {scale}.h5 --env shapes --preset quick --steps 9 --out cswm{scale} " + _BRIEF,
    ),
    ("Evaluate on them", 1000, "eval cswm{scale} --data {scale}.h5 --episodes {n}"),
    (
        "Collect and rank shapes, episodes",
        10_000,
        "train cswm --env shapes --preset quick --steps 9 --eval-episodes {n}",
    ),
    (
        "Fill and save MPR's buffer, steps",
        5000,
        "train mpr --env jamesbond --steps {n} --warmup {n} --out mpr{scale} " + _BRIEF,
    ),
    ("Evaluate MPR, games", 4, "eval mpr1 --episodes {n}"),
    (
        "Fill and save CARE's buffer, steps in 3 tasks",
        1000,
        f"train care {_THREE_TASKS} --steps {{n}} --warmup {{n}} --out care{{scale}} {_BRIEF}",
    ),
    ("Evaluate CARE, episodes in 3 tasks", 5, "eval care1 --episodes {n}"),
    ("Report, runs", 10, "report runs{scale} --out report{scale}"),
]


def seconds_and_megabytes(command: str, folder: Path) -> tuple[float, float]:
    start = time.perf_counter()
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [Path(sys.executable).with_name("pyrep"), *command.split()], cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"pyrep {command} failed:\n{(folder / 'output').read_text()}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def copy_with_seeds(run: Path, count: int, folder: Path) -> None:
    config = json.loads((run / "config.json").read_text())
    for seed in range(count):
        config["settings"]["seed"] = seed
        (shutil.copytree(run, folder / str(seed)) / "config.json").write_text(json.dumps(config))


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for scale in (1, 10):
            copy_with_seeds(Path(__file__).parents[1] / "results/care-quick", 10 * scale, folder / f"runs{scale}")
        for job, size, command in JOBS:
            both = [seconds_and_megabytes(command.format(n=size * scale, scale=scale), folder) for scale in (1, 10)]
            rows.append([job, f"{size:,}", *(f"{seconds:.1f} s, {peak:,.0f} MB" for seconds, peak in both)])
            print(*rows[-1], sep="; ", file=sys.stderr, flush=True)
    print(tabulate(rows, ["Job", "Size", "At that size", "At ten times"], "github"))


if __name__ == "__main__":
    main()
