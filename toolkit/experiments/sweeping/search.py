"""Choosing settings with Optuna. `search.json` holds all that is needed to go on, as plain data."""

import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna

from toolkit.config.criteria import criterion
from toolkit.config.toml import simplified
from toolkit.errors import InputError, notice
from toolkit.experiments.sweeping.machines import Machines, run_trials
from toolkit.experiments.sweeping.ranges import parse_range
from toolkit.experiments.sweeping.trial import Trial
from toolkit.files import replacing

_FIRST_SEED, _STAGES, _ROUNDS = 1_000_000, 10, 4
_STATES = {"finished": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}


class Search:
    """Each trial has a seed of its own. One that falls below the median of those before it is pruned."""

    def __init__(
        self,
        space: Mapping[str, str | Sequence[Any]],
        make_trial: Callable[[Mapping[str, Any], Path], Trial],
        out: Path,
        confirming_seeds: Sequence[int],
    ) -> None:
        if max(confirming_seeds) >= _FIRST_SEED:
            raise InputError(f"A search uses the seeds from {_FIRST_SEED:,} on. Give --seeds below that.")
        self._space, self._make_trial, self._out = dict(space), make_trial, out
        self._distributions = {name: _distribution(name, values) for name, values in space.items()}
        # The ends of every range, so that a bad one is refused before any training.
        ends = {
            n: d.choices if hasattr(d, "choices") else (d.low, d.high) for n, d in self._distributions.items()
        }
        first = {name: values[0] for name, values in ends.items()}
        self._examples = [
            make_trial(self._values(first | {name: value}), out / "unused").config
            for name, values in ends.items()
            for value in values
        ]
        self._live: dict[Trial, tuple[Any, dict[str, Any]]] = {}

    def run(self, count: int, machines: Machines) -> tuple[str, dict[str, Any]]:
        """Returns the number and the settings of the best trial."""
        self._records = self._load()
        count = max(count, len(self._records))
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=len(self._records), n_startup_trials=5, constant_liar=True
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
        )
        # TPE draws at random until five trials have ended, and pruning waits for three.
        slots = machines.slots(self._examples, count if machines.jobs else max(2, count // _ROUNDS))
        if len(slots) > max(5, count // 2):
            notice(f"warning: with {len(slots)} trials at once, most are drawn at random. Lower --jobs.")
        run_trials(self._trials(count), slots, machines, count, count * self._examples[0].frames, self._watch)
        finished = [record for record in self._records if record["status"] == "finished"]
        if not finished:
            raise InputError(f"No trial of the search finished. {next(iter(self._records))['error']}")
        best = max(finished, key=lambda record: (record["keeps_limits"], record["score"]))
        return f"{self._records.index(best):03d}", self._values(best["params"])

    def _trials(self, count: int) -> Iterator[Trial]:
        for number in range(count):
            if number < len(self._records):
                self._study.enqueue_trial(self._records[number]["params"])
            asked = self._study.ask(self._distributions)
            if number == len(self._records):
                params = {name: self._rounded(name, value) for name, value in asked.params.items()}
                chosen = {"settings": simplified(self._values(params)), "params": params}
                self._records.append(chosen | {"status": "waiting", "score": None})
                self._save()
            record = self._records[number]
            settings = self._values(record["params"]) | {"seed": _FIRST_SEED + number}
            try:
                trial = self._make_trial(settings, self._out / "search" / f"trial-{number:03d}")
            except InputError as error:
                if record["status"] in ("finished", "pruned"):
                    raise
                record |= {"status": "failed", "error": str(error)}  # values that do not go together
                self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
                self._save()
                continue
            if record["status"] == "pruned":
                trial.status = "pruned"
            self._live[trial] = (asked, record)
            yield trial

    def _watch(self, trial: Trial) -> None:
        if trial not in self._live:
            return
        asked, record = self._live[trial]
        reported = self._study.trials[asked.number].intermediate_values
        for stage in range(len(reported) + 1, _STAGES * trial.frames // trial.config.frames + 1):
            start, end = (trial.config.frames * edge / _STAGES for edge in (stage - 1, stage))
            returns = [(r["frames"], r["episode_return"]) for r in trial.rows if "episode_return" in r]
            if stage not in reported and (within := [value for at, value in returns if start < at <= end]):
                asked.report(statistics.mean(within), stage)
                # Under a limit, a low return may be the price of keeping it.
                may_prune = stage < _STAGES - 1 and not criterion(trial.config.best_by).limits
                if trial.status == "running" and may_prune and asked.should_prune():
                    trial.status = "pruned"
                    trial.stop()
                    break
        if trial.status == "finished" and trial.score is None:
            trial.status, trial.error = "failed", "It has no score to compare. Give an --env."
        if trial.status != "running":
            score = trial.score if trial.status == "finished" else None
            told = score if score is None or trial.keeps_limits else -math.inf
            self._study.tell(asked, told, optuna.trial.TrialState[_STATES[trial.status]])
            record |= {"status": trial.status, "score": score, "error": trial.error}
            record["keeps_limits"] = trial.keeps_limits
            del self._live[trial]
            self._save()

    def _rounded(self, name: str, value: Any) -> Any:
        """Short enough for a label."""
        own, short = self._distributions[name], float(f"{value:.4g}")
        return short if isinstance(value, float) and own.low <= short <= own.high else value

    def _values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Optuna chooses from a list by index, because its choices must be scalars."""
        return {
            name: params[name] if isinstance(values, str) else values[params[name]]
            for name, values in self._space.items()
        }

    def _load(self) -> list[dict[str, Any]]:
        file = self._out / "search.json"
        if not file.exists():
            return []
        try:
            stored = json.loads(file.read_bytes())
            space, records = stored["space"], stored["trials"]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{file} is damaged. Its runs are whole; search anew in another --out."
            ) from None
        if space != simplified(self._space):
            raise InputError(
                f"{self._out} holds a search over {space}. Repeat that, or choose another --out."
            )
        return records

    def _save(self) -> None:
        with replacing(self._out / "search.json") as file:
            file.write(
                json.dumps({"space": simplified(self._space), "trials": self._records}, indent=1).encode()
            )


def _distribution(name: str, values: str | Sequence[Any]) -> Any:
    if not isinstance(values, str) and isinstance(values, Sequence) and values:
        return optuna.distributions.CategoricalDistribution(range(len(values)))
    if found := parse_range(values):
        kind = "Int" if type(found.low) is type(found.high) is int else "Float"
        return getattr(optuna.distributions, f"{kind}Distribution")(found.low, found.high, log=found.log)
    raise InputError(
        f"--search {name} takes a list, LOW:HIGH, or LOW:HIGH:log with LOW above 0. It was given {values!r}."
    )
