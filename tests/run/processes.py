"""Real processes to stop and kill."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import psutil


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.003)
    return result


@contextmanager
def pyrep_process(command, ctrl_c=signal.SIG_DFL):
    """`ctrl_c` is not inherited, since a test run in the background ignores it."""
    options = {"preexec_fn": partial(signal.signal, signal.SIGINT, ctrl_c)}
    arguments = [sys.executable, "-m", "pyrep", *command.split()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def checkpoints(run):
    return sorted((run / "checkpoints").glob("state-*"))


def saves(run):
    return max((int(path.stem[6:]) for path in checkpoints(run)), default=0)


def wait_for_saves(process, run, count):
    wait_until(lambda: saves(run) >= count or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
