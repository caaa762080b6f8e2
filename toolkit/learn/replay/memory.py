"""The replay memory of the off-policy recipes."""

import functools
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.config.bases import OffPolicyConfig, QLearningConfig
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.files import user_path
from toolkit.graphs.gpu import download
from toolkit.learn.replay.gathering import Gatherer
from toolkit.learn.replay.hindsight import Hindsight
from toolkit.learn.replay.log import LINK_BYTES, Columns, Log
from toolkit.learn.replay.logged import as_collected
from toolkit.learn.replay.paging import Paging
from toolkit.learn.replay.priorities import Priorities
from toolkit.learn.replay.sequences import Sequences, sequence_errors
from toolkit.learn.replay.steps import PLAYED, REWARD, TERMINATED, Steps, after
from toolkit.learn.replay.transitions import Transitions
from toolkit.learn.replay.value_bound import ValueBound
from toolkit.logs.log import read_log
from toolkit.memory_limit import require_memory
from toolkit.models import TensorDictAgent
from toolkit.models.moments import BoundedReturns
from toolkit.models.tensordict_agent import IS_NORMALIZED
from toolkit.parallel import Ranks
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces.layout import ACHIEVED, DESIRED
from toolkit.store.pages import Pages

# A draw costs as much as a small compiled update, so many minibatches are drawn at once.
_DRAWN_BYTES, _DRAWN_BY_PRIORITY = 4 << 20, 8
_PAGE_BYTES, _MOST_SPARE_ROWS = 4 << 20, 4096


