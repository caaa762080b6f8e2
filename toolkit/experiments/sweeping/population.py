"""Population-based training. `population.json` holds its history, and all that is needed to go on.

Ray Tune's scheduler runs only inside Tune's controller, which pickles its own state to resume.
"""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.config.base import stored_settings
from toolkit.errors import InputError, notice
from toolkit.experiments.sweeping.genes import genes_of
from toolkit.experiments.sweeping.lineage import Member, ancestry, draw_lineage, write_schedule
from toolkit.experiments.sweeping.machines import Machines, run_trials
from toolkit.experiments.sweeping.trial import Trial
from toolkit.files import replacing
from toolkit.store.checkpoint import EVOLVED
from toolkit.store.folder import RunFolder, open_checkpoint

_MOST_ROUNDS, _DRAWS = 10_000, 20


class Population:
    """Members train in rounds of `every` frames. After each, the worst quarter are forked from the best.

    They have one seed, and so are scored on the same episodes.
    """

    def __init__(
        self,
        make_trial: Callable[..., Trial],
        starts: Mapping[str, str | None],
        size: int,
        every: int,
        seed: int,
        out: Path,
    ) -> None:
        self._make_trial, self._size, self._every, self._seed = make_trial, size, every, seed
        self.path, self._best = out / f"population-{seed}", out / "best" / f"seed-{seed}"
        self.config = config = make_trial({"seed": seed}, out / "unused").config
        self._genes, self._count = genes_of(starts, config), math.ceil(config.frames / every)
        if not config.envs * config.steps <= every < config.frames or self._count > _MOST_ROUNDS:
            raise InputError(
                f"--every {every:,} must be from one batch, {config.envs * config.steps:,} frames, to "
                f"less than --frames, {config.frames:,}, and give at most {_MOST_ROUNDS:,} rounds."
            )
        if config.time_limit is not None:
            raise InputError(
                "A population takes no --time-limit. Stop it with a signal, and repeat the command."
            )
        self._plan: dict[str, Any] = {"population": size, "every": every, "frames": config.frames}
        self._plan |= {
            "evolve": {name: json.loads(json.dumps(gene.start)) for name, gene in self._genes.items()}
        }
        self._rounds = self._load()

    def run(self, machines: Machines) -> dict[str, Any]:
        """Returns the winner as one of `Sweep.runs`."""
        if not self._rounds:
            generator = self._generator()
            self._rounds.append([self._new(index, None, generator) for index in range(self._size)])
            self._save()
        while True:
            if not all(member.frames for member in self._rounds[-1]):
                self._train(machines)
            members = self._rounds[-1]
            ranked = sorted(range(self._size), key=lambda index: members[index].standing, reverse=True)
            if len(self._rounds) == self._count or members[ranked[0]].is_solved:
                return self._conclude(ranked[0])
            self._breed(ranked)

    def _generator(self) -> np.random.Generator:
        """A round's draws are the same again if a kill has lost them."""
        return np.random.default_rng([self._seed, len(self._rounds)])

    def _trial(self, member: Member, number: int) -> Trial:
        return self._make_trial(
            member.settings | {"seed": self._seed}, self.path / member.run, number * self._every
        )

    def _train(self, machines: Machines) -> None:
        number, members = len(self._rounds), self._rounds[-1]
        trials = [self._trial(member, number) for member in members]
        slots = machines.slots([trial.config for trial in trials], self._size)
        run_trials(trials, slots, machines, self._size, self._size * self.config.frames, is_round=True)
        # Bad input would come again in a copy, and may be a member that is still saving after a kill.
        if refused := [trial for trial in trials if trial.is_bad_input]:
            if not any(RunFolder(own.path).holds_run() for own in trials):
                (self.path / "population.json").unlink()
            raise InputError(refused[0].error)
        if all(trial.score is None for trial in trials):
            raise InputError(f"Every member of the population failed. {trials[0].error}")
        for member, trial in zip(members, trials, strict=True):
            member.score, member.error, member.is_solved = trial.score, trial.error, trial.is_solved
            member.keeps_limits = trial.keeps_limits
            member.frames = trial.frames if trial.is_solved else trial.budget
        self._save()
        scores = sorted(member.score for member in members if member.score is not None)
        notice(
            f"Seed {self._seed}, round {number}/{self._count}: scores of {scores[0]:.5g} to {scores[-1]:.5g}."
        )

    def _breed(self, ranked: list[int]) -> None:
        members, generator, quarter = self._rounds[-1], self._generator(), max(1, self._size // 4)
        best = [index for index in ranked[:quarter] if members[index].score is not None]
        following = []
        for index, member in enumerate(members):
            if member.score is None or index in ranked[-quarter:]:
                following.append(self._new(index, int(generator.choice(best)), generator))
            else:
                following.append(Member(member.run, member.settings, index))
        self._rounds.append(following)
        self._save()  # after the forks, so that it never names one that is half made

    def _new(self, index: int, parent: int | None, generator: np.random.Generator) -> Member:
        number, old = len(self._rounds) + 1, None if parent is None else self._rounds[-1][parent]
        member = Member(f"member-{index + 1:02d}-round-{number:03d}", {}, parent)
        for left in reversed(range(_DRAWS)):
            member.settings = {
                name: gene.changed(old.settings[name], generator) if old else gene.first(generator)
                for name, gene in self._genes.items()
            }
            try:
                config = self._make_trial(member.settings | {"seed": self._seed}, self.path / "unused").config
                break
            except InputError:  # values that do not go together
                if not left:
                    raise
        if old:
            source, fork = RunFolder(self.path / old.run), RunFolder(self.path / member.run)
            with suppress(FileNotFoundError):
                shutil.rmtree(fork.path)  # what a kill left of this same fork
            checkpoint, new = open_checkpoint(source.path), stored_settings(config)
            checkpoint["config"] |= {name: new[name] for name in self._genes}
            changes = {name: [old.settings[name], value] for name, value in member.settings.items()}
            fork.start_from(checkpoint | {EVOLVED: changes}, source)
            shutil.copyfile(source.metrics, fork.metrics)
        return member

    def _conclude(self, winner: int) -> dict[str, Any]:
        member, line = self._rounds[-1][winner], ancestry(self._rounds, winner)
        self._trial(member, len(self._rounds))  # refuses other settings than it had
        if not self._best.exists():
            draft = self.path / ".best.partial"
            shutil.copytree(self.path / member.run, draft, dirs_exist_ok=True)
            self._best.parent.mkdir(exist_ok=True)
            draft.rename(self._best)
        write_schedule(line, self.path / "schedule.csv")
        draw_lineage(self._rounds, line, self.path / "lineage.png")
        notice(f"The winner's schedule.csv and lineage.png are in {self.path}.")
        return {
            "path": self._best,
            "settings": member.settings | {"seed": self._seed},
            "status": "finished",
            "score": member.score,
            "error": "",
        }

    def _load(self) -> list[list[Member]]:
        file = self.path / "population.json"
        if not file.exists():
            if taken := [*self.path.glob("member-*/"), *[self._best] * self._best.exists()]:
                raise InputError(f"{taken[0]} exists, and no {file} tells of it. Choose another --out.")
            return []
        try:
            stored = json.loads(file.read_bytes())
            plan, rounds = (
                stored["plan"],
                [[Member(**own) for own in members] for members in stored["rounds"]],
            )
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged. Its runs are whole; start anew in another --out.") from None
        if plan != self._plan:
            raise InputError(
                f"{self.path} holds a population with {plan}. Repeat that, or choose another --out."
            )
        return rounds

    def _save(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        rounds = [[vars(member) for member in members] for members in self._rounds]
        with replacing(self.path / "population.json") as file:
            file.write(json.dumps({"plan": self._plan, "rounds": rounds}, indent=1).encode())
