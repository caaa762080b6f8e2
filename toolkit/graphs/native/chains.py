"""Joining long elementwise instructions into chains, which pass over memory once.

Each member covers a stretch of its chain. So an optimiser's step on one flat tensor, the change of each
weight by its slice of that, and the soft update from that weight are all one chain.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import torch

from toolkit.graphs.native.instructions import Instruction, Step
from toolkit.graphs.native.library import constant

_LEAST_LENGTH = 4096  # shorter results stay in the nearest cache anyway
_MOST_LOCALS = constant("MOST_LOCALS")


class Chain:
    def __init__(self) -> None:
        self.members: list[tuple[int, Instruction]] = []  # each with its start
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.locals: list[int] = []  # memory that nothing else uses, of which one block is enough
        # By memory: which element lies at the chain's start. None stands for one number that all places read.
        self._origins: dict[int, set[int | None]] = defaultdict(set)

    @property
    def length(self) -> int:
        return max(start + member.count for start, member in self.members)

    def depends_on(self, step: Step) -> bool:
        """Whether their order matters."""
        return any(own in self.writes for own in step.reads) or any(
            own in self._origins for own in step.writes
        )

    def take(self, step: Instruction) -> bool:
        """Add it, if each element that it shares with a member lies at the same place of the chain."""
        starts = set()
        for own in step.operands:
            is_written = own.memory in self.writes or own.memory in step.writes
            for origin in self._origins.get(own.memory, ()) if is_written else ():
                if origin is None or own.strides == (0,):
                    return False
                starts.add(own.offset - origin)
        if len(starts) > 1 or (start := min(starts, default=0)) < 0:
            return False
        self.members.append((start, step))
        self.reads.update(step.reads)
        self.writes.update(step.writes)
        for own in step.operands:
            self._origins[own.memory].add(None if own.strides == (0,) else own.offset - start)
        return True


def in_chains(steps: Sequence[Step], private: Collection[int]) -> list[Step | Chain]:
    """A short instruction that does not depend on the open chain goes before it."""
    done: list[Step | Chain] = []
    chain = Chain()
    for step in steps:
        is_row = isinstance(step, Instruction) and _is_one_row(step)
        is_long = isinstance(step, Instruction) and step.count >= _LEAST_LENGTH
        is_bound = chain.depends_on(step)
        if isinstance(step, Instruction) and is_row and (is_long or is_bound) and chain.take(step):
            continue
        if is_bound or is_long or not isinstance(step, Instruction):
            done += _closed(chain)
            chain = Chain()
        if not (isinstance(step, Instruction) and is_row and is_long and chain.take(step)):
            done.append(step)
    done += _closed(chain)
    users = Counter(memory for step in done for memory in {*step.reads, *step.writes})
    for own in done:
        if isinstance(own, Chain):
            written = dict.fromkeys(member.writes[0] for _, member in own.members)
            own.locals = [memory for memory in written if memory in private and users[memory] == 1]
            del own.locals[_MOST_LOCALS:]
    return done


def _closed(chain: Chain) -> list[Step | Chain]:
    return [chain] if len(chain.members) > 1 else [member for _, member in chain.members]


def _is_one_row(step: Instruction) -> bool:
    if not (step.is_elementwise and step.dtype == torch.float32):
        return False
    out = step.operands[0]
    if any(own.memory == out.memory and own[1:3] != out[1:3] for own in step.operands):
        return False
    return all(own.dtype == torch.float32 and own.strides in ((), (0,), (1,)) for own in step.operands)
