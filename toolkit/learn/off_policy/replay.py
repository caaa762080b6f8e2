"""The replay memory of the off-policy recipes."""

import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.config.files import user_path
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.graphs.gpu import download
from toolkit.learn.off_policy.config import OffPolicyConfig
from toolkit.learn.off_policy.gathering import Gatherer, Rows
from toolkit.learn.off_policy.hindsight import Hindsight
from toolkit.learn.off_policy.log import BACK, LINK_BYTES, Columns, Log
from toolkit.learn.off_policy.priorities import Priorities
from toolkit.learn.off_policy.steps import REWARD, TERMINATED, TRUNCATED, Steps, after
from toolkit.models import TensorDictAgent
from toolkit.parallel import Ranks
from toolkit.parallel.memory import usable_memory
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces.layout import ACHIEVED, DESIRED

# A draw costs as much as a small compiled update, so many minibatches are drawn at once.
_DRAWN_BYTES, _DRAWN_BY_PRIORITY = 4 << 20, 8
_PAGE_BYTES, _MOST_SPARE_ROWS = 4 << 20, 4096
_FARTHEST_GOAL = 1_000  # steps
_PLAYED = ("collector", "mask")


class Shelf(Protocol):
    """Where a run keeps the pages of rows that its checkpoints share."""

    def put(self, rows: dict[Any, torch.Tensor]) -> str: ...

    def has(self, name: str) -> bool: ...


