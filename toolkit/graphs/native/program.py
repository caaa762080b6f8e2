"""A graph's operations, laid out over fixed memory."""

import ctypes
import functools
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from toolkit.graphs.native.chains import Chain, in_chains
from toolkit.graphs.native.instructions import Call, Instruction, Operand, Step
from toolkit.graphs.native.library import load_kernels
from toolkit.graphs.native.lowering import Lowering
from toolkit.graphs.native.products import arranged, with_finishes
from toolkit.graphs.native.rehearsal import Rehearsal
from toolkit.graphs.native.simplifying import reading_originals, without_unread, writing_in_place
from toolkit.graphs.native.table import ROW_BYTES, most_parts, table_of
from toolkit.graphs.pace import Pace
from toolkit.graphs.recording import memory_of, tensors_in

_LINE = 64  # bytes; a vector that crosses a cache line takes twice as long


class Program:
    """`graph`, for inputs that are laid out like `example`. It may change them in place.

    A rehearsal on copies shows where every tensor lies, so views cost nothing. Memory that comes anew at each
    call has a slot: the inputs, the outputs, and what torch makes. The rest is fixed.
    """

    def __init__(self, graph: fx.GraphModule, example: Sequence[Tensor], bfloat16: bool = False) -> None:
        self._kernels = load_kernels()
        inputs = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t.detach()) for t in example]
        rehearsal = Rehearsal(graph, Lowering(bfloat16))
        outputs = rehearsal.play(inputs)
        calls = [step for step in rehearsal.steps if isinstance(step, Call)]
        fresh = {key: own for t in outputs if (own := rehearsal.made.get(key := memory_of(t))) is not None}
        # An output that fills its memory is made in its own shape, which saves a view at each call.
        fresh |= {memory_of(t): t for t in outputs if memory_of(t) in fresh and _fills_its_memory(t)}
        inner = {key: tensor for key, tensor in rehearsal.made.items() if key not in fresh}
        plan = _planned(rehearsal.steps, inner.keys() - {key for call in calls for key in call.reads})
        moving = [*inputs, *fresh.values(), *(tensor for call in calls for tensor in call.made.values())]
        self._slots = {memory_of(t): (slot, int(t.storage_offset())) for slot, t in enumerate(moving)}
        self._addresses = (ctypes.c_void_p * (len(moving) + 1))()  # the last stays 0, for fixed addresses
        self._fresh = [tensor.detach() for tensor in fresh.values()]  # they are dense
        self._fixed = _share_memory(plan, inner)
        self._held: list[Any] = list(self._fixed.values())
        self._steps: list[Callable[[list[Tensor]], None]] = []
        useful = 1
        for is_call, group in itertools.groupby(plan, lambda step: isinstance(step, Call)):
            own_steps: list[Any] = list(group)
            self._steps += map(self._calling, own_steps) if is_call else [self._running(own_steps)]
            useful = useful if is_call else max(useful, *map(most_parts, own_steps))
        self._pace = Pace(useful)
        self._outputs = [self._output_finder(tensor, fresh) for tensor in outputs]
        self.outline = [_outline(step) for step in plan]
        """What runs, in words."""

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        began, live = time.perf_counter(), [*inputs, *map(torch.empty_like, self._fresh)]
        self._addresses[: len(live)] = list(map(Tensor.data_ptr, live))
        for step in self._steps:
            step(live)
        self._pace.note(began)
        return [find(live) for find in self._outputs]

    def _running(self, steps: list[Instruction | Chain]) -> Callable[[list[Tensor]], None]:
        table = table_of(steps, self._place)
        run = functools.partial(self._kernels, table, len(table) // ROW_BYTES, self._addresses)

        def step(_: list[Tensor]) -> None:
            if not run(self._pace.threads):
                raise IndexError("An index in the update, such as an action, is outside its tensor.")

        return step

    def _calling(self, call: Call) -> Callable[[list[Tensor]], None]:
        operation, addresses = call.operation, self._addresses
        layouts = {place: (tensor.shape, tensor.stride()) for place, tensor in call.made.items()}
        arguments = [self._filler(value) for value in call.arguments]
        options = {name: self._filler(value) for name, value in call.options.items()}

        def step(live: list[Tensor]) -> None:
            result = operation(
                *[fill(live) for fill in arguments], **{k: fill(live) for k, fill in options.items()}
            )
            for place, (shape, strides) in layouts.items():
                tensor = result if isinstance(result, Tensor) else result[place]
                if tensor.stride() != strides:
                    tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
                addresses[len(live)] = tensor.data_ptr()
                live.append(tensor)

        return step

    def _filler(self, value: Any) -> Callable[[list[Tensor]], Any]:
        if isinstance(value, list | tuple) and tensors_in(value):
            parts = [self._filler(part) for part in value]
            return lambda live: [fill(live) for fill in parts]
        return self._finder(value) if isinstance(value, Tensor) else lambda _: value

    def _place(self, own: Operand) -> tuple[int, int]:
        if own.memory in self._slots:
            slot, start = self._slots[own.memory]
            return slot, (own.offset - start) * own.dtype.itemsize
        memory = self._fixed.get(own.memory, own.storage)  # or it is a constant
        self._held.append(memory)
        return len(self._addresses) - 1, memory.data_ptr() + own.offset * own.dtype.itemsize

    def _output_finder(self, tensor: Tensor, fresh: dict[int, Tensor]) -> Callable[[list[Tensor]], Tensor]:
        whole = fresh.get(key := memory_of(tensor))
        if whole is not None and tensor.is_set_to(whole):
            return operator.itemgetter(self._slots[key][0])
        return self._finder(tensor)

    def _finder(self, tensor: Tensor) -> Callable[[list[Tensor]], Tensor]:
        """A function that gives the tensor which, in a call, is what `tensor` was in the rehearsal."""
        key, shape, strides, dtype = memory_of(tensor), tensor.shape, tensor.stride(), tensor.dtype
        if key in self._fixed:
            memory = self._fixed[key].view(dtype)
            tensor = memory.as_strided(shape, strides, memory.storage_offset() + tensor.storage_offset())
        if key not in self._slots or not tensor.numel():
            return lambda _: tensor
        slot, start = self._slots[key]
        offset = tensor.storage_offset() - start
        return lambda live: (base := live[slot]).as_strided(shape, strides, base.storage_offset() + offset)


def _fills_its_memory(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _planned(steps: Sequence[Step], private: Collection[int]) -> list[Step | Chain]:
    for improved in (without_unread, reading_originals, with_finishes, writing_in_place):
        steps = improved(steps, private)
    return in_chains(arranged(steps), private)


def _outline(step: Step | Chain) -> str:
    if isinstance(step, Chain):
        return f"chain of {' '.join(member.operation for _, member in step.members)}"
    finish = getattr(step, "finish", "copy")
    return str(step.operation) if finish == "copy" else f"{step.operation} with {finish}"


def _share_memory(steps: Sequence[Step | Chain], made: dict[int, Tensor]) -> dict[int, Tensor]:
    """Bytes for each of `made`. What was last let go is taken first, because it is still in the cache."""
    local = {key for step in steps if isinstance(step, Chain) for key in step.locals}
    used = [dict.fromkeys([*step.writes, *step.reads]) for step in steps]
    uses = [[key for key in keys if key in made and key not in local] for keys in used]
    last = {key: index for index, keys in enumerate(uses) for key in keys}
    free: dict[int, list[Tensor]] = defaultdict(list)
    given: dict[int, Tensor] = {}
    for index, keys in enumerate(uses):
        for key in (key for key in keys if key not in given):
            size = -(-made[key].untyped_storage().nbytes() // _LINE) * _LINE
            given[key] = free[size].pop() if free[size] else torch.zeros(size, dtype=torch.uint8)
        for key in (key for key in keys if last[key] == index):
            free[len(given[key])].append(given[key])
    return given
