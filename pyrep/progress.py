"""The progress bar."""

from threading import RLock

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg, unused-ignore]
    """tqdm's own lock is a named semaphore, which Python reports as leaked when SIGTERM ends the process."""


Bar.set_lock(RLock())
