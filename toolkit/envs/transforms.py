"""The state that a TorchRL env's transforms keep from one episode to the next."""

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from toolkit.errors import InputError
from toolkit.parallel.forkserver import CONTEXT

_NORMALIZERS = (envs.VecNormV2, envs.VecNorm, envs.ObservationNorm)
_REWARD_SCALERS = (
    *_NORMALIZERS,
    envs.RewardScaling,
    envs.RewardClipping,
    envs.BinarizeReward,
    envs.SignTransform,
)
_LEAVE_OBSERVATIONS = (
    envs.DoubleToFloat,
    envs.StepCounter,
    envs.InitTracker,
    envs.RewardSum,
    envs.TensorDictPrimer,
)
_PROBE_STEPS = 4


def transforms_of(env: EnvBase) -> list[Transform]:
    """From the innermost."""

    def flat(transform: Transform) -> list[Transform]:
        return (
            [x for part in transform for x in flat(part)]
            if isinstance(transform, envs.Compose)
            else [transform]
        )

    if not isinstance(env, envs.TransformedEnv):
        return []
    return [x for x in transforms_of(env.base_env) + flat(env.transform) if not isinstance(x, TaskRewards)]


class TaskRewards(Transform):
    """Notes the rewards before a transform scales or clips them, so that a score is the task's score."""

    def __init__(self, key: Any) -> None:
        super().__init__()
        self._key, self._seen = key, []  # type: ignore[var-annotated]

    @classmethod
    def within(cls, env: EnvBase) -> "TaskRewards | None":
        top = getattr(env, "transform", None) if isinstance(env, envs.TransformedEnv) else None
        for index, part in enumerate(top if isinstance(top, envs.Compose) else [top] if top else []):
            if isinstance(part, _REWARD_SCALERS) and env.reward_key in part.in_keys:
                env.insert_transform(index, tap := cls(env.reward_key))
                return tap
        return None

    def _step(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        self._seen.append(after[self._key].numpy(force=True).flatten())
        return after

    def take(self) -> Any:
        """Their sum since the last call, for each env."""
        total, self._seen[:] = sum(self._seen), []
        return total


class TransformState:
    """Found by playing a trial env twice from one seed: what then differs has outlived an episode.

    `make(size)` gives another copy of the env, or for a batched env one with that many rows.
    """

    def __init__(self, make: Callable[[int], EnvBase]) -> None:
        self.is_shared = False
        """Whether the copies of the env use one state. Otherwise each keeps its own."""
        self._unshareable: list[str] = []
        self._changing: list[str] = []
        self._for_rewards: set[str] = set()  # which no policy needs
        self._tensors: dict[str, Tensor] = {}
        self._lock: Any = None
        with _played(make(1)) as env:
            self._transforms = transforms_of(env)
            first = [copy.deepcopy(_values(part)) for part in self._transforms]
            places = [_addresses(part) for part in self._transforms]
            _play(env)
        with _played(make(2)) as other:
            twins = [_values(part) for part in transforms_of(other)]
        for index, part in enumerate(self._transforms):
            self._classify(index, part, first[index], places[index], twins[index])
        self._folded, self._unfolded = self._fold()

    def __bool__(self) -> bool:
        return bool(self._tensors or self._unshareable)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transforms": [], "_lock": None}  # they belong to this process

    def lost(self) -> list[str]:
        if names := [name for name in self._unshareable if name not in self._for_rewards]:
            return [
                f"The state of the env's {', '.join(names)} cannot be shared or saved. Keep it in buffers "
                "that change in place, whatever the batch size, and use --collector torchrl."
            ]
        if not self.is_shared and (
            names := [name for name in self._changing if name not in self._for_rewards]
        ):
            return [
                f"The env's {', '.join(names)} keeps state, which would reach neither evaluation nor a "
                "checkpoint. Use --collector torchrl, which shares and saves it."
            ]
        return []

    def warnings(self, ranks: int) -> list[str]:
        found = []
        if self._unfolded:
            found.append(
                f"load_policy and export cannot apply the env's {', '.join(self._unfolded)}, and need "
                "observations that have been through it. They apply the normalisers that come last."
            )
        if self.is_shared and ranks > 1 and self._changing:
            found.append(f"Each rank has its own {', '.join(self._changing)}, and that of rank 0 is saved.")
        return found

    def for_workers(self) -> tuple[dict[str, Tensor], Any]:
        """The arguments of `attach`, to send to workers as they start."""
        self._lock = CONTEXT.Lock()  # a new one, because a worker that was killed may hold the last
        return {name: tensor.share_memory_() for name, tensor in self._tensors.items()}, self._lock

    def attach(self, env: EnvBase, shared: Mapping[str, Tensor] | None = None, lock: Any = None) -> None:
        """Have `env` use and update `shared`. With none, it gets a frozen copy of the present state."""
        if self._tensors.keys() - _tensors_in(env).keys():
            with torch.random.fork_rng(devices=[]):
                _play(env)  # some transforms make their state at the first step
        own = _tensors_in(env)
        for name, tensor in (shared or self.state_dict()["tensors"]).items():
            own[name].data = tensor.to(own[name].device)
        for part in transforms_of(env):
            if shared and hasattr(part, "lock"):
                part.lock = lock
            elif not shared:
                getattr(part.eval(), "freeze", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        """`normalizers` lets a policy be loaded with no env: each observation key's (shift, scale)."""
        if not self.is_shared:
            return {"tensors": {}, "normalizers": {} if self.lost() else copy.deepcopy(self._normalizers())}
        is_locked = self._lock is not None and self._lock.acquire(timeout=1)
        try:
            return copy.deepcopy({"tensors": self._tensors, "normalizers": self._normalizers()})
        finally:
            if is_locked:
                self._lock.release()

    def _normalizers(self) -> dict[str, tuple[Tensor, Tensor]]:
        normalizers: dict[str, tuple[Tensor, Tensor]] = {}
        for part in (self._transforms[index] for index in self._folded):
            for key in (key for key in part.in_keys if key != "reward"):
                name = "/".join(("observation", *([key] if isinstance(key, str) else key)))
                (shift, scale), (old_shift, old_scale) = _affine(part, key), normalizers.get(name, (0, 1))
                normalizers[name] = (old_shift + old_scale * shift, old_scale * scale)
        return normalizers

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not (saved := state["tensors"]):  # they were not shared
            return
        if {k: v.shape for k, v in saved.items()} != {k: v.shape for k, v in self._tensors.items()}:
            raise InputError(f"The run saved the state of other transforms: {', '.join(saved)}. Check --env.")
        for name, tensor in self._tensors.items():
            tensor.copy_(saved[name])

    def _classify(self, index: int, part: Transform, first: dict, places: dict, twin: dict) -> None:
        now, label = _values(part), type(part).__name__
        if _is_for_rewards(part):
            label = f"{label} of rewards"
            self._for_rewards.add(label)
        moved = [name for name in now if not _is_equal(now[name], first.get(name))]
        is_normalizer = isinstance(part, _NORMALIZERS)
        if moved or (is_normalizer and not all(_is_equal(now[name], twin.get(name)) for name in now)):
            self._changing.append(label)
        names = [name for name in now if isinstance(now[name], Tensor)] if is_normalizer else moved
        addresses = _addresses(part)
        is_in_place = all(name in places and addresses.get(name) is places[name] for name in names)
        if is_in_place and all(now[name].shape == twin[name].shape for name in names):
            self._tensors |= {f"{index}.{type(part).__name__}.{name}": now[name].detach() for name in names}
        else:
            self._unshareable.append(label)

    def _fold(self) -> tuple[list[int], list[str]]:
        """The last normalisers, which a policy can apply itself, and the stateful transforms before them."""
        managed = {int(name.partition(".")[0]) for name in self._tensors}
        folded: list[int] = []
        for index, part in reversed(list(enumerate(self._transforms))):
            if isinstance(part, _NORMALIZERS) and index in managed and part.in_keys == part.out_keys:
                folded.insert(0, index)
            elif not (isinstance(part, _LEAVE_OBSERVATIONS) or _is_for_rewards(part)):
                break
        rest = (self._transforms[index] for index in sorted(managed - set(folded)))
        return folded, [type(part).__name__ for part in rest if not _is_for_rewards(part)]


def _is_for_rewards(part: Transform) -> bool:
    return set(part.out_keys or ()) == {"reward"}


def _affine(part: Any, key: Any) -> tuple[Tensor, Tensor]:
    """The normaliser as `(x - shift) / scale`."""
    if isinstance(part, envs.VecNormV2):
        return part.loc[key], part.scale[key]
    if isinstance(part, envs.VecNorm):
        return part.loc[key], part.scale[key].clamp_min(part.eps)
    return (part.loc, part.scale) if part.standard_normal else (-part.loc / part.scale, 1 / part.scale)


@contextmanager
def _played(env: EnvBase) -> Iterator[EnvBase]:
    try:
        with torch.random.fork_rng(devices=[]):
            _play(env)
            yield env
    finally:
        env.close(raise_if_closed=False)


def _play(env: EnvBase) -> None:
    """A few steps, and then a reset that is the same each time."""
    env.set_seed(1)
    env.rollout(_PROBE_STEPS)
    env.set_seed(0)
    torch.manual_seed(0)
    env.reset()


def _values(part: Transform) -> dict[str, Any]:
    found: dict[str, Any] = dict([*part.named_parameters(), *part.named_buffers()])
    for name, value in vars(part).items():
        if isinstance(value, TensorDictBase):
            found |= {f"{name}.{key}": leaf for key, leaf in value.flatten_keys().items()}
        elif isinstance(value, Tensor | np.ndarray | numbers.Number):
            found[name] = value
        elif isinstance(value, list | dict | set) and not name.startswith("_"):
            found[name] = len(value)
    return {
        name: value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        for name, value in found.items()
        if not nn.parameter.is_lazy(value)
    }


def _addresses(part: Transform) -> dict[str, Any]:
    """Each tensor's storage, which stays the same object while the tensor is changed in place."""
    tensors = {name: value for name, value in _values(part).items() if isinstance(value, Tensor)}
    return {name: tensor.untyped_storage() for name, tensor in tensors.items()}


def _tensors_in(env: EnvBase) -> dict[str, Any]:
    parts = enumerate(transforms_of(env))
    return {
        f"{i}.{type(part).__name__}.{name}": own for i, part in parts for name, own in _values(part).items()
    }


def _is_equal(one: Any, other: Any) -> bool:
    one, other = (value.numpy(force=True) if isinstance(value, Tensor) else value for value in (one, other))
    return np.array_equal(one, other)