class Replay:
    """Holds the last `replay_size` frames, and gives the minibatches that `replay_ratio` calls for.

    It follows all of an `OffPolicyConfig`: n-step returns, priorities, hindsight goals and where it lives.
    With `ranks`, each holds the frames of all and draws its own samples, so a checkpoint loses none.
    """

    bulky = True  # a run saves it with its checkpoints, but does not copy it between them

    def __init__(
        self, agent: TensorDictAgent, config: OffPolicyConfig, env: EnvSource, ranks: Ranks | None = None
    ) -> None:
        self._config, self._ranks, self._agent = config, ranks or Ranks(), agent
        spaces, depth = agent.spaces, config.frame_stack
        self._frame_bytes = spaces.frame_bytes
        row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves) // depth
        row_bytes += spaces.action_width * spaces.action_dtype.itemsize + spaces.masked * sum(spaces.choices)
        row_bytes += 6 + LINK_BYTES + 5 * bool(config.priority)
        self._page_rows = max(1, _PAGE_BYTES // row_bytes)
        # Spare rows let a run that stops within a batch save the memory as it was before.
        spare = min(self._page_rows, _MOST_SPARE_ROWS) + config.envs * config.steps * self._ranks.size
        folder = config.replay_dir and str(user_path(config.replay_dir).absolute())
        _require_room(config.replay_size, (config.replay_size + spare) * row_bytes, folder, self._ranks.size)
        self._log = Log(config.replay_size, spare, depth, folder or None)
        self._steps = Steps(agent, self._log, depth)
        wide = [*self._steps.observed, *self._steps.actions]
        self._gatherer = Gatherer(self._log, wide, agent.device, config.pin_memory)
        self._priorities = Priorities(self._log.size, config.priority) if config.priority else None
        self._hindsight = Hindsight(env) if config.hindsight else None
        self._collected, self._draws, self._owed = 0, 0, 0.0
        self._shelved: dict[int, tuple[int, str]] = {}  # by a page's end: its first row and its name

    @property
    def frames(self) -> int:
        """How many steps can be drawn."""
        return self._log.steps

    def extend(self, batch: TensorDict) -> None:
        """Add a collector's batch, of shape (envs, steps)."""
        entries = dict(batch.items(True, True))
        needed = {key: entries[key] for key in [*self._steps.needed, *{_PLAYED} & entries.keys()]}
        steps = {key: column.numpy(force=True) for key, column in download(needed).items()}
        played = steps.pop(_PLAYED, None)
        if played is None:
            steps = {key: column.reshape(-1, *column.shape[2:]) for key, column in steps.items()}
        else:
            steps = {key: column[played] for key, column in steps.items()}
        if len(shares := self._ranks.gather(steps)) > 1:
            steps = {key: np.concatenate([share[key] for share in shares]) for key in steps}
        if not (count := len(steps["env"])):
            return
        if self._hindsight:
            outcomes = steps[REWARD].ravel(), steps[TERMINATED].ravel()
            self._hindsight.observe(steps[after(ACHIEVED)], steps[DESIRED], *outcomes)
        self._append(self._steps.rows(steps))
        if self._collected >= self._config.warm_up:
            self._owed += self._config.replay_ratio * count / self._ranks.size
        self._collected += count

    def samples(self, minibatch: int) -> Iterator[TensorDict]:
        """The frames that are owed since `warm_up`, on the agent's device, several minibatches at a time.

        Pass each to `update(samples, minibatch)`. With priorities, the step must set `td_error` in its batch,
        to each frame's absolute error. Less than a minibatch is left for the next call.
        """
        at_once = max(1, _DRAWN_BYTES // self._frame_bytes // minibatch)
        at_once = min(at_once, _DRAWN_BY_PRIORITY) if self._priorities else at_once
        while count := min(at_once, int(self._owed // minibatch)) * minibatch:
            self._owed -= count
            yield (samples := self.sample(count))
            if self._priorities:
                self._take_errors(self._priorities, samples)

    def sample(self, count: int) -> TensorDict:
        """`count` steps, each with the discounted rewards and the observation up to `n_step` steps later."""
        if not self.frames:
            raise InputError("The replay memory holds no whole step. Raise --replay-size.")
        self._draws += 1
        config, log = self._config, self._log
        generator = np.random.default_rng(
            [derive_seed(config.seed, Stream.REPLAY, self._ranks.rank), self._draws]
        )
        first = self._drawn = self._draw(generator, count)
        trail, lengths = log.trail(first, config.n_step)
        rewards, ends = (log.read(key, trail)[..., 0] for key in (REWARD, TERMINATED))
        now = self._steps.observations(first - log.read(BACK, first))
        if self._hindsight:
            goals = log.read(*now[DESIRED])
            changed = self._relabel(self._hindsight, generator, trail, goals, rewards, ends)
        ages = np.arange(len(trail))[:, None]
        lengths = ((ages < lengths) & (ends.cumsum(0) == ends)).sum(0)  # none after a termination
        where = (lengths - 1, np.arange(count))
        later = self._steps.observations(trail[where])
        columns: dict[Any, np.ndarray | Rows] = {**now, **{after(key): rows for key, rows in later.items()}}
        if self._hindsight:
            later_goals = log.read(*later[DESIRED])
            later_goals[changed] = goals[changed]
            columns |= {DESIRED: goals, after(DESIRED): later_goals}
        columns |= {key: Rows(key, first) for key in self._steps.actions}
        columns[REWARD] = (rewards * (ages < lengths) * config.gamma**ages).sum(0, np.float32)[:, None]
        columns[TERMINATED] = terminated = ends[where][:, None]
        columns["next", "done"] = terminated | log.read(TRUNCATED, trail[where])
        if config.n_step > 1:
            columns["steps_to_next_obs"] = lengths[:, None]
        if self._priorities:
            correction = 0.4 + 0.6 * min(1, self._collected / config.frames)
            columns["priority_weight"] = self._priorities.weights(first % log.size, correction)
        return self._for_the_loss(self._gatherer.gather(columns), count)

    def state_dict(self) -> dict[str, Any]:
        return self._mark()(None)

    def load_state_dict(self, state: Mapping[str, Any], fetch: Callable[[str], Any] = lambda _: None) -> None:
        """Into a new memory. `fetch` gives the rows of a page that a run has shelved, or None."""
        log, lost = self._log, 0
        log.skip_to(state["oldest"])
        for first, end, page in state["pages"]:
            if (rows := fetch(page) if isinstance(page, str) else page) is None:
                lost += end - log.written
                log.skip_to(end)
                continue
            log.append({key: column.numpy()[log.written - first :] for key, column in rows.items()})
            self._shelved |= {end: (first, page)} if isinstance(page, str) else {}
        self._collected, self._draws, self._owed = state["collected"], state["draws"], state["owed"]
        self._steps.last = dict(state["last"])
        if self._hindsight:
            self._hindsight.at_goal |= state.get("at_goal", {})
        if self._priorities:
            places = np.arange(log.oldest, log.written) % log.size
            kept = state["priorities"].numpy()[len(state["priorities"]) - len(places) :]
            self._priorities.set(places, kept * log.usable[places])
            self._priorities.highest = state["highest"]
        if lost and self._ranks.rank == 0:
            notice(
                f"warning: files in the run's replay folder, with {lost:,} rows, are missing or damaged. The "
                f"replay memory goes on with its other {self.frames:,} frames."
            )

    def _for_the_loss(self, tensors: dict[Any, torch.Tensor], count: int) -> TensorDict:
        if (standardizer := self._agent.standardizer) is not None:
            for key in self._steps.observed:
                tensors |= {side: standardizer(key, tensors[side]) for side in (key, after(key))}
        return TensorDict(tensors, [count])

    def _append(self, rows: Columns) -> None:
        lost, gained = self._log.append(rows)
        if self._priorities:
            self._priorities.set(lost, 0)
            self._priorities.set(gained, self._priorities.highest)

    def _draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        log = self._log
        if self._priorities:
            return log.oldest + (self._priorities.draw(generator, count) - log.oldest) % log.size
        numbers = generator.integers(log.oldest, log.written, count)
        again = np.flatnonzero(~log.usable[numbers % log.size])
        while len(again):
            numbers[again] = generator.integers(log.oldest, log.written, len(again))
            again = again[~log.usable[numbers[again] % log.size]]
        return numbers

    def _relabel(
        self,
        hindsight: Hindsight,
        generator: np.random.Generator,
        trail: np.ndarray,
        goals: np.ndarray,
        rewards: np.ndarray,
        ends: np.ndarray,
    ) -> np.ndarray:
        """Aim some samples, in place, at what their episode achieved then or later. Returns which."""
        changed = np.flatnonzero(generator.random(len(goals)) < self._config.hindsight)
        if len(changed):
            future, lengths = self._log.trail(trail[0, changed], _FARTHEST_GOAL)
            picked = future[generator.integers(lengths), range(len(changed))]
            aimed_at = goals.copy()
            goals[changed] = self._log.read(ACHIEVED, picked)
            rows = np.arange(len(goals)) if hindsight.has_changed else changed
            for age, numbers in enumerate(trail[:, rows]):
                both = self._log.read(ACHIEVED, numbers), goals[rows]
                rewards[age, rows] = hindsight.rewards(*both)
                ends[age, rows] = hindsight.ends(*both, aimed_at[rows], ends[age, rows])
        return changed

    def _take_errors(self, priorities: Priorities, samples: TensorDict) -> None:
        if (errors := samples.get("td_error", None)) is None:
            raise RuntimeError("With --priority, the update must set td_error in its batch.")
        for numbers, own in self._ranks.gather((self._drawn, errors.numpy(force=True).ravel())):
            priorities.learn(numbers % self._log.size, own)

    def _mark(self) -> Callable[[Shelf | None], dict[str, Any]]:
        """A function that gives the present state later, less any rows that are overwritten by then."""
        log, priorities = self._log, self._priorities
        oldest, written = log.oldest, log.written
        state = {"collected": self._collected, "draws": self._draws, "owed": self._owed}
        more: dict[str, Any] = {"last": dict(self._steps.last)}
        more |= {"at_goal": dict(self._hindsight.at_goal)} if self._hindsight else {}
        if priorities:
            values = priorities.values[np.arange(oldest, written) % log.size]
            more |= {"priorities": torch.from_numpy(values), "highest": priorities.highest}

        def read(shelf: Shelf | None) -> dict[str, Any]:
            start, rows = min(written, max(oldest, log.written - log.size)), self._page_rows
            self._shelved = {end: page for end, page in self._shelved.items() if end > start}
            edges = [start, *range(start - start % rows + rows, written, rows), written] * (start < written)
            pages = [self._page(first, end, shelf) for first, end in itertools.pairwise(edges)]
            return state | more | {"oldest": start, "pages": pages}

        return read

    def _page(self, first: int, end: int, shelf: Shelf | None) -> tuple[int, int, Any]:
        if shelf and (known := self._shelved.get(end)) and known[0] <= first and shelf.has(known[1]):
            return known[0], end, known[1]
        rows = {
            key: torch.from_numpy(self._log.read(key, np.arange(first, end))) for key in self._log.columns
        }
        if shelf is None or end % self._page_rows:
            return first, end, rows
        self._shelved[end] = (first, shelf.put(rows))
        return first, end, self._shelved[end][1]


def _require_room(frames: int, needed: int, folder: str | None, ranks: int) -> None:
    needed *= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    try:
        there = shutil.disk_usage(folder).free if folder else usable_memory()
    except OSError as error:
        raise InputError(f"--replay-dir {folder}: {error.strerror}. Name a folder that exists.") from None
    if needed > there:
        has, fix = (f"{folder} has", "free") if folder else ("this machine has", "of memory")
        raise InputError(
            f"A replay memory of {frames:,} frames needs about {needed / 2**30:,.1f} GiB, and {has} "
            f"{there / 2**30:,.1f} GiB {fix}. Lower --replay-size, or name a large disk with --replay-dir."
        )
