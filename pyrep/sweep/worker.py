"""What a Ray worker does for one run. It may be called again after any crash."""

import signal
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from pyrep.agents import package_of
from pyrep.errors import BusyError, DivergedError, InputError
from pyrep.run.folder import RunFolder
from pyrep.sweep.plan import Job

_SECONDS_FOR_A_LOST_WORKER_TO_END = 120


def work(job: Job, out: Path, threads: int, device: str) -> str | None:
    """Finishes the run. Returns why it failed, if it did."""
    if not (out / "logs").is_dir():
        return f"a node cannot see {out}. Every node needs it, at that path, on a shared file system"
    # Ray cancels a run through Ctrl-C, which a cluster that a script started in the background would ignore.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (out / "logs" / f"{job.name}.log").open("a", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        try:
            import torch

            torch.set_num_threads(threads)
            _finish(job, out / job.name, device if job.settings["device"] == "auto" else job.settings["device"])
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            return str(error) if isinstance(error, InputError | DivergedError | OSError) else repr(error)
    return None


def _finish(job: Job, folder: Path, device: str) -> None:
    agent, deadline = package_of(job.method), time.monotonic() + _SECONDS_FOR_A_LOST_WORKER_TO_END
    while True:
        try:
            if RunFolder.exists(folder):
                agent.resume(folder, device=device)
            else:
                agent.train(agent.configure(**job.settings | {"out": folder, "device": device}))
            return
        except BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)
