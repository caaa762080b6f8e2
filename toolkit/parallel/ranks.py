"""The learner processes of one run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

# The command line imports this package to start the fork server, and must do that before it imports torch.
if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the learners. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    def sum(self, tensor: "Tensor") -> "Tensor":
        if self.size == 1:
            return tensor
        from torch import distributed

        total = tensor.clone()
        distributed.all_reduce(total)
        return total

    def mean(self, tensor: "Tensor") -> "Tensor":
        return tensor if self.size == 1 else self.sum(tensor) / self.size

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            from torch import distributed

            distributed.all_gather_object(values, value)
        return values
