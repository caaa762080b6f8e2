"""What `--env` names: a registered id or a callable. Each knows which forms of its env it can make."""

import dataclasses
import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from toolkit.config.groups import OPEN_SPIEL
from toolkit.config.user_code import callables_in, import_callable, import_module
from toolkit.envs.adapters.from_envpool import PoolVector
from toolkit.envs.adapters.from_open_spiel import load_game
from toolkit.envs.adapters.from_sb3 import VectorFromSB3, is_vec_env
from toolkit.envs.adapters.from_simulator import VectorFromSimulator, is_simulator
from toolkit.envs.adapters.from_torchrl import VectorFromTorchRL
from toolkit.envs.adapters.from_torchrl_team import TeamFromTorchRL, groups_of
from toolkit.errors import InputError, missing_extra, require_extra, suggest

_EXTRAS = ("box2d", "mujoco")


@dataclasses.dataclass(frozen=True)
class Registered:
    """It holds the spec, which carries the registration to other processes."""

    spec: EnvSpec
    kwargs: dict[str, Any]
    is_batched = False

    @property
    def creator(self) -> Any:
        return _loaded(self.spec.entry_point or self.spec.vector_entry_point)

    @property
    def extra(self) -> str | None:
        """The toolkit's extra that installs what this env needs."""
        return next((extra for extra in _EXTRAS if f"envs.{extra}" in str(self.spec.entry_point)), None)

    @property
    def is_stock(self) -> bool:
        """Whether it is known to keep to Gymnasium's API, draw only from `np_random`, and have copies."""
        home = self.spec.entry_point
        home = home if isinstance(home, str) else getattr(home, "__module__", "")
        is_ours = home.startswith("toolkit.envs.") and not any(map(callable, self.kwargs.values()))
        return is_ours or home.startswith(("gymnasium.envs.", "ale_py."))

    @property
    def has_twin_forms(self) -> bool:
        """Whether its single env is known to be one row of its vector env."""
        return str(self.spec.vector_entry_point).startswith("toolkit.envs.")

    @property
    def clips_rewards(self) -> bool:
        """ALE's vector env would clip rewards itself. That is done after they are scored."""
        is_ale = str(self.spec.vector_entry_point).startswith("ale_py.")
        return is_ale and self.kwargs.get("reward_clipping", True)

    def rendering(self, vectorized: bool, is_offered: bool) -> Self:
        creator = (
            self.spec.vector_entry_point if vectorized and not self.has_twin_forms else self.spec.entry_point
        )
        return dataclasses.replace(self, kwargs=self.kwargs | _render_mode(_loaded(creator), is_offered))

    def single(self, keep_limit: bool, adapt: Callable[[Any], gymnasium.Env]) -> gymnasium.Env:
        spec = self.spec
        if not self.is_stock:  # Gymnasium's own wrappers go around it, and need its API
            creator = _loaded(spec.entry_point)
            spec = dataclasses.replace(spec, entry_point=lambda **kwargs: adapt(creator(**kwargs)))
        return gymnasium.make(spec, None if keep_limit else -1, disable_env_checker=True, **self.kwargs)

    def vector(self, size: int, limit: dict[str, Any]) -> VectorEnv:
        if not self.spec.vector_entry_point:
            raise InputError(f"{self.spec.id} has no native vector form. Leave out --vectorized.")
        options: dict[str, Any] = self.kwargs | limit
        options |= {"reward_clipping": False} if self.clips_rewards else {}
        return gymnasium.make_vec(self.spec, size, "vector_entry_point", **options)

    def returns_again(self, first: Any) -> bool:
        return False

    def on_device(self, size: int, device: Any) -> Any:
        return self.vector(size, {})


@dataclasses.dataclass(frozen=True)
class Called:
    """A class or function. One that takes `num_envs` makes that many envs as one."""

    function: Callable[..., Any]
    kwargs: dict[str, Any]
    ignore_keys: Sequence[str] = ()  # these two are for an env with several agents
    reads_state: bool = True
    spec = None
    extra = None
    is_stock = clips_rewards = has_twin_forms = False

    @property
    def creator(self) -> Any:
        return self.function

    @property
    def is_batched(self) -> bool:
        return _takes(self.function, "num_envs")

    def rendering(self, vectorized: bool, is_offered: bool) -> Self:
        return dataclasses.replace(self, kwargs=self.kwargs | _render_mode(self.function, is_offered))

    def single(self, keep_limit: bool, adapt: Callable[[Any], Any]) -> Any:
        return adapt(self.function(**self.kwargs))

    def returns_again(self, first: Any) -> bool:
        """Whether it returns the env that it returned before."""
        if self.is_batched or inspect.isclass(getattr(self.function, "__wrapped__", self.function)):
            return False
        env = self.function(**self.kwargs)
        if getattr(env, "unwrapped", env) is first:
            return True
        getattr(env, "close", lambda: None)()
        return False

    def vector(self, size: int, limit: dict[str, Any]) -> VectorEnv:
        made = self.batched(size)
        if isinstance(made, EnvBase) and groups_of(made):
            return TeamFromTorchRL(made, size, self.ignore_keys, self.reads_state)
        if isinstance(made, EnvBase):
            return VectorFromTorchRL(made, size)
        if is_simulator(made):
            return VectorFromSimulator(made, lambda: self.batched(size))
        return VectorFromSB3(made) if is_vec_env(made) else made

    def batched(self, size: int) -> Any:
        place = {"device": "cpu"} if _takes(self.function, "device", required=True) else {}
        return self.function(**place | self.kwargs | {"num_envs": size})

    def on_device(self, size: int, device: Any) -> Any:
        place = {"device": device} if _takes(self.function, "device") else {}
        make = functools.partial(self.function, **self.kwargs | place | {"num_envs": size})
        made = make()
        return VectorFromSimulator(made, make) if is_simulator(made) else made


