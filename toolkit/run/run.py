"""The life of one training run."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, Self

from tensordict import TensorDict

from toolkit.collect import Collected, Collector
from toolkit.config.base import BaseConfig, without_effect
from toolkit.config.criteria import criterion
from toolkit.diagnosis import main_finding
from toolkit.envs.source import NO_ENV
from toolkit.errors import InputError, notice
from toolkit.graphs import around_compiling
from toolkit.graphs.gpu import upload
from toolkit.logs.log import read_log, split_episodes
from toolkit.models import ActorCritic, Agent, Players, Team, TensorDictAgent
from toolkit.parallel.isolation import process_kept, return_to_start_folder, seed_globals
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import watching
from toolkit.run import building, opening, placement
from toolkit.run.collecting import Collecting
from toolkit.run.ending import Ending
from toolkit.run.hardware import pick_device
from toolkit.run.ladder import LADDER, Ladder
from toolkit.run.limits import require_room
from toolkit.run.loading import evaluation_env
from toolkit.run.loggers import require_logger
from toolkit.run.origin import Origin
from toolkit.run.result import Result
from toolkit.run.signals import Signals
from toolkit.run.signs import signs_of
from toolkit.run.state import RunState
from toolkit.run.stopping import Stopping
from toolkit.run.targets import copy_to_targets
from toolkit.run.threads import Threads
from toolkit.run.warm_start import take_critics, warm_start
from toolkit.run.wiring import NormalizerCheck, check_wiring, with_companions
from toolkit.run.writer import Writer
from toolkit.store.checkpoint import ENV_TRANSFORMS, Checkpoint
from toolkit.store.storable import as_numpy, storable

EachBatch = Callable[["Run"], object]
"""The type of `each_batch`."""


class Run:
    """Counts, logs, evaluates, saves and stops, between a recipe's batches.

    Use it as a context manager. However the block ends, the last good state is saved. If the config has
    `ranks`, the other ranks are started here, and each calls `train(config)`. Only rank 0 writes, and only
    it calls `each_batch(run)`, after each batch and before any evaluation or save.
    """

    result: Result

    def __init__(
        self,
        config: BaseConfig,
        train: Callable[[Any], Any] | None = None,
        each_batch: EachBatch | None = None,
    ) -> None:
        if not (each_batch is None or callable(each_batch)):
            raise InputError(f"each_batch must be a function that takes the run, not {each_batch!r}.")
        self._config, self._train, self._each_batch = config, train, each_batch
        self._stopping = Stopping(config)
        require_logger(config.logger)
        self._group = placement.make_group(config)
        self.ranks = self._group.ranks
        best_device = pick_device(config.device)  # first, because trying the env may take long
        self.env = opening.env_of(config)
        self._held_out: TensorDict | None = None
        opening.require_kind(config, self.env)
        self.device = placement.own_device(config, best_device, self.env.spaces, self._group)
        require_room(config, self.env.spaces, self.env.steps_as_one)
        self._evaluation_env = evaluation_env(config, self.env) if self.ranks.rank == 0 else self.env
        self._state = RunState(config)
        self._state.columns = opening.columns_of(config)
        self._origin = Origin(config, sys._getframe(1), self.env)
        self._signals = Signals()
        self._collecting = Collecting(self.env.is_exclusive, getattr(config, "worker_restarts", 0))
        self._ending = Ending(self._state, self._group, self._signals, self._collecting, self._make_writer)
        self._env_changes: dict[str, Any] = {}  # that the open envs have yet to get
        self._code = {name: getattr(config, name, None) for name in ("network", "encoder")}
        self._in_hand: list[Collected] = []  # each rank's batch, while it is being trained on

    @property
    def frames(self) -> int:
        """Frames that all ranks trained on before the present batch."""
        return self._state.counters.frames

    @property
    def epochs(self) -> int:
        """Batches trained on before the present one."""
        return self._state.counters.epochs

    @property
    def progress(self) -> float:
        """The share of the budget that was spent before the present batch, for schedules."""
        return min(1.0, self.frames / self._config.frames)

    @property
    def recent_return(self) -> float | None:
        """The training return on the progress line, once there is one. Only rank 0 has it."""
        return self._state.metrics.recent_return

    @property
    def recent_figures(self) -> dict[str, float]:
        """Means over the last 20 training episodes, or all that ended in the latest batch if those are more.

        It has `return`, `length` and the numbers from `info`. It is the same on every rank.
        """
        return self._state.metrics.recent_figures()

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """The figures of this process's latest evaluation, if it has made one."""
        return self._ending.writer.evaluation if self._ending.writer else None

    def set_env(self, **values: Any) -> None:
        """Set attributes of every training env, from the next batch that has not begun. A resume keeps them.

        Evaluation's envs are left as they are. Values may be what a checkpoint can hold.
        """
        for name in values:
            self.env.require_attribute(name)
        plain = as_numpy(storable(values, "set_env"))
        self._env_changes |= plain
        self._state.env_changes |= plain

    def stop(self) -> None:
        """End the run after the present batch, as `stopped`. It is evaluated, saved and resumable."""
        self._stopping.is_asked = True

    def make_model(self) -> ActorCritic:
        """The network that the config describes, for this run's env and on its device."""
        return building.make_model(self._config, self.env).to(self.device)

    def make_team(self) -> Team:
        """The same for an env with several agents, from a `TeamConfig`."""
        return building.make_team(self._config, self.env).to(self.device)

    def make_players(self) -> Players:
        """The same for a turn-based game, from a `GameConfig`."""
        return building.make_players(self._config, self.env).to(self.device)

    def make_agent(self, make_policy: Callable[..., Any], **arguments: Any) -> TensorDictAgent:
        """An agent on this run's device, whose policy is `make_policy(run.env.spaces, **arguments)`.

        It seeds torch alike on every rank, so make the other networks after it.
        """
        self._code["network"] = make_policy
        self._origin.add_policy(make_policy)
        spaces, private = self.env.spaces, self.env.facts.privileged_keys
        return building.make_agent(self._config, spaces, make_policy, arguments, private).to(self.device)

    def read_log(self, validation: float = 0.0) -> TensorDict:
        """The transitions in `--data`, for a `Replay`.

        With no env, that share of the episodes is held out, and evaluation estimates the return from them.
        """
        config: Any = self._config
        log = read_log(config.data, config.columns, self.env.spaces)
        if self.env.name == NO_ENV and not config.eval_env:
            log, self._held_out = split_episodes(log, validation)
        return log

    def track(self, *, model: Agent, learner: Any = None, **others: Any) -> None:
        """Save these in every checkpoint, and restore them now on resume. Each has a `state_dict`.

        Track a loss that has networks of its own, unless a `Learner` trains it.
        """
        parts = with_companions(
            {"model": model, **({} if learner is None else {"learner": learner}), **others}
        )
        self._normalizer_check = NormalizerCheck(parts)
        if isinstance(model, Players):
            parts[LADDER] = Ladder()
        if self.env.transforms:
            parts[ENV_TRANSFORMS] = self.env.transforms
        if self.ranks.rank == 0:
            self._state.note_policy(model, self._folder.path)
            self._state.begin(self._origin.start(self.frames))
        self._state.track(parts, self._fetch_page, functools.partial(check_wiring, parts, self.ranks))
        if self._config.init_from and not self._state.is_resumed:
            warm_start(model, self._config.init_from, self.env, report=self.ranks.rank == 0)
            take_critics(parts.get("loss"), self._config.init_from, report=self.ranks.rank == 0)
            copy_to_targets(parts.values())

    def log(self, metrics: Mapping[str, Any] | None = None, **named: Any) -> None:
        """Add numbers to the next row of `metrics.jsonl`. Several under one name are averaged.

        In a loop that does not use `batches`, this is also where a signal stops the run.
        """
        self._state.metrics.add({**(metrics or {}), **named})
        if not self._ending.uses_batches:
            self._ending.may_have_trained = True
            with self._signals.interruptible():
                pass

    def batches(
        self,
        collector: Collector,
        *,
        stop_at: float | None = None,
        first_return: float | None = None,
        to_device: bool = True,
    ) -> Iterator[TensorDict]:
        """Yield batches, on the run's device, until the budget is spent or the goal is passed.

        `stop_at` is the goal if the config names none. The running return starts from `first_return`, if
        that is below the goal, or else from the first episodes' mean. With `to_device=False`, a batch stays
        where it was collected, which saves two copies if it only goes into a `Replay`.
        """
        state = self._state
        if not state.tracked:
            raise RuntimeError("Call run.track(model=..., learner=...) before run.batches().")
        self._ending.uses_batches = True
        self._stopping.set_goal(stop_at, first_return, state.metrics)
        if self.ranks.rank == 0:
            writer = self._ending.writer = self._make_writer()
            if state.counters.owed_since is not None:
                writer.after_batch(state.counters.owed_since, self._is_over())
        self._collecting.collector = collector
        expects_old_episodes = self.frames > 0 and self.ranks.rank == 0
        learned = math.inf
        while self._goes_on():
            began = time.perf_counter()
            # So that a recipe which draws from NumPy or Python resumes exactly, on every rank.
            seed_globals(derive_seed(self._config.seed, Stream.GLOBAL, self.ranks.rank, self.frames, 2))
            with self._signals.interruptible():
                collected = self._collecting.collect(self.frames, state.positions)
                shares = self.ranks.gather(collected._replace(batch=None))
            if expects_old_episodes and not all(share.restored for share in shares):
                notice("This run's envs cannot be put back as they were, so it goes on with new episodes.")
            expects_old_episodes = False
            batch = collected.batch
            signs = signs_of(batch, self.env.spaces)  # now, because the recipe may change the batch
            if to_device:
                batch = upload(batch, self.device, self._config.pin_memory)
            arrived = time.perf_counter()
            self._threads.share_cores(arrived - began, learned)
            self._in_hand = shares
            self._ending.may_have_trained = self._ending.is_in_update = True
            if len(batch):
                state.model.observe(batch, self.ranks.sum)
            state.metrics.add_episodes([episode for share in shares for episode in share.episodes])
            yield batch
            self._normalizer_check.after_batch()
            learned = time.perf_counter() - arrived
            self.log(collected.metrics | signs, collect_s=arrived - began, learn_s=learned)
            self._after_batch()

    def __enter__(self) -> Self:
        config = self._config
        with ExitStack() as held:
            held.enter_context(process_kept())
            checkpoint = self._open_folder(held) if self.ranks.rank == 0 else None
            held.callback(self._group.close)
            placement.join_ranks(self._group, self._train, config, self.env, self.device)
            self._threads = Threads(config, self.ranks, self.device)
            held.enter_context(self._threads.in_use())
            checkpoint = self.ranks.gather(checkpoint)[0]
            if checkpoint and self.ranks.rank > 0:
                self._state.resume_from(checkpoint)
            self.env.changes = dict(self._state.env_changes)
            seed_globals(derive_seed(config.seed, Stream.GLOBAL, self.ranks.rank, 0, 0))
            held.enter_context(watching(self._ending.before_forced_exit))
            held.enter_context(around_compiling(self._compiling))
            if not self._group.is_started_by_rank_0:
                self._signals.install()
                held.callback(self._signals.restore)
            self._held = held.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._held:
            self._held.callback(self._collecting.close)  # after the save, because an env may hang in it
            if error is not None:
                return self._ending.abandon(error)
            try:
                self._finish()
            except BaseException as late_error:
                self._ending.abandon(late_error)
                raise

    def _open_folder(self, held: ExitStack) -> Checkpoint | None:
        config = self._config
        self._folder = opening.claim_folder(config, self.env, held)
        checkpoint = opening.resume(config, self.env, self._folder, self._state)
        for sentence in without_effect(config, self, checkpoint["config"] if checkpoint else None):
            notice(f"warning: {sentence}")
        return checkpoint

    def _fetch_page(self, name: str) -> Any:
        """Through rank 0, because other nodes may not see the run folder."""
        return self.ranks.gather(self._folder.pages.get(name) if self.ranks.rank == 0 else None)[0]

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        with ExitStack() as held:
            if (writer := self._ending.writer) and self._in_hand:  # a policy compiles too fast to announce
                held.enter_context(writer.progress.waiting("Compiling the update"))
            held.enter_context(self._signals.interruptible())
            yield

    def _make_writer(self) -> Writer:
        parts = (
            self._config,
            self._folder,
            self._state,
            self._evaluation_env,
            self._signals,
            self._collecting,
            self._held_out,
        )
        try:
            writer = Writer(*parts, is_over=self._ending.uses_batches and self._is_over())
        except InputError:
            if not self._state.is_resumed:
                self._folder.erase()
            raise
        self._folder.keep_copies(self._origin.copies())
        return writer

    def _after_batch(self) -> None:
        counters, before = self._state.counters, self.frames
        counters.frames += sum(share.frames for share in self._in_hand)
        counters.epochs += self._in_hand[0].batches
        self._state.positions = {
            i: place for share in self._in_hand for i, place in (share.positions or {}).items()
        }
        self._in_hand, self._ending.is_in_update = [], False
        self.log(self._state.model.metrics())
        if writer := self._ending.writer:
            writer.refresh_recent(before)
            if self._each_batch:
                self._each_batch(self)
            self._stopping.watch_the_clock()
            writer.after_batch(before, self._is_over())

    def _is_over(self) -> bool:
        return self._stopping.status(self._state) is not None

    def _goes_on(self) -> bool:
        """Rank 0 decides, because it alone evaluates and calls `each_batch`. Changes to the envs go along."""
        is_over, changes = self.ranks.gather((self._is_over(), self._env_changes))[0]
        self._env_changes = {}
        self.env.changes |= changes
        if not is_over:
            self._collecting.set_env(changes)
        return not is_over

    def _finish(self) -> None:
        if self._in_hand:  # the recipe left its loop with `break`
            self._after_batch()
        result = None
        if writer := self._ending.writer_for_last_save():
            status = self._stopping.status(self._state) or "finished"
            evaluation = writer.finish(status, self._stopping.time_budget(self._state))
            return_to_start_folder()  # the path may be relative
            ending = (status, self.frames, self._state.wall_s(), evaluation)
            limits = tuple(map(str, criterion(self._config.best_by).limits))
            kept = self._state.counters.best_return is not None if limits else None
            result = Result(self._folder.path, *ending, main_finding(self._folder.path), limits, kept)
        if result := self.ranks.gather(result)[0]:
            self.result = result
            result._remember(self._config, self._code)
