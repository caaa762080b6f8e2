"""A user's own encoder, or whole network."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from toolkit.config.toml import is_placeholder
from toolkit.config.user_code import import_callable
from toolkit.errors import InputError
from toolkit.models.architecture import Architecture
from toolkit.models.networks.matching import Matching
from toolkit.spaces import Leaf, Spaces


def try_on_blanks(attempt: Callable[[int], Any]) -> Any:
    """`attempt(0)`, or else `attempt(1)`: to a network over a padded set, zeros may be an empty one."""
    with suppress(Exception):
        return attempt(0)
    return attempt(1)


class _UserModule(nn.Module):
    """Gives a user's module raw observations with one batch dimension: a tensor, or a dict of them by key."""

    def __init__(
        self, maker: str | Callable[..., Any], flag: str, leaves: Sequence[Leaf], *more: Any
    ) -> None:
        super().__init__()
        if is_placeholder(maker):
            raise InputError(
                f"This run's {flag[2:]} was a Python object, which is never stored. Give it again."
            )
        self._keys = {leaf.key.partition("/")[2]: leaf.key for leaf in leaves}
        self._leaf_dimensions = len(leaves[0].shape)
        by_name = {name: leaf.space for name, leaf in zip(self._keys, leaves, strict=True)}
        space = by_name[""] if "" in by_name else gym_spaces.Dict(list(by_name.items()))
        make = import_callable(maker, flag) if isinstance(maker, str) else maker
        try:
            self.module = make(space, *more)
            self.train()
            self._trial = try_on_blanks(functools.partial(self._try_on, leaves))
        except Exception as error:
            raise InputError(f"{flag} failed on a trial batch ({error!r}). See docs/networks.md.") from error

    def train(self, mode: bool = True) -> Self:
        """Dropout and batch statistics stay off, or acting and training would give other densities."""
        super().train(False)
        for part in self.modules():
            part.training = mode and isinstance(part, nn.RNNBase)  # cuDNN has no gradient otherwise
        return self

    @torch.no_grad()
    def _try_on(self, leaves: Sequence[Leaf], value: int) -> Any:
        trial = {x.key: torch.full((2, *x.shape), value, dtype=getattr(torch, x.dtype.name)) for x in leaves}
        return self.module(self._flat(trial)[0])

    def _flat(self, inputs: Mapping[str, Tensor]) -> tuple[Any, torch.Size]:
        first = inputs[next(iter(self._keys.values()))]
        batch = first.shape[: first.ndim - self._leaf_dimensions]
        flat = {name: inputs[key].flatten(0, len(batch) - 1) for name, key in self._keys.items()}
        return flat.get("", flat), batch


class CustomEncoder(_UserModule):
    def __init__(self, maker: str | Callable[..., Any], leaves: Sequence[Leaf]) -> None:
        super().__init__(Matching if maker == "matching" else maker, "--encoder", leaves)
        if not isinstance(self._trial, Tensor) or self._trial.shape[:-1] != (2,):
            raise InputError("--encoder must return one tensor of shape (batch, features).")
        self.width = self._trial.shape[1]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        observations, batch = self._flat(inputs)
        return self.module(observations).unflatten(0, batch)


class CustomNetwork(_UserModule):
    state_size = 0

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        if architecture.core != "mlp" or architecture.encoder or architecture.critic_keys:
            raise InputError(
                "Your own --network is all of it: leave out --core, --encoder and --critic-keys."
            )
        super().__init__(architecture.network, "--network", spaces.leaves, spaces.output_width)
        shapes = (
            [getattr(part, "shape", None) for part in self._trial] if isinstance(self._trial, tuple) else []
        )
        if shapes not in ([(2, spaces.output_width), (2, 1)], [(2, spaces.output_width), (2,)]):
            raise InputError(
                f"--network must return outputs (batch, {spaces.output_width}) and values (batch, 1)."
            )

    def act(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, None]:
        return self(inputs)[0], None

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        observations, batch = self._flat(inputs)
        outputs, values = self.module(observations)
        return outputs.unflatten(0, batch), values.reshape(*batch, 1)

    def critic_parameters(self) -> list[nn.Parameter]:
        critic = getattr(self.module, "critic", None)
        return list(critic.parameters()) if isinstance(critic, nn.Module) else []