class Replay:
    """Holds the last `replay_size` frames, and gives the minibatches that `replay_ratio` calls for.

    It follows all of an `OffPolicyConfig`: n-step returns, priorities, hindsight goals and where it lives.
    An agent with a `--core` gets sequences, and other agents single steps.
    With `ranks`, each holds the frames of all and draws its own samples, so a checkpoint loses none.

    With `--data`, every second step that it gives is from that log. Given a `log`, it holds that alone.
    """

    bulky = True  # a run saves it with its checkpoints, but does not copy it between them

    def __init__(
        self,
        agent: TensorDictAgent,
        config: OffPolicyConfig,
        env: EnvSource,
        ranks: Ranks | None = None,
        log: TensorDict | None = None,
    ) -> None:
        self._config, self._ranks, self._agent = config, ranks or Ranks(), agent
        self._is_fixed, self._logged = log is not None, None
        rows = (
            config.replay_size if log is None else len(log) + config.frame_stack * int(log["is_init"].sum())
        )
        self._allocate(rows, env)
        if log is not None:
            self._hold(log)
        elif isinstance(config, QLearningConfig) and config.data:
            self._logged = Replay(
                agent, config, env, ranks, read_log(config.data, config.columns, agent.spaces)
            )

    def _allocate(self, size: int, env: EnvSource) -> None:
        config, agent = self._config, self._agent
        spaces, depth = agent.spaces, config.frame_stack
        self._frame_bytes = spaces.frame_bytes
        self._row_bytes = _row_bytes(agent, config)
        page_rows = max(1, _PAGE_BYTES // self._row_bytes)
        # Spare rows let a run that stops within a batch save the memory as it was before.
        spare = min(page_rows, _MOST_SPARE_ROWS) + config.envs * config.steps * self._ranks.size
        self._folder = str(user_path(config.replay_dir).absolute()) if config.replay_dir else None
        _require_room(size, (size + spare) * self._row_bytes, self._folder, self._ranks)
        log = self._log = Log(size, spare, depth, self._folder)
        self._paging, self._steps = Paging(log, page_rows), Steps(agent, log, depth)
        wide = [*self._steps.observed, *self._steps.actions]
        self._gatherer = Gatherer(log, wide, agent.device, config.pin_memory)
        self._priorities = Priorities(log.size, config.priority) if config.priority else None
        self._hindsight = Hindsight(env) if config.hindsight else None
        self._transitions = Transitions(
            log, self._steps, config, self._hindsight, agent.normalizer.reward_clip
        )
        self._bound = ValueBound(config.gamma, agent.normalizer.reward_clip)
        self._sequences = None
        if agent.front.state_size and isinstance(config, QLearningConfig):
            self._sequences = Sequences(
                agent, log, self._steps, self._gatherer, config.sequence, config.core_burn_in
            )
        self._collected, self._draws, self._owed = 0, 0, 0.0

    @property
    def frames(self) -> int:
        """How many steps can be drawn."""
        return self._log.steps

    def extend(self, batch: TensorDict) -> None:
        """Add a collector's batch, of shape (envs, steps), with any entries that were added to it."""
        entries = dict(batch.items(True, True))
        if IS_NORMALIZED in entries:
            raise InputError("A Replay normalises its samples itself. Give it the batch as it was collected.")
        needed = {key: entries[key] for key in self._steps.needed(entries)}
        if PLAYED in entries:
            needed[PLAYED] = entries[PLAYED]
        steps = {key: column.numpy(force=True) for key, column in download(needed).items()}
        played = steps.pop(PLAYED, None)
        if played is None:
            steps = {key: column.reshape(-1, *column.shape[2:]) for key, column in steps.items()}
        else:
            steps = {key: column[played] for key, column in steps.items()}
        if not self._is_fixed and len(shares := self._ranks.gather(steps)) > 1:
            steps = {key: np.concatenate([share[key] for share in shares]) for key in steps}
        if not (count := len(steps["env"])):
            return
        if self._hindsight:
            outcomes = steps[REWARD].ravel(), steps[TERMINATED].ravel()
            self._hindsight.observe(steps[after(ACHIEVED)], steps[DESIRED], *outcomes)
        if isinstance(returns := self._agent.normalizer.return_moments, BoundedReturns):
            returns.cover(self._bound.largest(steps, self._hindsight))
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
        """`count` steps, each with the discounted rewards and the observation up to `n_step` steps later.

        With `n_step` above 1, `steps_to_next_obs` says how many, and TorchRL's losses discount by it.
        """
        self._draws += 1
        seed = derive_seed(self._config.seed, Stream.REPLAY, self._ranks.rank)
        generator = np.random.default_rng([seed, self._draws])
        if self._logged is None:
            return self._sample(generator, count)
        piece = self._sequences.length if self._sequences else 1
        half = math.ceil(count / piece / 2) * piece
        logged, own = (memory._sample(generator, half) for memory in (self._logged, self))
        both = torch.stack([own.select(*logged.keys(True, True)), logged], 1).contiguous()
        return both.flatten(0, 1)[: count // piece]

    def _hold(self, log: TensorDict) -> None:
        """It is read again on resume, so no checkpoint holds it."""
        self.bulky = False
        for part in as_collected(log, self._agent, self._config.gamma):
            self._agent.observe(part)
            self.extend(part)

    def _sample(self, generator: np.random.Generator, count: int) -> TensorDict:
        if not self.frames:
            raise InputError("The replay memory holds no whole step. Raise --replay-size.")
        if self._sequences:
            return self._sample_sequences(self._sequences, generator, count)
        self._drawn = self._draw(generator, count)
        columns = self._transitions.starting_at(self._drawn, generator)
        if self._priorities:
            columns["priority_weight"] = self._corrections(self._priorities)
        return self._for_the_loss(self._gatherer.gather(columns), count)

    def state_dict(self) -> dict[str, Any]:
        return self.snapshot()(None)

    def load_state_dict(self, state: Mapping[str, Any], fetch: Callable[[str], Any] = lambda _: None) -> None:
        """Into a new memory. `fetch` gives the rows of a page in a run's replay folder, or None."""
        if self._is_fixed:
            self._draws = state["draws"]
            return
        log = self._log
        lost = self._paging.load(state["oldest"], state["pages"], fetch)
        self._collected, self._draws, self._owed = state["collected"], state["draws"], state["owed"]
        self._steps.last, self._bound.sums = dict(state["last"]), dict(state["sums"])
        if self._hindsight:
            self._hindsight.at_goal |= state["at_goal"]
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

    def restore(self, state: Mapping[str, Any], fetch: Callable[[str], Any]) -> None:
        self.load_state_dict(state, fetch)

    def snapshot(self) -> Callable[[Pages | None], dict[str, Any]]:
        """A function that gives the present state later, less any rows that are overwritten by then."""
        if self._is_fixed:
            return functools.partial(lambda draws, files: {"draws": draws}, self._draws)
        log = self._log
        oldest, written = log.oldest, log.written
        state: dict[str, Any] = {"collected": self._collected, "draws": self._draws, "owed": self._owed}
        state |= {"last": dict(self._steps.last), "sums": dict(self._bound.sums)}
        if self._hindsight:
            state["at_goal"] = dict(self._hindsight.at_goal)
        if self._priorities:
            values = self._priorities.values[np.arange(oldest, written) % log.size]
            state |= {"priorities": torch.from_numpy(values), "highest": self._priorities.highest}

        def read(files: Pages | None) -> dict[str, Any]:
            start = min(written, max(oldest, log.written - log.size))
            return state | {"oldest": start, "pages": self._paging.save(start, written, files)}

        return read

    def _sample_sequences(
        self, sequences: Sequences, generator: np.random.Generator, count: int
    ) -> TensorDict:
        if count % sequences.length:
            raise InputError(f"{count} steps are no whole number of sequences of {sequences.length}.")
        self._drawn = self._draw(generator, count // sequences.length)
        rows, weights = sequences.from_starts(self._drawn)
        columns = self._transitions.starting_at(rows.ravel(), generator)
        sequences.pad(columns, rows, weights)
        if self._priorities:
            weights *= self._corrections(self._priorities)[:, None]
        columns["priority_weight"] = weights.ravel()
        self._drawn_weights = weights
        samples = self._for_the_loss(self._gatherer.gather(columns), count).reshape(rows.shape)
        samples["core_state"][:, 0] = sequences.first_states(self._drawn)
        return samples

    def _corrections(self, priorities: Priorities) -> np.ndarray:
        strength = 0.4 + 0.6 * min(1, self._collected / self._config.frames)
        return priorities.weights(self._drawn % self._log.size, strength)

    def _for_the_loss(self, tensors: dict[Any, torch.Tensor], count: int) -> TensorDict:
        normalizer = self._agent.normalizer
        if normalizer.changes_rewards:
            tensors[REWARD] = normalizer.scale_value(tensors[REWARD])
            self._agent.has_scaled_rewards = True
        samples = TensorDict(tensors, [count])
        return self._agent.normalized(samples) if normalizer.changes_observations else samples

    def _append(self, rows: Columns) -> None:
        if new := [
            key for key in self._steps.extras(rows) if key not in self._log.columns and key != "core_state"
        ]:
            self._row_bytes += sum(rows[key][:1].nbytes for key in new)
            needed = self._log.size * self._row_bytes
            if self._folder is None:  # on a disk, making the files shows it
                _require_room(self._config.replay_size, needed, None, self._ranks)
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

    def _take_errors(self, priorities: Priorities, samples: TensorDict) -> None:
        if (errors := samples.get("td_error", None)) is None:
            raise RuntimeError("With --priority, the update must set td_error in its batch.")
        errors = errors.numpy(force=True).ravel()
        if self._sequences:
            errors = sequence_errors(errors, self._drawn_weights)
        for numbers, own in self._ranks.gather((self._drawn, errors)):
            priorities.learn(numbers % self._log.size, own)


def _row_bytes(agent: TensorDictAgent, config: OffPolicyConfig) -> int:
    spaces = agent.spaces
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves) // config.frame_stack
    size += spaces.action_width * spaces.action_dtype.itemsize + 4 * agent.front.state_size
    size += 6 + LINK_BYTES  # with the reward and the two end flags
    if spaces.masked:
        size += sum(spaces.choices)
    if config.priority:
        size += 5
    return size


def _require_room(frames: int, needed: int, folder: str | None, ranks: Ranks) -> None:
    needed *= int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    what = f"A replay memory of {frames:,} frames"
    fix = "Lower --replay-size, or name a large disk with --replay-dir"
    if not folder:
        return require_memory(needed, what, fix)
    try:
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise InputError(f"--replay-dir {folder}: {error.strerror}. Name a folder that exists.") from None
    if needed > free:
        raise InputError(
            f"{what} would need about {needed / 2**30:,.1f} GiB, and {folder} has "
            f"{free / 2**30:,.1f} GiB free. {fix}."
        )
