"""Any TorchRL policy as an agent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDict, unravel_key
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from toolkit.config.files import is_placeholder
from toolkit.config.user_code import import_callable, name_of
from toolkit.errors import InputError
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.agent import Actor, Agent, DeviceActor
from toolkit.models.custom import try_on_blanks
from toolkit.models.distribution import chances
from toolkit.models.layout import Layout
from toolkit.models.normalizer import Standardizer
from toolkit.models.tensordict_acting import NumpyFront, TensorDictActing
from toolkit.spaces import MASK, Spaces

_TRIAL_ROWS = 2


class TensorDictAgent(Agent):
    """The agent whose `policy` is `make_policy(spaces, **arguments)`, which returns a TensorDictModule.

    The policy reads `spaces.keys`, and any `action_mask` and `is_init`, and writes `action`. It samples under
    `ExplorationType.RANDOM`, and is evaluated under `DETERMINISTIC`. A run stores the function's name and
    the `arguments`, which must be plain values, to build it again.
    """

    def __init__(self, make_policy: Callable[..., Any], spaces: Spaces, **arguments: Any) -> None:
        super().__init__()
        self.spaces = spaces
        self.standardizer: Standardizer | None = None
        self._built = {"network": name_of(make_policy), "arguments": _plain(arguments, "arguments")}
        self.policy = make_policy(spaces, **arguments)
        if not isinstance(self.policy, TensorDictModuleBase):
            raise InputError(
                f"{self._built['network']} returned a {type(self.policy).__name__}. Wrap it in a "
                "TensorDictModule or a ProbabilisticActor that writes 'action'."
            )
        read = [unravel_key(key) for key in self.policy.in_keys]
        if spaces.masked and MASK not in read:
            raise InputError(
                "The env gives an action mask, which the policy does not read. Add 'action_mask' to its "
                "in_keys, as for a MaskedCategorical."
            )
        self._reads_mask = MASK in read
        self._keys = dict(zip((leaf.key for leaf in spaces.leaves), spaces.keys, strict=True))
        self.actor_leaves = [x for x in spaces.leaves if any(_is_under(self._keys[x.key], k) for k in read)]
        self.state_size = 0
        self._layout = self._try_out(read)
        self.state_size = self._layout.state_size
        self.actor_leaves = [x for x in self.actor_leaves if self._keys[x.key] not in self._layout.state_keys]

    @classmethod
    def from_description(cls, description: dict[str, Any], network: Any = None) -> "TensorDictAgent":
        """`network` is a `make_policy` to use in place of the one that the description names."""
        if is_placeholder(make := network or description["network"]):
            raise InputError(
                "This run's policy was made by a function with no name to import. Give it again, as network."
            )
        make = import_callable(make, "--network") if isinstance(make, str) else make
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            agent = cls(make, Spaces.from_description(description["spaces"]), **description["arguments"])
        agent.standardizer = Standardizer(agent.spaces) if description.get("normalize") else None
        return agent

    def describe(self) -> dict[str, Any]:
        described = {"kind": "tensordict", "spaces": self.spaces.describe(), **self._built}
        return described | {"normalize": self.standardizer is not None}

    def exploring(self, module: TensorDictModuleBase) -> "TensorDictAgent":
        """An agent for a collector: this one's policy, with the same weights, and then `module`.

        Track this one, so that evaluation and deployment have neither `module` nor its state.
        """
        both = TensorDictSequential(self.policy, module.to(self.device))
        explorer = TensorDictAgent(lambda _: both, self.spaces)
        explorer.standardizer = self.standardizer
        return explorer

    def tensors(self) -> list[Tensor]:
        bounds = [value for options in self._distribution_options() for value in options.values()]
        return [*super().tensors(), *(value for value in bounds if isinstance(value, Tensor))]

    def acting(self, envs: int, gpu: GpuOptions = GpuOptions()) -> Actor:
        return NumpyFront(self, envs, gpu)

    def acting_on_device(self, envs: int, gpu: GpuOptions = GpuOptions()) -> DeviceActor:
        return TensorDictActing(self, envs, gpu)

    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        decision = self._decide(inputs, sample=False)
        return decision["action"], decision.get("next_core_state")

    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        return self._decide(inputs, sample=False).get("state_value")

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        decision = self._decide(inputs, sample=False)
        if "action_value" in decision and len(self.spaces.choices) == 1:  # it is sure of the best
            return (decision["action"] == torch.arange(self.spaces.options, device=self.device)).float()
        logits = decision["probs"].log() if "probs" in decision else decision.get("logits")
        return None if logits is None else chances(self.spaces, logits.flatten(1), inputs.get(MASK))

    def arrange(self, batch: TensorDict) -> TensorDict:
        batch.update(self._layout.actions(batch.pop("action")))
        for side in (batch, batch["next"]):
            found = {key: side.pop(flat) for flat, key in self._keys.items() if flat != key}
            found |= self._layout.state(side.pop("core_state")) if self.state_size else {}
            for key, value in found.items():
                side.set(key, value)
        return batch

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        return [] if self.standardizer is None else self.standardizer.sums(batch)

    def add_statistics(self, statistics: list[Tensor]) -> None:
        if self.standardizer is not None:
            self.standardizer.add(statistics)

    def _decide(self, inputs: Mapping[str, Tensor], sample: bool) -> dict[Any, Tensor]:
        data, layout = self._call(inputs, sample), self._layout
        # Some outputs, such as a density, are given only with a sample.
        decision = {key: value for key in layout.extras if (value := data.get(key, None)) is not None}
        decision["action"] = layout.rows(data)
        return decision | {"next_core_state": layout.flat_state(data)} if self.state_size else decision

    def _call(self, inputs: Mapping[str, Tensor], sample: bool) -> TensorDict:
        if MASK in inputs and not self._reads_mask:
            raise InputError("This policy does not read an action mask, so it cannot obey one.")
        first = next(iter(inputs.values()))
        entries = {self._keys[leaf.key]: inputs[leaf.key] for leaf in self.actor_leaves}
        if self.standardizer is not None:
            entries = {key: self.standardizer(key, values) for key, values in entries.items()}
        entries |= {key: inputs[key] for key in (MASK, "is_init") if key in inputs}
        entries.setdefault("is_init", first.new_zeros((first.shape[0], 1), dtype=torch.bool))
        entries |= self._layout.state(inputs["core_state"]) if self.state_size else {}
        kind = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
        # Local to the thread, because every loss sets the process's own to deterministic while it runs.
        with set_exploration_type(kind, thread_local=True), self._evaluating(not sample):
            return self.policy(TensorDict(entries, [first.shape[0]], first.device))

    @contextmanager
    def _evaluating(self, is_whole: bool) -> Iterator[None]:
        """A batch norm always is, or one env's action would depend on the others' observations."""
        training = [own for own in self.policy.modules() if own.training]
        training = [own for own in training if is_whole or "running_mean" in own._buffers]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _try_out(self, read: list[Any]) -> Layout:
        """This also gives lazy layers their weights."""
        try:
            data = try_on_blanks(self._try_on)
        except Exception as error:
            raise InputError(
                f"The policy failed on a trial batch ({' '.join(repr(error).split())[:300]}). "
                f"It reads {read}, and the env's observations are {self.spaces.keys}."
            ) from error
        keys = [unravel_key(key) for key in self.policy.out_keys]
        written = {
            key: value
            for key, value in data.items(True, True)
            if any(_is_under(key, out) for out in keys) and key not in (*self._keys.values(), "is_init", MASK)
        }
        return Layout(self.spaces, written, [key for key in written if key in read or "_ou_" in str(key)])

    def _try_on(self, value: int) -> TensorDict:
        arrays = self.spaces.empty_observations(_TRIAL_ROWS)
        for leaf in self.spaces.leaves:
            arrays[leaf.key][...] = arrays[leaf.key] + value * (leaf.key not in self.spaces.discrete_ranges)
        inputs = {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}
        with torch.no_grad():
            self._call(inputs, sample=False)
            with torch.random.fork_rng(devices=[]), self._evaluating(True):
                return self._call(inputs, sample=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A distribution's bounds move to a device with the weights, though TorchRL holds them in a dict."""
        for options in self._distribution_options():
            options.update({name: fn(value) for name, value in options.items() if isinstance(value, Tensor)})
        return super()._apply(fn, recurse)

    def _distribution_options(self) -> list[dict[str, Any]]:
        return [vars(module).get("distribution_kwargs") or {} for module in self.policy.modules()]


def _is_under(key: Any, parent: Any) -> bool:
    key, parent = (each if isinstance(each, tuple) else (each,) for each in (key, parent))
    return key[: len(parent)] == parent


def _plain(value: Any, name: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_plain(item, name) for item in value)
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _plain(item, key) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(
        f"The policy's argument {name} is a {type(value).__name__}, which a run cannot store. Pass numbers, "
        "text, or tuples, lists and dicts of them, and make the rest inside the function."
    )
