"""Hands a sweep's unfinished runs to Ray, and waits for them."""

import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from pyrep.errors import InputError
from pyrep.progress import Bar
from pyrep.run.folder import RunFolder
from pyrep.run.lock import is_locked, locked
from pyrep.run.signals import HeldSignals
from pyrep.sweep.cluster import connected
from pyrep.sweep.plan import Job, Plan
from pyrep.sweep.worker import work

_SECONDS_TO_SAVE = 120


class Tally(NamedTuple):
    finished: list[Path]
    """Also those that were finished before."""
    failed: dict[Path, str]


def state_of(folder: Path) -> str:
    if not RunFolder.exists(folder):
        return "new"
    try:
        return "started" if RunFolder(folder).read_results() is None else "finished"
    except InputError:
        return "damaged"


def run_sweep(plan: Plan, address: str | None = None) -> Tally:
    """Runs on this machine, or on the Ray cluster at `address`. A run that fails does not stop the others."""
    (plan.out / "logs").mkdir(parents=True, exist_ok=True)
    with locked(plan.out):
        tally, waiting = Tally([], {}), []
        for job in plan.jobs:
            folder = plan.out / job.name
            tally.finished.append(folder) if state_of(folder) == "finished" else waiting.append(job)
        print(f"{len(waiting)} of {len(plan.jobs)} runs are left, in {plan.out}", file=sys.stderr, flush=True)
        if waiting:
            # Outermost, so that a signal takes its effect only once Ray has shut down.
            with HeldSignals() as signals, connected(address) as ray:
                signals.hold()
                _collect(ray, _submit(ray, plan, waiting, local=address is None), tally, signals)
                signals.release()
        return tally


def _submit(ray: Any, plan: Plan, jobs: list[Job], *, local: bool) -> dict[Any, Path]:
    options, have = plan.options, ray.cluster_resources()
    gpus = float("GPU" in have) if options.gpus is None else options.gpus
    for kind, wanted in (("CPU", options.cpus), ("GPU", gpus)):
        if not any(node["Resources"].get(kind, 0) >= wanted for node in ray.nodes() if node["Alive"]):
            shortage = f"each run asks for {wanted:g} {kind}s, which is more than any node has"
            if local:
                raise InputError(shortage)
            print(f"Waiting for the cluster to grow: {shortage}.", file=sys.stderr, flush=True)
    # A new process for each run, so that none inherits another's memory.
    task = ray.remote(num_cpus=options.cpus, num_gpus=gpus, max_retries=options.retries, max_calls=1)(work)
    return {task.remote(job, plan.out, options.cpus, "cuda" if gpus else "cpu"): plan.out / job.name for job in jobs}


def _collect(ray: Any, running: dict[Any, Path], tally: Tally, signals: HeldSignals) -> None:
    done = len(tally.finished)
    with Bar(total=done + len(running), initial=done, unit="run", smoothing=0, disable=None) as bar:
        while running and not signals.caught:
            if not any(node["Alive"] for node in ray.nodes()) and not signals.caught:
                raise ChildProcessError("Ray has no node left. The same command goes on from the last checkpoints")
            for reference in ray.wait(list(running), timeout=0.5)[0]:
                folder = running.pop(reference)
                try:
                    failure = ray.get(reference)
                except ray.exceptions.RayError as error:
                    failure = str(error)
                tally.failed.update({folder: failure}) if failure else tally.finished.append(folder)
                bar.update()
                verdict = f"failed: {failure}" if failure else "finished"
                bar.write(f"{folder.name} {verdict} ({len(running)} left)", sys.stderr)
    if running:
        for reference in reversed(running):  # those in the queue first, or they would take the freed places
            ray.cancel(reference)  # which a run sees as Ctrl-C
        # Not ray.wait, which never returns if the signal has also stopped Ray.
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while time.monotonic() < deadline and any(map(is_locked, filter(RunFolder.exists, running.values()))):
            time.sleep(0.1)
        print("Stopped. The same command goes on from here.", file=sys.stderr, flush=True)
