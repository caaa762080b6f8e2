"""A stream of its own for an env that draws from `np.random`, `random` or torch's global generator."""

import random
import threading
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch

_NUMPY: Any = np.random  # its stubs lack these two functions
# Swapping Python's and torch's state costs as much as a small env's step. So after this many calls, it is
# done at steps only for a generator that the env has been seen to use.
_CALLS_WATCHED = 200
_COSTLY: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]] = {
    "random": (random.getstate, random.setstate, lambda seed: random.Random(seed).getstate()),
    "torch": (
        torch.default_generator.get_state,
        torch.default_generator.set_state,
        lambda seed: torch.Generator().manual_seed(seed).get_state(),
    ),
}


class Generators:
    """`call` runs a function with this object's streams in place of the global ones."""

    def __init__(self, seed: int) -> None:
        self._used: set[str] = set()
        self._calls = 0
        self._numpy = np.random.RandomState(np.random.MT19937(0))
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._numpy.seed(seed)
        self._seed, self._states = seed, dict[str, Any]()

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():  # the learner would get them too
            return function(*arguments, **keywords)
        self._calls += 1
        swapped = []
        for name in _COSTLY if self._calls <= _CALLS_WATCHED else self._used:
            read, write, seeded = _COSTLY[name]
            own = self._states[name] if name in self._states else seeded(self._seed)
            swapped.append((name, read(), own))
            write(own)
        outer = _NUMPY.get_bit_generator()
        _NUMPY.set_bit_generator(self._numpy._bit_generator)
        try:
            return function(*arguments, **keywords)
        finally:
            _NUMPY.set_bit_generator(outer)
            for name, theirs, before in swapped:
                now = self._states[name] = _COSTLY[name][0]()
                _COSTLY[name][1](theirs)
                if name not in self._used and not (now.equal(before) if name == "torch" else now == before):
                    self._used.add(name)


class OwnGenerators(gymnasium.Wrapper):
    """Each episode has its own seed for them, `next_seed`, so that a resume can play it again."""

    def __init__(self, make: Callable[[], gymnasium.Env], seed: int) -> None:
        self._generators, self.next_seed = Generators(seed), seed
        super().__init__(self._generators.call(make))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        own = self.next_seed if seed is None else seed
        self._generators.seed(own % 2**32)
        self.next_seed = (own * 6364136223846793005 + 1442695040888963407) % 2**63 // 2**31
        return self._generators.call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._generators.call(self.env.step, action)
