"""A sweep's trials on a Ray cluster. Every node must see its folder and the code at the same paths."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit.config.base import BaseConfig, asked_ranks
from toolkit.errors import InputError
from toolkit.experiments.sweeping.machines import Machines, cores_needed, leaves_workers_open
from toolkit.experiments.sweeping.trial import launch_here
from toolkit.parallel.processes import usable_cpus
from toolkit.parallel.ray_cluster import joining, ray

_KILLED = -9


class RayMachines(Machines):
    """An actor for each trial that runs at once. It is kept for the next, which then starts sooner."""

    def __init__(self, jobs: int | None) -> None:
        super().__init__(jobs)
        self._has_started = not ray.is_initialized()
        if self._has_started:
            with joining(max(jobs or 0, usable_cpus())) as options:
                ray.init(**options)
        self._running: list[_Remote] = []

    def slots(self, configs: Sequence[BaseConfig], trials: int) -> list[dict[str, Any]]:
        has, ranks = ray.cluster_resources(), max(asked_ranks(config) or 1 for config in configs)
        needs = {"CPU": cores_needed(configs)}
        if any(
            config.device.startswith("cuda") or (config.device == "auto" and "GPU" in has)
            for config in configs
        ):
            needs["GPU"] = ranks
        room = min(int(has.get(name, 0) // count) for name, count in needs.items())
        if not room:
            raise InputError(
                f"A trial needs {needs}, which the Ray cluster lacks. Lower --workers or --ranks."
            )
        self._host = ray.remote(_Host).options(
            num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0), max_concurrency=2
        )
        slot = {"cores": needs["CPU"] // ranks}
        if any(map(leaves_workers_open, configs)):
            slot["workers"] = 1
        return [slot] * max(1, min(trials, self.jobs or room))

    def launch(self, job: bytes, log: Path) -> "_Remote":
        ended = next((own for own in self._running if not own.is_alive()), None)
        host = ended.host if ended and not ended.is_lost else self._host.remote()
        self._running = [own for own in self._running if own is not ended]
        self._running.append(_Remote(host, host.run.remote(job, log.absolute(), os.getcwd())))
        return self._running[-1]

    def close(self) -> None:
        for own in self._running:
            ray.kill(own.host)
        if self._has_started:
            ray.shutdown()


class _Host:
    def run(self, job: bytes, log: Path, folder: str) -> int:
        if not log.parent.is_dir():
            raise InputError(f"A Ray node cannot see {log.parent}. Put --out on a disk that all nodes share.")
        os.chdir(folder)
        self._process = launch_here(job, log)
        self._process.join()
        return self._process.exitcode

    def stop(self) -> None:
        self._process.terminate()


class _Remote:
    """As much of a process as a trial needs."""

    def __init__(self, host: Any, ending: Any) -> None:
        self.host, self._ending, self.is_lost = host, ending, False

    @property
    def exitcode(self) -> int | None:
        if self.is_alive():
            return None
        try:
            return ray.get(self._ending)
        except InputError as error:
            raise getattr(error, "cause", error) from None
        except ray.exceptions.RayError:
            self.is_lost = True
            return _KILLED

    def is_alive(self) -> bool:
        return not ray.wait([self._ending], timeout=0)[0]

    def join(self, timeout: float) -> None:
        ray.wait([self._ending], timeout=timeout)

    def terminate(self) -> None:
        with suppress(ray.exceptions.GetTimeoutError, ray.exceptions.RayError):
            return ray.get(self.host.stop.remote(), timeout=5)
        self.kill()  # it has not started, or cannot be reached

    def kill(self) -> None:
        self.is_lost = True
        ray.kill(self.host)
