"""A graph's operations, laid out over fixed memory."""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from toolkit.graphs.native.instructions import Instruction, Unsupported
from toolkit.graphs.native.library import load_kernels
from toolkit.graphs.native.lowering import Lowering
from toolkit.graphs.recording import memory_of, tensors_in

_LINE = 64  # bytes; a vector that crosses a cache line takes twice as long


class _Call(NamedTuple):
    """An operation that is left to torch, with the tensors of the rehearsal."""

    operation: Any
    arguments: Any
    options: Any
    tensors: list[Tensor]
    made: dict[int, Tensor]  # by their place among its results


class Program:
    """`graph`, for inputs that are laid out like `example`. It may change them in place.

    A rehearsal on copies shows where every tensor lies, so views cost nothing. Memory that comes anew at each
    call has a slot: the inputs, the outputs, and what torch makes. The rest is fixed.
    """

    def __init__(self, graph: fx.GraphModule, example: Sequence[Tensor], bfloat16: bool = False) -> None:
        self._kernels = load_kernels()
        inputs = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t.detach()) for t in example]
        rehearsal = _Rehearsal(graph, Lowering(bfloat16))
        outputs, steps = rehearsal.play(inputs), rehearsal.steps
        from_torch = [t for step in steps if isinstance(step, _Call) for t in step.made.values()]
        fresh = {key: own for t in outputs if (own := rehearsal.made.get(key := memory_of(t))) is not None}
        moving = [*inputs, *fresh.values(), *from_torch]
        self._slots = {memory_of(tensor): (slot, tensor.data_ptr()) for slot, tensor in enumerate(moving)}
        self._addresses = (ctypes.c_void_p * (len(moving) + 1))()  # the last stays 0, for fixed addresses
        self._fresh = [
            functools.partial(torch.empty_strided, t.shape, t.stride(), dtype=t.dtype) for t in fresh.values()
        ]
        self._fixed = _share_memory(steps, {k: t for k, t in rehearsal.made.items() if k not in fresh})
        self._held: list[Any] = list(self._fixed.values())
        self._steps: list[Callable[[list[Tensor]], None]] = []
        for is_call, group in itertools.groupby(steps, lambda step: isinstance(step, _Call)):
            own_steps: list[Any] = list(group)
            self._steps += map(self._calling, own_steps) if is_call else [self._running(own_steps)]
        self._outputs = [self._finder(tensor) for tensor in outputs]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        live = [*inputs, *[make() for make in self._fresh]]
        self._addresses[: len(live)] = [tensor.data_ptr() for tensor in live]
        for step in self._steps:
            step(live)
        return [find(live) for find in self._outputs]

    def _running(self, instructions: list[Instruction]) -> Callable[[list[Tensor]], None]:
        table = np.array([own.row([self._place(t) for t in own.tensors]) for own in instructions], np.int64)
        self._held.append(table)
        run = functools.partial(self._kernels, table.ctypes.data, len(table), self._addresses)

        def step(_: list[Tensor]) -> None:
            if not run():
                raise IndexError("An index in the update, such as an action, is outside its tensor.")

        return step

    def _calling(self, call: _Call) -> Callable[[list[Tensor]], None]:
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

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        if (key := memory_of(tensor)) in self._slots:
            slot, start = self._slots[key]
            return slot, tensor.data_ptr() - start
        if key in self._fixed:
            return len(self._addresses) - 1, self._fixed[key].data_ptr() + int(
                tensor.storage_offset()
            ) * tensor.itemsize
        self._held.append(tensor)  # a constant
        return len(self._addresses) - 1, tensor.data_ptr()

    def _finder(self, tensor: Tensor) -> Callable[[list[Tensor]], Tensor]:
        """A function that gives the tensor which, in a call, is what `tensor` was in the rehearsal."""
        key, shape, strides, dtype = memory_of(tensor), tensor.shape, tensor.stride(), tensor.dtype
        if key in self._fixed:
            memory = self._fixed[key].view(dtype)
            tensor = memory.as_strided(shape, strides, memory.storage_offset() + tensor.storage_offset())
        if key not in self._slots or not tensor.numel():
            return lambda _: tensor
        slot, offset = self._place(tensor)
        offset //= tensor.itemsize
        return lambda live: (base := live[slot]).as_strided(shape, strides, base.storage_offset() + offset)


class _Rehearsal(fx.Interpreter):
    """Runs a graph in torch, and notes what each operation would take."""

    def __init__(self, graph: fx.GraphModule, lower: Lowering) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.steps: list[Instruction | _Call] = []
        self.made: dict[int, Tensor] = {}  # by instructions
        self._lower = lower

    def play(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            outputs = self.run(*inputs)
        self.made |= {memory_of(tensor): tensor for tensor in self._lower.scratch}
        return outputs

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if not hasattr(target, "_schema"):  # picking one of several results
            return result
        given = tensors_in([args, kwargs])
        known, results = set(map(memory_of, given)), [result] if isinstance(result, Tensor) else result or []
        made = {i: t for i, t in enumerate(results) if isinstance(t, Tensor) and memory_of(t) not in known}
        if results and not made and (not target._schema.is_mutable or torch.Tag.inplace_view in target.tags):
            if torch.ops.aten.view.dtype is target:
                raise TypeError("it reads the same memory as two dtypes")
            return result  # a view
        names = [argument.name for argument in target._schema.arguments]
        defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
        try:
            self.steps += self._lower(
                target, defaults | dict(zip(names, args, strict=False)) | kwargs, result
            )
            self.made |= {memory_of(tensor): tensor.detach() for tensor in made.values()}
        except Unsupported:
            # Aliases, because a later operation may change a tensor's shape in place.
            args, kwargs = map_aggregate([args, kwargs], lambda x: x.detach() if isinstance(x, Tensor) else x)
            self.steps.append(_Call(target, args, kwargs, given, {i: t.detach() for i, t in made.items()}))
        return result


def _share_memory(steps: Sequence[Instruction | _Call], made: dict[int, Tensor]) -> dict[int, Tensor]:
    """Bytes for each of `made`. What was last let go is taken first, because it is still in the cache."""
    uses = [[key for key in dict.fromkeys(map(memory_of, step.tensors)) if key in made] for step in steps]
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
