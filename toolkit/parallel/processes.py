"""Child processes that never outlive a run, and never fail in silence."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from toolkit.errors import WorkerFailed
from toolkit.parallel.forkserver import CONTEXT, launching
from toolkit.parallel.isolation import SECONDS_TO_CLOSE, remember_start_folder, return_to_start_folder
from toolkit.parallel.watchdog import beat_also

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class _Leave(SystemExit):
    """Unwinds a child, so that its envs are closed."""


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise _Leave


class _Failure(NamedTuple):
    traceback: str


def usable_cpus() -> int:
    """The cores that this process may use, within its container's CPU quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = _CPU_QUOTA.read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


class Link:
    """A child's end of its line to the main process."""

    def __init__(self, connection: Connection, beats: Any, index: int) -> None:
        self._connection, self._beats, self.index = connection, beats, index

    def attach(self) -> None:
        """Call first in the child. It gets one thread, and closes its envs and ends when told to."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, _leave)
        remember_start_folder()
        torch.set_num_threads(1)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        self.beat()

    def plays(self) -> None:
        """Call in a child whose job is to step envs."""
        os.dup2(2, 1)  # standard output is for results
        beat_also(self.beat)

    def beat(self) -> None:
        """Show that the child is still making progress."""
        self._beats[self.index] = time.monotonic()

    def send(self, message: Any) -> None:
        self._beats[self.index] = math.inf
        self._connection.send(message)

    def poll(self) -> bool:
        return self._connection.poll()

    def receive(self) -> Any:
        self._beats[self.index] = math.inf  # waiting for the main process is not hanging
        message = self._connection.recv()
        self.beat()
        return message

    def receive_after_changes(self, change: Callable[[dict[str, Any]], object]) -> Any:
        """The next message that is not a dict. Those before it are changes to the envs."""
        while isinstance(message := self.receive(), dict):
            change(message)
        return message

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Send an exception's traceback to the main process, which raises it, and end this one."""
        try:
            yield
        except _Leave:
            raise
        except (Exception, SystemExit):
            signal.signal(signal.SIGTERM, lambda *_: None)
            with suppress(OSError):
                self._connection.send(_Failure(traceback.format_exc()))
            raise SystemExit(1) from None


class Children:
    """The main process's lines to some children. Waiting on them also watches them."""

    def __init__(
        self, count: int, timeout: float, role: str = "Worker", first: int = 0, pin_from: int | None = None
    ) -> None:
        """With `pin_from`, this process takes that core and the children take the ones after it."""
        self._timeout, self._pin_from = timeout, pin_from
        self._names = [f"{role} {first + index}" for index in range(count)]
        self._own_cores: set[int] | None = None
        self.count = count
        self._connections: list[Connection] = []
        self._processes: Sequence[Any] = []

    def open(self) -> None:
        """Make new lines, for children that are about to start."""
        return_to_start_folder()
        self._beats = CONTEXT.RawArray("d", [math.inf] * self.count)
        pipes = [CONTEXT.Pipe() for _ in range(self.count)]
        self._connections = [ours for ours, _ in pipes]
        self.links = [Link(theirs, self._beats, index) for index, (_, theirs) in enumerate(pipes)]

    def start(self, target: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
        """Run `target(link, *arguments)` in each child."""
        self.open()
        pairs = zip(self.links, arguments, strict=True)
        processes = [CONTEXT.Process(target=_serve, args=(target, link, *rest)) for link, rest in pairs]
        with launching():
            for process in processes:
                process.start()
        self.watch(processes)

    def watch(self, processes: Sequence[Any]) -> None:
        """Take charge of the started processes, one for each link."""
        self._processes = processes
        for link in self.links:
            link._connection.close()  # now a child's death closes its line
        if self._pin_from is not None:
            self._own_cores = os.sched_getaffinity(0)
            cores = sorted(self._own_cores)
            for place, pid in enumerate([0, *(process.pid for process in processes)], self._pin_from):
                os.sched_setaffinity(pid, {cores[place % len(cores)]})

    def send(self, index: int, message: Any) -> None:
        with suppress(OSError):  # the next `receive` says why the child has gone
            self._connections[index].send(message)

    def broadcast(self, message: Any) -> None:
        for index in range(self.count):
            self.send(index, message)

    def receive(self) -> list[tuple[int, Any]]:
        """Wait for a message, and return one from each child that has sent any."""
        while True:
            ready = wait(self._connections, min(1.0, self._timeout))
            self._require_progress()
            if ready:
                return [(i, self._read(i)) for i, line in enumerate(self._connections) if line in ready]

    def raise_failure(self, patience: float = 0.0) -> None:
        """If a child has died, or does within `patience`, raise its error. Its other messages are dropped."""
        if patience:
            wait([process.sentinel for process in self._processes], patience)
        for index, process in enumerate(self._processes):
            while _has_ended(process):
                self._read(index)

    def require_health(self) -> None:
        """Raise if a child has failed or hung. For times when none should send anything."""
        self._require_progress()
        for index, line in enumerate(self._connections):
            if line.poll():
                self._read(index)

    def close(self) -> None:
        """Ask each child to close its envs and end. One that has hung, or takes too long, is killed."""
        for process in self._processes:
            with suppress(ValueError):
                process.terminate()
        if self._own_cores is not None:
            os.sched_setaffinity(0, self._own_cores)
        began = time.monotonic()
        for process, beat in zip(self._processes, self._beats[:] if self._processes else (), strict=True):
            with suppress(ValueError):  # TorchRL has closed it already
                grace = 2.0 if began - beat > self._timeout else SECONDS_TO_CLOSE
                process.join(max(0, began + grace - time.monotonic()))
                if process.is_alive():
                    process.kill()
                    process.join()
        for connection in self._connections:
            connection.close()

    def _read(self, index: int) -> Any:
        try:
            message = self._connections[index].recv()
        except (EOFError, OSError):
            code = None
            with suppress(ValueError):
                self._processes[index].join(2)
                code = self._processes[index].exitcode
            raise WorkerFailed(f"{self._names[index]} died with exit code {code}.") from None
        if isinstance(message, _Failure):
            raise WorkerFailed(f"{self._names[index]} failed:\n{message.traceback}")
        return message

    def _require_progress(self) -> None:
        for index, beat in enumerate(self._beats[:]):
            if time.monotonic() - beat > self._timeout:
                raise WorkerFailed.hung(self._names[index], self._timeout)


def _serve(target: Callable[..., None], link: Link, *arguments: Any) -> None:
    link.attach()
    with link.reporting_errors():
        target(link, *arguments)


def _has_ended(process: Any) -> bool:
    try:
        return not process.is_alive()
    except ValueError:  # TorchRL closes the processes that it ends itself
        return False


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(3)
    os._exit(1)
