"""Running trials side by side on the cores and GPUs at hand."""

from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from toolkit.config.base import BaseConfig, asked_ranks
from toolkit.config.groups import WITHOUT_WORKERS, CollectorSettings, WorkerSettings
from toolkit.errors import notice, printable
from toolkit.experiments.sweeping.trial import Trial, launch_here
from toolkit.parallel.processes import usable_cpus
from toolkit.run.progress import Progress
from toolkit.run.signals import Signals, Stopped


class Machines:
    """Where trials run: in processes here, `jobs` at once."""

    def __init__(self, jobs: int | None) -> None:
        self.jobs = jobs
        self.warned: set[str] = set()

    def slots(self, configs: Sequence[BaseConfig], trials: int) -> list[dict[str, Any]]:
        return placements(configs, self.jobs, trials)

    def launch(self, job: bytes, log: Path) -> Any:
        return launch_here(job, log)

    def close(self) -> None:
        """Each trial's process has ended by itself."""


def placements(configs: Sequence[BaseConfig], jobs: int | None, trials: int) -> list[dict[str, Any]]:
    """For each trial that runs at once: its `cores` for each rank, and the settings that keep it to them."""
    cores = usable_cpus()
    ranks = max(asked_ranks(config) or 1 for config in configs)
    takes_cards = all(config.device in ("auto", "cuda") for config in configs)
    card_groups = torch.cuda.device_count() // ranks if takes_cards else 0
    count = max(1, min(trials, jobs or cores // cores_needed(configs)))
    slots: list[dict[str, Any]] = [{"cores": max(1, cores // (count * ranks))} for _ in range(count)]
    for index, slot in enumerate(slots):
        if card_groups:
            slot["device"] = f"cuda:{index % card_groups * ranks}"
        if envs := [config.envs for config in configs if leaves_workers_open(config)]:
            slot["workers"] = min(slot["cores"], *envs)
    return slots


def cores_needed(configs: Sequence[BaseConfig]) -> int:
    ranks, cores = max(asked_ranks(config) or 1 for config in configs), usable_cpus()
    return ranks * max(max(config.threads or 1, _fixed_workers(config, cores)) for config in configs)


def leaves_workers_open(config: BaseConfig) -> bool:
    has_workers = isinstance(config, CollectorSettings) and config.collector not in WITHOUT_WORKERS
    return has_workers and vars(config)["workers"] is None


def _for(config: BaseConfig, slot: dict[str, Any]) -> dict[str, Any]:
    return {name: own for name, own in slot.items() if name != "workers" or leaves_workers_open(config)}


def _fixed_workers(config: BaseConfig, cores: int) -> int:
    """A collector's batches do not depend on its workers, so it can make do with one. A3C's updates do."""
    if not isinstance(config, WorkerSettings):
        return 1
    return config.workers or (1 if isinstance(config, CollectorSettings) else min(cores, config.envs))


def run_trials(
    trials: Iterable[Trial],
    slots: list[dict[str, Any]],
    machines: Machines,
    count: int,
    frames: int,
    watch: Callable[[Trial], None] = lambda trial: None,
    is_round: bool = False,
) -> None:
    """Takes the next of `count` trials whenever a slot is free. `watch` sees each often, and once it ends.

    A population's round names only its failures. On a signal, the running trials save before this raises.
    """
    waiting, running, ended = iter(trials), dict[int, Trial](), list[Trial]()
    signals, progress = Signals(), None
    signals.install()
    try:
        while True:
            for slot in set(range(len(slots))) - running.keys():
                for trial in waiting:
                    if trial.status == "waiting":
                        trial.start(_for(trial.config, slots[slot]), machines.launch)
                        running[slot] = trial
                        break
                    watch(trial)
                    ended.append(trial)
            done = sum(t.frames if t.config.time_limit else t.config.frames for t in ended)
            done += sum(trial.frames for trial in running.values())
            done = sum(trial.frames for trial in trials) if is_round else done
            if progress is None:
                if not is_round:
                    notice(f"{count} trials, {len(ended)} done already, {len(slots)} at a time.")
                progress = Progress(done, frames)
            progress.update(done, {}, trials=f"{len(ended)}/{count}")
            if not running:
                return
            with signals.interruptible():
                processes = (trial.process for trial in running.values())
                wait([own.sentinel for own in processes if hasattr(own, "sentinel")], 0.25)
            for slot, trial in list(running.items()):
                is_over = not trial.process.is_alive()
                if signals.received is not None:  # the trials had it too, and have not failed
                    raise Stopped
                trial.poll()
                for warning in (own for own in trial.new_warnings() if own not in machines.warned):
                    machines.warned.add(warning)
                    notice(f"{warning} (First in {trial.path}.)")
                watch(trial)
                if is_over:
                    ended.append(running.pop(slot))
                    score = "" if trial.score is None else f", score {trial.score:.5g}"
                    if trial.error or not is_round:
                        notice(printable(f"{trial.path}: {trial.status}{score}. {trial.error}".strip()))
    except Stopped:
        raise signals.exit() from None
    finally:
        signals.ignore()
        if progress is not None:
            progress.close()
        _stop(list(running.values()))
        signals.restore()


def _stop(trials: list[Trial]) -> None:
    for trial in trials:
        trial.stop()
    for trial in trials:
        trial.process.join(trial.config.env_timeout)
        if trial.process.is_alive():
            trial.process.kill()
    if trials:
        notice("The running trials have stopped. Repeat the command to go on with them.")
