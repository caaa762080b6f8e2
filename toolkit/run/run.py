"""The life of one training run."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Self, cast

import torch
from tensordict import TensorDict

from toolkit.collect import Collected, Collector
from toolkit.config.base import BaseConfig, asked_ranks, without_effect
from toolkit.config.fields import settings_of
from toolkit.config.groups import TeamSettings
from toolkit.envs import EnvSource
from toolkit.errors import InputError, WorkerFailed, notice
from toolkit.graphs import around_compiling
from toolkit.graphs.gpu import upload
from toolkit.learn import Learner, OffPolicyConfig, Update
from toolkit.models import ActorCritic, Agent, Team, TensorDictAgent
from toolkit.models.normalizer import Standardizer
from toolkit.parallel.group import Group
from toolkit.parallel.isolation import go_home, process_kept, seed_globals
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import watching
from toolkit.run.checkpoint import ENV_TRANSFORMS, Checkpoint, as_numpy, storable
from toolkit.run.collecting import Collecting
from toolkit.run.folder import RunFolder
from toolkit.run.gaps import require_no_gaps
from toolkit.run.hardware import pick_device, torch_threads
from toolkit.run.keeper import Keeper
from toolkit.run.limits import is_small_work, require_room
from toolkit.run.loggers import require_logger
from toolkit.run.result import Result
from toolkit.run.signals import Signals
from toolkit.run.state import RunState
from toolkit.run.stopping import Stopping
from toolkit.run.stored import evaluation_env, require_fit, restore_transforms
from toolkit.run.targets import copy_to_targets
from toolkit.run.warm_start import warm_start
from toolkit.spaces.team import TeamSpaces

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
        self._group = Group(_rank_count(config), config.env_timeout)
        self.ranks = self._group.ranks
        if self.ranks.size > 1 and "ranks" not in settings_of(type(config)):
            raise InputError(f"{config.recipe} has one learner, so it cannot run under torchrun.")
        best = pick_device(config.device)
        self.env = EnvSource.from_settings(vars(config))
        _require_kind(config, self.env)
        if (
            config.device == "auto"
            and best.type == "cuda"
            and self.ranks.size == 1
            and is_small_work(config, self.env.spaces)
        ):
            notice("This network is small, so the CPU is faster than the GPU. --device cuda overrides that.")
            best = torch.device("cpu")
        self.device = self._group.own_device(best, config.device)
        require_room(config, self.env.spaces, self.env.steps_as_one)
        self._evaluation_env = evaluation_env(config, self.env) if self.ranks.rank == 0 else self.env
        self._state = RunState(config)
        self._signals = Signals()
        self._collecting = Collecting(self.env.is_exclusive, getattr(config, "worker_restarts", 0))
        self._is_empty = True  # until something may have been trained
        self._keeper: Keeper | None = None
        self._has_batches = False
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
    def evaluation(self) -> dict[str, Any] | None:
        """The figures of this process's latest evaluation, if it has made one."""
        return self._keeper.evaluation if self._keeper else None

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
        torch.manual_seed(derive_seed(self._config.seed, Stream.WEIGHTS))  # the same on every rank
        return ActorCritic.from_config(self.env.spaces, self._config).to(self.device)

    def make_team(self) -> Team:
        """The same for an env with several agents, from a `TeamConfig`."""
        torch.manual_seed(derive_seed(self._config.seed, Stream.WEIGHTS))
        return Team.from_config(cast(TeamSpaces, self.env.spaces), self._config).to(self.device)

    def make_agent(self, make_policy: Callable[..., Any], **arguments: Any) -> TensorDictAgent:
        """An agent on this run's device, whose policy is `make_policy(run.env.spaces, **arguments)`.

        It seeds torch alike on every rank, so make the other networks after it.
        """
        torch.manual_seed(derive_seed(self._config.seed, Stream.WEIGHTS))
        self._code["network"] = make_policy
        agent = TensorDictAgent(make_policy, self.env.spaces, **arguments)
        if isinstance(self._config, OffPolicyConfig) and self._config.normalize:
            agent.standardizer = Standardizer(agent.spaces)
        return agent.to(self.device)

    def track(self, *, model: Agent, learner: Any = None, **others: Any) -> None:
        """Save these in every checkpoint, and restore them now on resume. Each has a `state_dict`.

        Track a loss that has networks of its own, unless a `Learner` trains it.
        """
        parts = {"model": model, **({} if learner is None else {"learner": learner}), **others}
        parts |= {f"{name}.loss": own._loss_state for name, own in parts.items() if isinstance(own, Learner)}
        updates = {name: own._stepping if isinstance(own, Learner) else own for name, own in parts.items()}
        parts |= {
            f"{name}.compiling": own._history for name, own in updates.items() if isinstance(own, Update)
        }
        if self.env.transforms:
            parts[ENV_TRANSFORMS] = self.env.transforms
        self._state.track(parts, self._fetch_page, functools.partial(require_no_gaps, parts, self.ranks))
        if self._config.init_from and not self._state.is_resumed:
            warm_start(model, self._config.init_from, self.env, report=self.ranks.rank == 0)
            copy_to_targets(parts.values())

    def log(self, metrics: Mapping[str, Any] | None = None, **named: Any) -> None:
        """Add numbers to the next row of `metrics.jsonl`. Several under one name are averaged.

        In a loop that does not use `batches`, this is also where a signal stops the run.
        """
        self._state.metrics.add({**(metrics or {}), **named})
        if not self._has_batches:
            self._is_empty = False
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
        self._has_batches = True
        if self._stopping.goal is None:
            self._stopping.goal = stop_at
        goal = self._stopping.goal
        # A start that is past the goal would end the run as solved before it had played.
        may_start_there = first_return is not None and (goal is None or first_return < goal)
        self._stopping.has_fixed_start = may_start_there
        if state.metrics.running_return is None and may_start_there:
            state.metrics.running_return = first_return
        if self.ranks.rank == 0:
            keeper = self._keeper = self._make_keeper()
            if state.counters.owed_since is not None:
                keeper.after_batch(state.counters.owed_since, self._is_over())
        self._collecting.collector = collector
        expects_old_episodes = self.frames > 0 and self.ranks.rank == 0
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
            if to_device:
                batch = upload(batch, self.device, self._config.pin_memory)
            arrived = time.perf_counter()
            self._in_hand, self._is_empty = shares, False
            if len(batch):
                state.model.observe(batch, self.ranks.sum)
            state.metrics.add_episodes([episode for share in shares for episode in share.episodes])
            yield batch
            self.log(collected.metrics, collect_s=arrived - began, learn_s=time.perf_counter() - arrived)
            self._after_batch()

    def __enter__(self) -> Self:
        config = self._config
        with ExitStack() as held:
            held.enter_context(process_kept())
            checkpoint = self._open_folder(held) if self.ranks.rank == 0 else None
            held.enter_context(torch_threads(config.threads))
            held.callback(self._group.close)
            as_other_rank = (
                functools.partial(_train_as_other_rank, self._train, self.env) if self._train else None
            )
            self._group.join(as_other_rank, config, self.device)
            checkpoint = self.ranks.gather(checkpoint)[0]
            if checkpoint and self.ranks.rank > 0:
                self._state.resume_from(checkpoint)
            self.env.changes = dict(self._state.env_changes)
            seed_globals(derive_seed(config.seed, Stream.GLOBAL, self.ranks.rank, 0, 0))
            held.enter_context(watching(self._save_before_exit))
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
                return self._abandon(error)
            try:
                self._finish()
            except BaseException as late_error:
                self._abandon(late_error)
                raise

    def _open_folder(self, held: ExitStack) -> Checkpoint | None:
        config = self._config
        labels = (config.recipe, self.env.name.rpartition(":")[2], f"seed{config.seed}")
        self._folder = RunFolder(config.out) if config.out else RunFolder.new(*labels)
        held.callback(self._folder.release)
        self._folder.claim(config.resume)
        checkpoint = self._folder.last_checkpoint() if config.resume else None
        if checkpoint:
            self._state.resume_from(checkpoint)
            require_fit(self.env, checkpoint)
            restore_transforms(self.env, checkpoint)
        for sentence in self.env.lost_state():
            if not checkpoint:
                raise InputError(sentence)
            notice(f"warning: {sentence}")  # the run has begun so
        for sentence in without_effect(config, self, checkpoint["config"] if checkpoint else None):
            notice(f"warning: {sentence}")
        return checkpoint

    def _fetch_page(self, name: str) -> Any:
        """Through rank 0, because other nodes may not see the run folder."""
        return self.ranks.gather(self._folder.pages.get(name) if self.ranks.rank == 0 else None)[0]

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        with ExitStack() as held:
            if self._keeper and self._in_hand:  # a policy is too quickly compiled to speak of
                held.enter_context(self._keeper.progress.waiting("Compiling the update"))
            held.enter_context(self._signals.interruptible())
            yield

    def _make_keeper(self) -> Keeper:
        parts = (
            self._config,
            self._folder,
            self._state,
            self._evaluation_env,
            self._signals,
            self._collecting,
        )
        try:
            return Keeper(*parts, is_over=self._has_batches and self._is_over())
        except InputError:
            if not self._state.is_resumed:
                self._folder.erase()
            raise

    def _keep_what_is_tracked(self) -> None:
        """For a recipe that trains without `batches`."""
        if self._state.tracked and not self._has_batches and self.ranks.rank == 0 and not self._keeper:
            self._keeper = self._make_keeper()

    def _is_a_failed_start(self, error: BaseException) -> bool:
        is_early = isinstance(error, InputError) or not self._collecting.has_started
        return self._is_empty and self._has_batches and is_early

    def _save_before_exit(self, error: BaseException) -> None:
        """Called from the watchdog's thread, when an env will not give the main one back."""
        if self._keeper:
            self._keeper.abandon(error, not self._in_hand, self._is_a_failed_start(error))

    def _after_batch(self) -> None:
        counters, before = self._state.counters, self.frames
        counters.frames += sum(share.frames for share in self._in_hand)
        counters.epochs += self._in_hand[0].batches
        self._state.positions = {
            i: place for share in self._in_hand for i, place in (share.positions or {}).items()
        }
        self._in_hand = []
        self.log(self._state.model.metrics())
        if self._keeper:
            self._keeper.refresh_recent(before)
            if self._each_batch:
                self._each_batch(self)
            self._stopping.watch_the_clock()
            self._keeper.after_batch(before, self._is_over())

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
        self._keep_what_is_tracked()
        result = None
        if self._keeper:
            status = self._stopping.status(self._state) or "finished"
            evaluation = self._keeper.finish(status)
            go_home()  # the path may be relative
            result = Result(self._folder.path, status, self.frames, self._state.wall_s(), evaluation)
        if result := self.ranks.gather(result)[0]:
            self.result = result
            result._remember(self._config, self._code)

    def _abandon(self, error: BaseException) -> None:
        self._signals.ignore()
        self._group.is_broken = True
        stopped = self._signals.received is not None
        cause = error
        if not stopped and isinstance(error, RuntimeError):
            try:
                self._group.raise_failure()
            except WorkerFailed as failure:
                cause = failure
        if not (self._is_empty and (self._state.is_resumed or isinstance(error, InputError))):
            with suppress(FloatingPointError):  # there is no good state to save
                self._keep_what_is_tracked()
        if self._keeper:
            self._keeper.abandon(
                None if stopped else cause, not self._in_hand, self._is_a_failed_start(error)
            )
        if stopped:
            raise self._signals.exit() from None
        if cause is not error:
            raise cause from None


def _train_as_other_rank(train: Callable[[Any], Any], env: EnvSource, config: BaseConfig) -> None:
    env.register_here()
    train(config)


def _require_kind(config: BaseConfig, env: EnvSource) -> None:
    has_agents, trains_team = isinstance(env.spaces, TeamSpaces), isinstance(config, TeamSettings)
    if has_agents and not trains_team:
        raise InputError(
            f"{env.name} has several agents, and {config.recipe} trains one. Use the recipe mappo."
        )
    if trains_team and not has_agents:
        raise InputError(f"{config.recipe} needs a PettingZoo env, and {env.name} has one agent. Use ppo.")


def _rank_count(config: BaseConfig) -> int:
    """`ranks = None` means one for each GPU, if the device is left open."""
    cards = torch.cuda.device_count() if config.device in ("auto", "cuda") else 0
    return asked_ranks(config) or max(1, cards)
