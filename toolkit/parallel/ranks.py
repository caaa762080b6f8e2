"""The learner processes of one run."""

from dataclasses import dataclass

from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process's place among the learners. With one learner, every method returns its argument."""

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