@dataclasses.dataclass(frozen=True)
class Pooled(Called):
    """A task that only EnvPool has. `function` is `PoolVector` with its name."""

    is_stock = True

    @property
    def is_batched(self) -> bool:
        return True

    def rendering(self, vectorized: bool, is_offered: bool) -> Self:
        return dataclasses.replace(self, kwargs=self.kwargs | {"render_mode": "rgb_array"})

    def vector(self, size: int, limit: dict[str, Any]) -> VectorEnv:
        return self.function(size, self.kwargs | limit)


@dataclasses.dataclass(frozen=True)
class Spiel(Called):
    """An OpenSpiel game. `function` is `load_game` with its name."""

    is_stock = True

    def returns_again(self, first: Any) -> bool:
        return False


def find_maker(
    env: str | Callable[..., Any],
    kwargs: dict[str, Any],
    or_in_envpool: bool = False,
    takes_turns: bool = False,
) -> Registered | Called:
    if not isinstance(env, str):
        return Called(env, kwargs)
    if env.startswith(OPEN_SPIEL):
        require_extra(env, "open-spiel", "pyspiel")
        return Spiel(functools.partial(load_game, env.removeprefix(OPEN_SPIEL)), kwargs)
    where, _, attribute = env.rpartition(":")
    if where.partition(".")[0] in ("mpe2", "pettingzoo"):
        require_extra(env, "pettingzoo", where.partition(".")[0])
    module = import_module(where, "--env") if where else None
    if module and callable(getattr(module, attribute, None)):
        return Called(import_callable(env, "--env"), kwargs)
    if attribute.startswith("ALE/") or "NoFrameskip-" in attribute:
        try:
            import ale_py  # noqa: F401  (it registers the games)
        except ImportError:
            raise missing_extra(env, "atari") from None
    if attribute.startswith("MinAtar/"):
        require_extra(env, "minatar", "minatar")
        if "MinAtar/Breakout-v1" not in gymnasium.registry:
            import_module("minatar.gym", "--env").register_envs()
    if attribute in gymnasium.registry:
        return Registered(gymnasium.spec(attribute), kwargs)
    if "/" in env and not module and importlib.util.find_spec("pettingzoo"):
        pettingzoo = import_module("pettingzoo", "--env")
        for api in ("aec", "parallel") if takes_turns else ("parallel", "aec"):
            if (name := re.sub(r"_(v\d+)$", r"-\1", env)) in getattr(pettingzoo, f"{api}_registry", ()):
                return Called(functools.partial(pettingzoo.make, api, name), kwargs)
    if module:
        hint = suggest(attribute, [*callables_in(module), *gymnasium.registry])
        raise InputError(f"{where} neither defines nor registers {attribute!r}.{hint}")
    if or_in_envpool:
        return Pooled(functools.partial(PoolVector, env), kwargs)
    raise InputError(
        f"There is no env {env!r}.{suggest(env, gymnasium.registry)} If a package registers it, write "
        "module:Id. If it is EnvPool's, add --env-backend envpool. If it is OpenSpiel's, write "
        f"{OPEN_SPIEL}NAME."
    )


def _loaded(creator: Any) -> Any:
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _render_mode(creator: Any, is_offered: bool) -> dict[str, str]:
    """`is_offered` is for PettingZoo's makers, which are functions with no metadata."""
    modes = getattr(getattr(creator, "__wrapped__", creator), "metadata", None)
    declared = modes.get("render_modes", ()) if isinstance(modes, dict) else ()
    offers = is_offered or "rgb_array" in declared
    can_be_asked = (
        (offers or not declared) if _takes(creator, "render_mode") else offers and _takes(creator, "kwargs")
    )
    return {"render_mode": "rgb_array"} if can_be_asked else {}


def _takes(creator: Any, argument: str, required: bool = False) -> bool:
    creator = getattr(creator, "__wrapped__", creator)
    try:
        # The metaclass of TorchRL's envs hides a class's own signature.
        function = creator.__init__ if inspect.isclass(creator) else creator
        found = inspect.signature(function).parameters.get(argument) if callable(function) else None
        return found is not None and not (required and found.default is not found.empty)
    except ValueError:  # some built-in callables have no signature
        return False
