"""Any TorchRL policy as an agent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDict, unravel_key
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from toolkit.config.toml import is_placeholder
from toolkit.config.user_code import import_callable, name_of
from toolkit.errors import InputError
from toolkit.models.agent import Agent
from toolkit.models.architecture import RAW, Architecture
from toolkit.models.decider import Tensors, with_state
from toolkit.models.distribution import chances
from toolkit.models.networks.custom import try_on_blanks
from toolkit.models.networks.front import Front
from toolkit.models.normalizer import Normalizer, built_in_leaves
from toolkit.models.policy_keys import PolicyKeys
from toolkit.spaces import FEATURES, MASK, Spaces
from toolkit.spaces.layout import ACHIEVED, DESIRED
from toolkit.store.storable import storable

IS_NORMALIZED = "is_normalized"
_TRIAL_ROWS = 2


class TensorDictAgent(Agent):
    """The agent whose `policy` is `make_policy(spaces, **arguments)`, which returns a TensorDictModule.

    The policy reads `spaces.keys`, and any `action_mask` and `is_init`, and writes `action`. It samples under
    `ExplorationType.RANDOM`, and is evaluated under `DETERMINISTIC`. A run stores the function's name and
    the `arguments`, which must be plain values, to build it again. `Run.make_agent` gives the `front`.
    """

    def __init__(
        self, make_policy: Callable[..., Any], spaces: Spaces, front: Front | None = None, **arguments: Any
    ) -> None:
        super().__init__()
        self.spaces = spaces
        self.front = Front(spaces, RAW) if front is None else front
        """The encoder or core that the networks share. It has no parameters if the flags ask for neither."""
        self.normalizer = _make_normalizer(spaces, self.front.architecture)
        self.has_normalized = self.has_scaled_rewards = False  # for a loss
        arguments = storable(arguments, "The policy's arguments")
        self._built = {"network": name_of(make_policy), "arguments": arguments}
        self.policy = make_policy(self.front.actor_spaces, **arguments)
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
        self.actor_leaves = self.front.leaves
        if not self.front.has_layers:
            self.actor_leaves = [
                x for x in self.actor_leaves if any(_is_under(self._keys[x.key], k) for k in read)
            ]
        self.state_size = self.front.state_size
        self.policy_keys = self._try_out(read)
        self.state_size += self.policy_keys.state_size
        self.actor_leaves = [
            x for x in self.actor_leaves if self._keys[x.key] not in self.policy_keys.state_keys
        ]

    @property
    def critic_spaces(self) -> Spaces:
        """What to build a critic on. It follows `--critic-keys`, `--encoder` and `--core`."""
        return self.front.critic_spaces

    @classmethod
    def from_description(
        cls, description: dict[str, Any], network: Any = None, encoder: Any = None
    ) -> "TensorDictAgent":
        """`network` is a `make_policy`, and `encoder` an encoder, to use in place of those that it names."""
        if is_placeholder(make := network or description["network"]):
            raise InputError(
                "This run's policy was made by a function with no name to import. Give it again, as network."
            )
        make = import_callable(make, "--network") if isinstance(make, str) else make
        spaces = Spaces.from_description(description["spaces"])
        code = {} if encoder is None else {"encoder": encoder}
        architecture = Architecture.from_description(description["architecture"], code)
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            return cls(make, spaces, Front(spaces, architecture), **description["arguments"])

    def describe(self) -> dict[str, Any]:
        described = {"kind": "tensordict", "spaces": self.spaces.describe(), **self._built}
        return described | {"architecture": self.front.architecture.describe()}

    def exploring(self, module: TensorDictModuleBase) -> "TensorDictAgent":
        """An agent for a collector: this one's policy, with the same weights, and then `module`.

        Track this one, so that evaluation and deployment have neither `module` nor its state.
        """
        both = TensorDictSequential(self.policy, module.to(self.device))
        explorer = TensorDictAgent(lambda _: both, self.spaces, self.front)
        explorer.normalizer = self.normalizer
        return explorer

    def tensors(self) -> list[Tensor]:
        bounds = [value for options in self._distribution_options() for value in options.values()]
        return [*super().tensors(), *(value for value in bounds if isinstance(value, Tensor))]

    def normalized(self, batch: TensorDict) -> TensorDict:
        """A copy of `batch` for a loss, with the observations standardised as the policy sees them.

        It is marked `is_normalized`, so that a second call changes nothing.
        """
        self.has_normalized = True
        batch = batch.copy()
        if IS_NORMALIZED in batch:
            return batch
        batch[IS_NORMALIZED] = torch.ones_like(batch["next", "done"])
        for side in (batch, batch["next"]):
            for flat, key in self._keys.items():
                if (moments := self.normalizer.of(flat)) is not None:
                    side.set(key, moments(side.get(key)))
        return batch

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        self.has_scaled_rewards = True
        return super().scale_rewards(rewards)

    def by_leaf(self, batch: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        """A batch's observations, under the keys that the normaliser and the front read."""
        return {flat: batch[key] for flat, key in self._keys.items()}

    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        decision = self.decide(inputs, sample=False)
        return decision["action"], decision.get("next_core_state")

    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        value = self.decide(inputs, sample=False).get("state_value")
        return None if value is None else self.unscale_value(value)

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        decision = self.decide(inputs, sample=False)
        if "action_value" in decision and len(self.spaces.choices) == 1:  # it is sure of the best
            return (decision["action"] == torch.arange(self.spaces.options, device=self.device)).float()
        logits = decision["probs"].log() if "probs" in decision else decision.get("logits")
        return None if logits is None else chances(self.spaces, logits.flatten(1), inputs.get(MASK))

    def arrange(self, batch: TensorDict) -> TensorDict:
        batch.update(self.policy_keys.actions(batch.pop("action")))
        for side in (batch, batch["next"]):
            found = {key: side.pop(flat) for flat, key in self._keys.items() if flat != key}
            if self.state_size:
                fronts, policys = self._split_state(side.pop("core_state"))
                found |= policys
                if fronts is not None:
                    found["core_state"] = fronts
            for key, value in found.items():
                side.set(key, value)
        return batch

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        if not self.normalizer.statistics_count:
            return []
        return self.normalizer.statistics(self.by_leaf(batch), batch)

    def decide(self, inputs: Mapping[str, Tensor], sample: bool) -> Tensors:
        data, state = self._call(inputs, sample)
        keys = self.policy_keys
        # Some outputs, such as a density, are given only with a sample.
        decision = {key: value for key in keys.extras if (value := data.get(key, None)) is not None}
        decision["action"] = keys.rows(data)
        if keys.state_size:
            state = keys.flat_state(data) if state is None else torch.cat([state, keys.flat_state(data)], 1)
        return with_state(decision, state)

    def _split_state(self, state: Tensor) -> tuple[Tensor | None, Tensors]:
        """The front's part, and the policy's own entries."""
        size = self.front.state_size
        fronts = state[..., :size] if size else None
        return fronts, self.policy_keys.state(state[..., size:]) if self.state_size > size else {}

    def _call(self, inputs: Mapping[str, Tensor], sample: bool) -> tuple[TensorDict, Tensor | None]:
        """What the policy wrote, and the front's next state."""
        if MASK in inputs and not self._reads_mask:
            raise InputError("This policy does not read an action mask, so it cannot obey one.")
        first = next(iter(inputs.values()))
        observations = self.normalizer(inputs, self.actor_leaves)
        state, policy_state = self._split_state(inputs["core_state"]) if self.state_size else (None, {})
        if self.front.has_layers:
            features, state = self.front.step(observations, state)
            entries = {FEATURES: features}
        else:
            entries = {self._keys[leaf.key]: observations[leaf.key] for leaf in self.actor_leaves}
        entries |= {key: inputs[key] for key in (MASK, "is_init") if key in inputs}
        entries.setdefault("is_init", first.new_zeros((first.shape[0], 1), dtype=torch.bool))
        kind = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
        # Local to the thread, because every loss sets the process's own to deterministic while it runs.
        with set_exploration_type(kind, thread_local=True), self._evaluating(not sample):
            return self.policy(TensorDict(entries | policy_state, [first.shape[0]], first.device)), state

    @contextmanager
    def _evaluating(self, is_whole: bool) -> Iterator[None]:
        """Evaluation mode. A batch norm always gets it, or one env's action would depend on the others."""
        training = [own for own in self.policy.modules() if own.training]
        training = [own for own in training if is_whole or "running_mean" in own._buffers]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _try_out(self, read: list[Any]) -> PolicyKeys:
        """This also gives lazy layers their weights."""
        try:
            data = try_on_blanks(self._try_on)
        except Exception as error:
            raise InputError(
                f"The policy failed on a trial batch ({' '.join(repr(error).split())[:300]}). "
                f"It reads {read}, and the env's observations are {self.front.actor_spaces.keys}."
            ) from error
        keys = [unravel_key(key) for key in self.policy.out_keys]
        written = {
            key: value
            for key, value in data.items(True, True)
            if any(_is_under(key, out) for out in keys) and key not in (*self._keys.values(), "is_init", MASK)
        }
        return PolicyKeys(self.spaces, written, [key for key in written if key in read or "_ou_" in str(key)])

    def _try_on(self, value: int) -> TensorDict:
        arrays = self.spaces.empty_observations(_TRIAL_ROWS)
        for leaf in self.spaces.leaves:
            arrays[leaf.key][...] = arrays[leaf.key] + value * (leaf.key not in self.spaces.discrete_ranges)
        inputs = {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}
        if self.state_size:
            inputs["core_state"] = torch.zeros(_TRIAL_ROWS, self.state_size, device=self.device)
        self.normalizer.to(self.device)
        with torch.no_grad():
            self._call(inputs, sample=False)
            with torch.random.fork_rng(devices=[]), self._evaluating(True):
                return self._call(inputs, sample=True)[0]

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


def _make_normalizer(spaces: Spaces, architecture: Architecture) -> Normalizer:
    by_key = dict(zip(spaces.keys, spaces.leaves, strict=True))
    borrowed = {}
    if ACHIEVED in by_key and DESIRED in by_key and by_key[ACHIEVED].shape == by_key[DESIRED].shape:
        borrowed[by_key[DESIRED].key] = by_key[ACHIEVED].key  # hindsight puts one in the other's place
    return Normalizer(built_in_leaves(spaces, architecture), architecture, borrowed)
