"""A collector thread beside the learner."""

import copy
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict

from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.errors import WorkerFailed
from toolkit.models import Agent
from toolkit.parallel.isolation import SECONDS_TO_CLOSE, PrintsAside
from toolkit.parallel.weights import WeightVersions


class _Closed(Exception):
    pass


class ThreadCollector:
    """Plays one batch ahead of the learner, and hands each to `store` from its own thread.

    It acts with a copy of the model, which takes a whole version of the weights between batches. It begins a
    batch only when the learner has taken the one before, so each blocks when it gets ahead.
    """

    def __init__(
        self,
        assignment: Assignment,
        model: Agent,
        store: Callable[[TensorDict], object],
        timeout: float,
    ) -> None:
        self._assignment, self._model, self._store, self._timeout = assignment, model, store, timeout
        self._weights, self._weights_lock = WeightVersions(model, slots=1), threading.Lock()
        self._version = 0
        self._turns = threading.Semaphore(0)
        self._closed, self._changes = False, dict[str, Any]()
        self._thread: threading.Thread | None = None

    def start(self, frames: int, positions: object = None) -> None:
        self._turns, self._closed, self._last_beat = threading.Semaphore(1), False, time.monotonic()
        self._results: queue.SimpleQueue[Collected | BaseException] = queue.SimpleQueue()
        self._weights.write(self._model, self._version)
        arguments = (self._assignment.after(frames), copy.deepcopy(self._model))
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)  # the copy was made on the learner's stream
        self._thread = threading.Thread(target=self._work, args=arguments, name="collector", daemon=True)
        sys.stdout = PrintsAside(self._thread)
        self._thread.start()

    def collect(self) -> Collected:
        self._beat()
        while True:
            try:
                result = self._results.get(timeout=min(1.0, self._timeout))
                break
            except queue.Empty:
                if time.monotonic() - self._last_beat > self._timeout:
                    raise WorkerFailed.hung("The collector thread", self._timeout) from None
        if isinstance(result, SystemExit):
            raise WorkerFailed(f"The env called sys.exit({result.code!r}).") from result
        if isinstance(result, BaseException):
            raise result
        self._turns.release()
        return result._replace(
            metrics={"policy_lag": self._version - int(result.batch["policy_version"][0, 0])}
        )

    def update_weights(self) -> None:
        with self._weights_lock:
            self._version += 1
            self._weights.write(self._model, self._version)

    def set_env(self, values: Mapping[str, Any]) -> None:
        with self._weights_lock:
            self._changes |= values

    def close(self) -> None:
        self._closed = True
        self._turns.release()
        if self._thread is not None:
            # A hung env cannot be ended, and the thread is a daemon for that case.
            self._thread.join(0 if time.monotonic() - self._last_beat > self._timeout else SECONDS_TO_CLOSE)
        if isinstance(sys.stdout, PrintsAside):
            sys.stdout = sys.stdout.results

    def _beat(self) -> None:
        if self._closed:
            raise _Closed
        self._last_beat = time.monotonic()

    def _work(self, assignment: Assignment, model: Agent) -> None:
        envs = None
        try:
            if model.device.type == "cuda":
                # Weights and batches cross between the threads on the CPU, so the streams need no events.
                torch.cuda.set_stream(torch.cuda.Stream(model.device))
            envs = assignment.make_envs()
            rollout = Rollout(envs, assignment, model)
            while self._turns.acquire() and not self._closed:
                with self._weights_lock:
                    version, changes, self._changes = self._version, self._changes, {}
                    self._weights.read(model, version)
                envs.set_attributes(changes)
                batch = rollout.play(version, self._beat)
                self._store(batch)
                self._results.put(Collected(batch, frames_in(batch), envs.take_episodes(), {}))
        except BaseException as error:
            self._results.put(error)
        finally:
            if envs is not None:
                envs.close()
