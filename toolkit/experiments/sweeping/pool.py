"""Running trials side by side on the cores and GPUs at hand."""

from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from toolkit.config.base import BaseConfig, asked_ranks
from toolkit.config.groups import CollectorSettings, WorkerSettings
from toolkit.errors import notice
from toolkit.experiments.sweeping.trial import Trial
from toolkit.experiments.tables import printable
from toolkit.parallel.processes import usable_cpus
from toolkit.run.progress import Progress
from toolkit.run.signals import Signals, Stopped


def placements(configs: Sequence[BaseConfig], jobs: int | None, trials: int) -> list[dict[str, Any]]:
    """For each trial that runs at once, the settings that keep it to its share of the machine."""
    cores = usable_cpus()
    ranks = max(asked_ranks(config) or 1 for config in configs)
    busy = ranks * max(max(config.threads, _fixed_workers(config, cores)) for config in configs)
    takes_cards = all(config.device in ("auto", "cuda") for config in configs)
    card_groups = torch.cuda.device_count() // ranks if takes_cards else 0
    count = max(1, min(trials, jobs or cores // busy))
    slots: list[dict[str, Any]] = [{} for _ in range(count)]
    for index, slot in enumerate(slots):
        if card_groups:
            slot["device"] = f"cuda:{index % card_groups * ranks}"
        if all(_leaves_workers_open(config) for config in configs):
            slot["workers"] = max(1, min(cores // (count * ranks), *(config.envs for config in configs)))
    return slots


def _leaves_workers_open(config: BaseConfig) -> bool:
    has_workers = isinstance(config, CollectorSettings) and config.collector not in ("inline", "device")
    return has_workers and vars(config)["workers"] is None


def _fixed_workers(config: BaseConfig, cores: int) -> int:
    """A collector's batches do not depend on its workers, so it can make do with one. A3C's updates do."""
    if not isinstance(config, WorkerSettings):
        return 1
    return config.workers or (1 if isinstance(config, CollectorSettings) else min(cores, config.envs))


def run_trials(
    trials: Iterable[Trial],
    slots: list[dict[str, Any]],
    count: int,
    frames: int,
    watch: Callable[[Trial], None] = lambda trial: None,
) -> None:
    """Takes the next of `count` trials whenever a slot is free. `watch` sees each often, and once it ends.

    On a signal, the running trials save before this raises.
    """
    waiting, running, ended = iter(trials), dict[int, Trial](), list[Trial]()
    signals, progress = Signals(), None
    signals.install()
    try:
        while True:
            for slot in set(range(len(slots))) - running.keys():
                for trial in waiting:
                    if trial.status == "waiting":
                        trial.start(slots[slot])
                        running[slot] = trial
                        break
                    watch(trial)
                    ended.append(trial)
            done = sum(t.config.frames for t in ended) + sum(t.frames for t in running.values())
            if progress is None:
                notice(f"{count} trials, {len(ended)} done already, {len(slots)} at a time.")
                progress = Progress(done, frames)
            progress.update(done, {}, trials=f"{len(ended)}/{count}")
            if not running:
                return
            with signals.interruptible():
                wait([trial.process.sentinel for trial in running.values()], 0.25)
            for slot, trial in list(running.items()):
                is_over = not trial.process.is_alive()
                if signals.received is not None:  # the trials had it too, and have not failed
                    raise Stopped
                trial.poll()
                watch(trial)
                if is_over:
                    ended.append(running.pop(slot))
                    score = "" if trial.score is None else f", score {trial.score:.5g}"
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
