"""Ending a wait on an env that has hung in the main thread, whatever its code does.

Three things are tried in turn. A signal raises in the hung code. If that is swallowed, or never handled, the
watching thread saves the run and ends the process. If the env does not even let that thread run, a small
process of its own kills this one. Time is counted in ticks, so a suspended job has not hung.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from toolkit.errors import WorkerFailed, notice

_TICK, _GRACE = 0.25, 5.0
_SIGNAL = signal.SIGURG  # envs use the alarm for time limits of their own
_LAST_RESORT = """
import os, select, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
parent, file, last, silent = os.getppid(), int(sys.argv[1]), b"", 0
while not select.select([0], [], [], 1)[0] and os.getppid() == parent:
    now = os.pread(file, 40, 0)
    last, silent = now, silent + 1 if now == last else 0
    if 0 < float(now[:20] or 0) < silent:
        print("error: The env has hung in native code. The latest checkpoint stands.", file=sys.stderr)
        os.kill(parent, signal.SIGKILL)
"""


class _Hung(BaseException):
    """`except Exception` in an env does not catch it."""


class _Watch:
    def __init__(self) -> None:
        self.wait: tuple[str, float] | None = None  # who is waited for, and for how long
        self.silent = 0.0
        self.users = 0
        self.last_words: list[Callable[[BaseException], None]] = []
        self.also_beat: Callable[[], object] | None = None
        self._count = 0

    def start(self, held: ExitStack) -> None:
        held.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, self._ring))
        self._file = held.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        command = [sys.executable, "-I", "-S", "-c", _LAST_RESORT, str(self._file)]
        helper = held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[self._file]))
        held.callback(helper.kill)
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=[stop], name="watchdog", daemon=True)
        thread.start()
        held.callback(thread.join)
        held.callback(stop.set)

    def publish(self) -> None:
        self._count += 1
        limit = self.wait[1] + 2 * _GRACE if self.wait else 0
        with suppress(OSError):
            os.pwrite(self._file, b"%20g%20d" % (limit, self._count), 0)

    def _ring(self, *_: object) -> None:
        if self.wait and self.silent > self.wait[1]:
            raise _Hung

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK):
            self.publish()
            self.silent += _TICK
            if (wait := self.wait) is None or self.silent <= wait[1]:
                continue
            if self.silent <= wait[1] + _GRACE:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                continue
            try:
                for save in self.last_words[-1:]:
                    save(WorkerFailed.hung(*wait))
                notice(f"error: {WorkerFailed.hung(*wait)}")
            finally:
                os._exit(1)


_WATCH = _Watch()


def beat() -> None:
    """Show that the env is making progress."""
    _WATCH.silent = 0.0
    if _WATCH.also_beat:
        _WATCH.also_beat()


def beat_also(function: Callable[[], object]) -> None:
    """For a worker, which the main process watches."""
    _WATCH.also_beat = function


@contextmanager
def watching(last_words: Callable[[BaseException], None] | None = None) -> Iterator[None]:
    """Keeps the watchers alive between waits. `last_words` is called if the process has to be ended."""
    with ExitStack() as held:
        if threading.current_thread() is threading.main_thread():
            if not _WATCH.users:
                _WATCH.start(_WATCHERS)
            _WATCH.users += 1
            held.callback(_leave)
            if last_words:
                _WATCH.last_words.append(last_words)
                held.callback(_WATCH.last_words.remove, last_words)
        yield


_WATCHERS = ExitStack()


def _leave() -> None:
    _WATCH.users -= 1
    if not _WATCH.users:
        _WATCHERS.close()


@contextmanager
def watchdog(name: str, timeout: float) -> Iterator[None]:
    """Inside, `timeout` seconds with no `beat` raise `WorkerFailed`. It stands aside in other threads."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with watching():
        outer = _WATCH.wait
        try:
            try:
                _WATCH.silent, _WATCH.wait = 0.0, (name, timeout)
                _WATCH.publish()
                yield
            finally:
                _WATCH.silent, _WATCH.wait = 0.0, outer
                _WATCH.publish()
        except _Hung as hung:
            raise WorkerFailed.hung(name, timeout).with_traceback(hung.__traceback__) from None
