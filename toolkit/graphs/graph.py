"""One trace of a function, made as fast as it can be, and the check that it gives the function's results."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from toolkit.graphs import cuda
from toolkit.graphs.against_eager import Results, Rounding, differs
from toolkit.graphs.lifting import Traced
from toolkit.graphs.mode import Mode
from toolkit.graphs.native import NoKernels, Program, has_wide_matrices
from toolkit.graphs.refusal import NotTraced, first_line
from toolkit.graphs.snapshot import Snapshot, copies
from toolkit.graphs.stages import TensorFunction, changed_inputs, in_stages
from toolkit.graphs.watch import memory_address

_EARLY_CHECKS = {2, 3, 4, 8, 16, 32, 64, 128}  # calls
_LAST_EARLY_CHECK = max(_EARLY_CHECKS)
_CHECKS_SHARE = 0.005  # of the time, after those
_NOISY_PAIRS = 4
_MOST_COPIED = 2**24  # bytes, of a tensor that the graph only reads


class Graph:
    """`at_cut` is called where ranks meet. `report` is given each speed-up that is lost, and why."""

    def __init__(
        self,
        traced: Traced,
        labels: Any,
        example: Sequence[Tensor],
        mode: Mode,
        at_cut: Callable[..., Tensor],
        report: Callable[[str], None],
    ) -> None:
        self.traced, self.labels, self.mode = traced, labels, mode
        self._at_cut, self._report = at_cut, report
        self._device = example[0].device
        self._written = {
            memory_address(traced.state[index])
            for index in changed_inputs(traced.graph)
            if index < len(traced.state)
        }
        self.calls, self.checked_at, self._next_check = 0, 0, 0.0
        self._is_suspect = False  # its fast form failed the last check
        self._rounds = mode.bfloat16 and has_wide_matrices(traced.state)
        self._build(example)

    def __call__(self, arguments: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        return self.labels, self._function(*self.traced.inputs(arguments))

    def is_due(self) -> bool:
        """Count a call, and say whether to check it. A check changes no result, so a clock may decide."""
        self.calls += 1
        if self._is_suspect or self.calls <= _LAST_EARLY_CHECK:
            return self._is_suspect or self.calls in _EARLY_CHECKS
        return time.perf_counter() >= self._next_check

    def check(
        self,
        eager: Callable[..., tuple[Any, Results]],
        arguments: Sequence[Tensor],
        watched: Sequence[Tensor],
    ) -> bool:
        """Whether it gives what `eager` does. It drops a speed-up that is at fault. No tensor changes."""
        began, arguments = time.perf_counter(), copies(arguments)  # another process may be changing them
        kept = [t for t in watched if t.nbytes <= _MOST_COPIED or memory_address(t) in self._written]
        before, labels = Snapshot(self._device, kept), []
        starts = [*arguments, *before.values]

        def results(function: TensorFunction) -> Results:
            try:
                given = copies(arguments)
                return copies([*function(*given), *given, *before.tensors])
            finally:
                before.restore()

        def through(function: TensorFunction) -> Results:
            return results(lambda *given: function(*self.traced.inputs(given)))

        def unlabelled(*given: Tensor) -> Results:
            own, tensors = eager(*given)
            labels.append(own)
            return tensors

        def is_right(function: TensorFunction, rounds: bool) -> bool:
            return not differs(expected, through(function), starts, self._noise(through, rounds))

        expected = results(unlabelled)
        if labels != [self.labels]:
            return False
        while not is_right(self._function, self._rounds and self.is_compiled):
            if not (self.is_compiled or self.mode.captures) or not is_right(self.traced.graph.forward, False):
                return False
            if self.checked_at and not self._is_suspect:  # Adam can magnify rounding, on a rare batch
                self._is_suspect, self.checked_at = True, self.calls
                return True
            self._give_up_the_last("that gave other results than torch's own operations")
            self._build(arguments)
            before.restore()
        self._is_suspect, self.checked_at, now = False, self.calls, time.perf_counter()
        self._next_check = now + (now - began) / _CHECKS_SHARE
        return True

    @property
    def is_compiled(self) -> bool:
        return bool(self.mode.compiles_on)

    def _noise(self, through: Callable[..., Results], rounds: bool) -> Iterator[tuple[Results, Results]]:
        plain = functools.cache(lambda: through(self.traced.graph.forward))
        for seed, sign in itertools.product(range(_NOISY_PAIRS), (1, -1)):
            yield plain(), through(Rounding(self.traced.graph, seed, sign, rounds).run)

    def _build(self, example: Sequence[Tensor]) -> None:
        traced = self.traced
        with warnings.catch_warnings(action="ignore"):
            inputs = traced.inputs(example)
            if self.mode.captures and (traced.uses_cpu or any(tensor.is_cpu for tensor in inputs)):
                self._give_up_capture("it also works on tensors that are on the CPU. Move them to the card")
            self._function = in_stages(traced.graph, inputs, len(traced.state), self._finish, self._at_cut)

    def _finish(self, graph: fx.GraphModule, example: Sequence[Tensor], fixed: int) -> TensorFunction:
        function: TensorFunction = graph.forward  # which still saves all of the function's Python
        try:
            function = self._compile(graph, example) if self.is_compiled else function
        except (NoKernels, NotTraced) as reason:
            self._give_up_compiling(str(reason))
        except Exception as error:
            on_card = self._device.type == "cuda"
            needs = ". Inductor needs Triton, a C compiler and Python's headers" if on_card else ""
            self._give_up_compiling(f"compiling failed ({first_line(error)}){needs}")
        try:
            if self.mode.captures:
                return cuda.CudaGraph(function, example, fixed, changed_inputs(graph))
        except Exception as error:
            self._give_up_capture(f"capturing it failed ({first_line(error)})")
        return function

    def _compile(self, graph: fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
        if self._device.type == "cpu":
            return Program(graph, example, self._rounds)
        return cuda.with_inductor(graph, example)

    def _give_up_the_last(self, reason: str) -> None:
        if self.mode.captures:
            self._give_up_capture(reason)
        elif self._rounds:
            self._rounds, self.mode = False, self.mode._replace(bfloat16=False)
            self._report(f"in float32 and not in bfloat16, because {reason}")
        else:
            self._give_up_compiling(reason.replace("that", "its compiled form", 1))

    def _give_up_compiling(self, reason: str) -> None:
        self.mode = self.mode._replace(compiles_on=())
        how = "uncompiled" if self.mode.captures else "eagerly, one traced operation at a time"
        self._report(f"{how}, because {reason}")

    def _give_up_capture(self, reason: str) -> None:
        self.mode = self.mode._replace(captures=False)
        self._report(f"without a CUDA graph, because {reason}")
