"""Running a graph once in torch, on copies, to learn where tensors lie and what each operation takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from toolkit.graphs.native.instructions import Call, Step, Unsupported
from toolkit.graphs.native.lowering import Lowering
from toolkit.graphs.recording import memory_of, tensors_in
from toolkit.graphs.stages import written_by


class Rehearsal(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, lower: Lowering) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.steps: list[Step] = []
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
            written = [*tensors_in(written_by(target, args, kwargs)), *made.values()]
            made = {place: tensor.detach() for place, tensor in made.items()}
            self.steps.append(Call(target, args, kwargs, list(known), list(map(memory_of, written)), made))
        return result
