"""Holds back Ctrl-C and SIGTERM until a run has saved itself."""

import signal
import threading
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class HeldSignals:
    """On leaving, delivers the signal that came, so that it has its usual effect. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.caught: int | None = None
        self._handlers: dict[int, Any] = {}

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            heeded = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._note) for number in heeded}

    def release(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}

    def _note(self, number: int, _: Any) -> None:
        if self.caught == number == signal.SIGINT:
            self.caught = None
            raise KeyboardInterrupt
        self.caught = number

    def __enter__(self) -> "HeldSignals":
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        self.release()
        if self.caught is not None and not isinstance(error, Exception):  # a failure to save must be seen
            signal.raise_signal(self.caught)
