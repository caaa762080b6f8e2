"""One worker, in a thread beside the learner."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from toolkit.collect.worker import Job, Part, Worker
from toolkit.errors import WorkerFailed
from toolkit.models import Agent
from toolkit.parallel.isolation import SECONDS_TO_CLOSE, PrintsAside
from toolkit.parallel.weights import WeightVersions


class _Closed(Exception):
    pass


class Thread:
    """It acts on the learner's device, and hands each batch to `store` from its own thread.

    It begins a batch only when the learner has taken the one before, which holds the replay ratio.
    """

    count = 1

    def __init__(self, model: Agent, store: Callable[[TensorDict], object], timeout: float) -> None:
        self.device, self._store, self._timeout = model.device, store, timeout
        self._weights = WeightVersions(model, slots=2)
        self._thread: threading.Thread | None = None

    def start(self, jobs: Sequence[Job]) -> None:
        self._turns, self._closed, self._last_beat = threading.Semaphore(1), False, time.monotonic()
        self._requests: queue.SimpleQueue[int | dict[str, Any]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Part | BaseException] = queue.SimpleQueue()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # the job's agent was copied on the learner's stream
        self._thread = threading.Thread(target=self._work, args=jobs, name="collector", daemon=True)
        sys.stdout = PrintsAside(self._thread)
        self._thread.start()

    def send_weights(self, model: Agent, version: int) -> None:
        self._weights.write(model, version)

    def ask(self, version: int) -> None:
        self._requests.put(version)

    def receive(self) -> list[Part]:
        self._beat()
        while True:
            try:
                result = self._results.get(timeout=min(1.0, self._timeout))
                break
            except queue.Empty:
                if self._has_hung():
                    raise WorkerFailed.hung("The collector thread", self._timeout) from None
        if isinstance(result, SystemExit):
            raise WorkerFailed(f"The env called sys.exit({result.code!r}).") from result
        if isinstance(result, BaseException):
            raise result
        self._turns.release()
        return [result]

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._requests.put(dict(values))

    def close(self) -> None:
        if self._thread is not None:
            self._closed = True
            self._turns.release()
            self._requests.put({})
            # A hung env cannot be ended, and the thread is a daemon for that case.
            self._thread.join(0 if self._has_hung() else SECONDS_TO_CLOSE)
        if isinstance(sys.stdout, PrintsAside):
            sys.stdout = sys.stdout.results

    def _has_hung(self) -> bool:
        return time.monotonic() - self._last_beat > self._timeout

    def _beat(self) -> None:
        if self._closed:
            raise _Closed
        self._last_beat = time.monotonic()

    def _work(self, job: Job) -> None:
        worker = None
        try:
            if self.device.type == "cuda":
                # Weights and batches cross between the threads on the CPU, so the streams need no events.
                torch.cuda.set_stream(torch.cuda.Stream(self.device))
            worker = Worker(job)
            while self._turns.acquire():
                self._beat()
                while isinstance(version := self._requests.get(), dict):
                    self._beat()
                    worker.set_env(version)
                self._weights.read(job.agent, version)
                part = worker.play(version, self._beat)
                self._store(part.batch)
                self._results.put(part)
        except BaseException as error:
            self._results.put(error)
        finally:
            if worker is not None:
                worker.close()
