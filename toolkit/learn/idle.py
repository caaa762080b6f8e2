"""Naming the weights that get no gradient, and so do not train."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.nn.parameter import is_lazy

from toolkit.errors import notice
from toolkit.graphs import Opaque
from toolkit.parallel import Ranks

_MOST_NAMED = 8


class IdleWeights(Opaque):
    """It warns once, of those that had none in `patience` steps. `find_names` gives names by id."""

    def __init__(self, ranks: Ranks, patience: int, find_names: Callable[[], Mapping[int, str]]) -> None:
        self._ranks, self._patience, self._find_names = ranks, patience, find_names
        self._has_gradient: dict[Tensor, bool] = {}
        self.is_settled = False

    def note(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            self._has_gradient[parameter] = self._has_gradient.get(parameter, False) or gradient is not None

    @contextmanager
    def during_step(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        trained = (
            [] if self.is_settled else [own for own in parameters if own.requires_grad and not is_lazy(own)]
        )
        self.note(trained, [None] * len(trained))
        with ExitStack() as hooks:
            for parameter in trained if self._ranks.size == 1 else ():  # alone, `loss.backward()` will do
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._note_one))
            yield
        if trained and self._ranks.size > 1 and not any(self._has_gradient.values()):
            raise RuntimeError(
                "With several ranks, the step must call update.backward(loss), not loss.backward()."
            )

    def after_step(self, is_traced: bool) -> None:
        """A traced step is the same each time, so there is nothing to wait for."""
        self._patience -= 1
        idle = [parameter for parameter, has in self._has_gradient.items() if not has]
        self.is_settled = not idle or is_traced or self._patience <= 0
        if self.is_settled and idle and self._ranks.rank == 0:
            known = self._find_names()
            names = [known.get(id(own), f"a tensor {list(own.shape)}") for own in idle[:_MOST_NAMED]]
            more = f" and {len(idle) - _MOST_NAMED} more" if len(idle) > _MOST_NAMED else ""
            notice(f"warning: these get no gradient, so they do not train: {', '.join(names)}{more}.")

    def _note_one(self, parameter: Tensor) -> None:
        self._has_gradient[parameter] = True
