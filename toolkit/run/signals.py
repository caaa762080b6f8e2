"""Stopping on SIGINT, SIGTERM and SIGHUP at a point where the state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(BaseException):
    """Unwinds a run that a signal has asked to stop."""


class Signals:
    """Holds a signal back while an update or a save is under way. A second Ctrl-C does not wait.

    TorchRL's `StopOnSignal` only sets a flag, which would leave the user waiting on a slow or hung env.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as under nohup
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}

    def restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def ignore(self) -> None:
        """Let nothing interrupt the last save."""
        for number in self._previous:
            signal.signal(number, lambda *_: None)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For waits that change nothing that is saved."""
        self._interruptible = True
        try:
            if self.received is not None:
                raise Stopped
            yield
        finally:
            self._interruptible = False
            for number in self._previous:  # Ray, and some simulators, put in handlers of their own
                signal.signal(number, self._handle)

    def exit(self) -> BaseException:
        """What Python itself would raise or return for the signal."""
        return (
            KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + (self.received or 0))
        )

    def _handle(self, number: int, _: object) -> None:
        insists = self.received == number == signal.SIGINT
        self.received = self.received or number
        if self._interruptible or insists:
            self._interruptible = False
            raise Stopped
