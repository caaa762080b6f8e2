"""The learner processes of one run."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the learners. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.clone()
        distributed.all_reduce(total)
        return total

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self.sum(tensor) / self.size

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
