"""A function that runs as a graph for as long as that gives what the function itself would."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.errors import notice
from toolkit.graphs.against_eager import differs
from toolkit.graphs.history import History
from toolkit.graphs.mode import Mode
from toolkit.graphs.optimizers import Traceable
from toolkit.graphs.reach import Opaque
from toolkit.graphs.refusal import NotTraced, first_line, keeps_changing
from toolkit.graphs.snapshot import Snapshot, copies, other_generators
from toolkit.graphs.stages import cut
from toolkit.graphs.waiting import compiling
from toolkit.graphs.watch import Change, Changed, Watch

if TYPE_CHECKING:
    from toolkit.graphs.graph import Graph

Outcome = tuple[Any, Sequence[Tensor]]
_MOST_SHAPES = 2  # whole minibatches, and the rest
_CALLS_WORTH_A_TRACE, _CALLS_WORTH_INDUCTOR = 100, 7_000

undisturbed = threading.RLock()
"""Tracing and checking use torch's generator and flags. Another thread holds this while it uses them."""


class Peers(Protocol):
    """Processes that each call the function in step, and average within it."""

    def mean(self, value: Tensor) -> Tensor: ...

    def gather(self, value: Any) -> list[Any]: ...


def compiled(
    function: Callable[..., Outcome],
    mode: Mode,
    *,
    subject: str | None,
    optimizers: Sequence[Optimizer] = (),
    peers: Peers | None = None,
) -> "Compiled":
    """`function(layout, *tensors)`, which returns some labels and some tensors, as fast as `mode` allows.

    `layout` and the labels are plain values, such as keys. Notices begin with `subject`, as in "The
    update"; with None there are none. The function must begin by clearing the gradients of `optimizers`.
    """
    return Compiled(function, mode, subject, Traceable(optimizers), peers)


class Compiled(Opaque):
    """Call `refresh` whenever other code may have run since the last call, and call it with gradients off."""

    def __init__(
        self,
        function: Callable[..., Outcome],
        mode: Mode,
        subject: str | None,
        optimizers: Traceable,
        peers: Peers | None,
    ) -> None:
        self._function, self._mode, self._subject = function, mode, subject
        self._optimizers, self._peers = optimizers, peers
        self.history = History()
        self._graphs: dict[Hashable, Graph] = {}
        self._watch: Watch | None = None
        self._device: torch.device | None = None
        self._is_off = not (mode.compiles_on or mode.captures or mode.traces)  # for good, and on all ranks
        self._has_failed = False  # on this rank
        self._unseen_change: str | None = None  # that this rank has yet to tell the others of
        self._is_rehearsing = False
        self._said: set[str] = set()

    @property
    def is_compiled(self) -> bool:
        return any(graph.is_compiled for graph in self._graphs.values())

    @property
    def is_traced(self) -> bool:
        return bool(self._graphs)

    def across_peers(self, value: Tensor, weight: Tensor | None) -> Tensor:
        """For the function to call. A graph is cut there."""
        assert self._peers is not None
        if self._is_rehearsing:
            return cut(value, weight)
        if weight is not None:  # every peer's may be 0
            value = value * weight / self._peers.mean(weight).clamp_min(1e-12)
        return self._peers.mean(value)

    def forget(self) -> None:
        """Trace anew at the next call."""
        self._graphs, self._watch = {}, None

    def refresh(self) -> None:
        if self._is_off or self._device is None:
            return
        changed = self._unseen_change or self._look_for_changes()
        states = self._gather((self._has_failed, changed))
        self._unseen_change = None
        if any(has_failed for has_failed, _ in states):
            self._is_off = True
            self._rest()
        elif names := [name for _, name in states if name]:
            self._add_change(names[0])
        elif self.history.keeps_changing and self.history.calm >= self._worth_a_trace():
            self.history.changes = 0
            self.forget()
        self._optimizers.read_rates()

    def __call__(self, layout: Hashable, tensors: Sequence[Tensor]) -> Outcome:
        """`tensors` are contiguous."""
        if self._device is None:
            self._settle_on(tensors[0].device)
        if self._is_off:
            return self._function(layout, *tensors)
        self.history.calm += 1
        # A graph checks nothing about its inputs.
        signature = (layout, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        graph = self._graphs.get(signature)
        if graph is not None and not graph.is_due():
            return graph(tensors)
        function = functools.partial(self._function, layout)
        if self._has_failed or self._unseen_change or (self._watch and self.history.keeps_changing):
            return function(*tensors)
        with undisturbed:
            if self._watch is None:
                return self._first_call(signature, function, tensors)
            with self._rehearsal(shown=graph is None):
                if graph is None:
                    self._add_shape(signature, function, tensors)
                else:
                    self._check_again(graph, function, tensors)
        graph = self._graphs.get(signature)
        return function(*tensors) if graph is None else graph(tensors)

    def _settle_on(self, device: torch.device) -> None:
        mode, self._device = self._mode, device
        compiles_on = [kind for kind in mode.compiles_on if kind == device.type]
        self._mode = mode._replace(compiles_on=compiles_on, captures=mode.captures and device.type == "cuda")
        self._is_off = not (compiles_on or self._mode.captures or mode.traces)

    def _first_call(
        self, signature: Hashable, function: Callable[..., Outcome], given: Sequence[Tensor]
    ) -> Outcome:
        """An eager call, which shows what the function reads, and makes what is made on first use.

        It is taken back if it can be, so that a resumed run does not round differently at its first step.
        """
        assert self._device is not None
        tensors, before, generators = copies(given), Snapshot(self._device), other_generators()
        watch = None
        with self._falling_back():
            watch = Watch(self._function, self._optimizers.gradient_slots(), before.add)
        with watch.following() if watch else nullcontext():
            outcome = function(*tensors)
        changes: list[Change] = []
        with self._falling_back():
            if other_generators() != generators:
                raise NotTraced("it draws from NumPy's or Python's generator. torch's compiles")
            changes = watch.own_changes() if watch else []
        lasting = [change.slot.name for change in changes if not change.is_first_use]
        is_resting = self.history.keeps_changing
        with self._rehearsal(shown=not (lasting or is_resting or self._has_failed)):
            if watch and not self._has_failed:
                self._start_watching(watch, for_a_graph=not (lasting or is_resting))
                if not (lasting or is_resting):
                    self._add_graph(signature, function, given)
        states = self._gather((lasting, bool(changes), signature in self._graphs))
        if names := [name for own, *_ in states for name in own]:
            self._add_change(names[0])
        elif all(has_graph for *_, has_graph in states):
            is_sure = not any(has_changes for _, has_changes, _ in states)
            if is_sure or self._repeats(before, function, given, outcome):
                before.restore()
                self._optimizers.clear_gradients()
                return self._graphs[signature](given)
        for original, tensor in zip(given, tensors, strict=True):
            if not torch.equal(original, tensor):
                original.copy_(tensor)
        return outcome

    def _repeats(
        self, before: Snapshot, function: Callable[..., Outcome], given: Sequence[Tensor], outcome: Outcome
    ) -> bool:
        """Whether the first call, made again from `before`, ends the same. Then it made no state."""
        assert self._device is not None
        assert self._watch is not None
        after = Snapshot(self._device, self._watch.tensors)
        expected = [*copies(outcome[1]), *after.values]
        before.restore()
        starts = copies(after.tensors)
        labels, results = function(*copies(given))
        is_same = labels == outcome[0] and not differs(expected, [*results, *after.tensors], starts)
        after.restore()
        self._watch.changes()
        self._optimizers.clear_gradients()
        return all(self._gather(is_same))

    def _start_watching(self, ran: Watch, for_a_graph: bool) -> None:
        optimizers = self._optimizers
        optimizers.place_counts(for_a_graph)
        if not self._graphs:
            optimizers.copy_rates()
        ignored = optimizers.gradient_slots() | optimizers.rate_slots()
        self._watch = Watch(self._function, ignored, ran=ran)
        for graph in self._graphs.values():
            for tensor in graph.traced.read:
                self._watch.add_values_of(tensor)

    def _add_shape(
        self, signature: Hashable, function: Callable[..., Outcome], given: Sequence[Tensor]
    ) -> None:
        """Other inputs may run other code, which is followed in a rehearsal."""
        assert self._device is not None
        if len(self._graphs) == _MOST_SHAPES:
            raise NotTraced("its batches keep changing shape")
        before = Snapshot(self._device)
        watch = Watch(self._function, self._optimizers.gradient_slots(), before.add, self._watch)
        try:
            with watch.following():
                function(*copies(given))
        finally:
            before.restore()
        watch.require_no_change()
        self._start_watching(watch, for_a_graph=True)
        self._add_graph(signature, function, given)

    def _add_graph(
        self, signature: Hashable, function: Callable[..., Outcome], given: Sequence[Tensor]
    ) -> None:
        try:  # only now, because it uses private names of torch
            from toolkit.graphs.graph import Graph
            from toolkit.graphs.tracing import trace_watched
        except (ImportError, AttributeError) as error:
            raise NotTraced(
                f"torch {torch.__version__} has moved a name that tracing needs ({first_line(error)}). "
                "Install a version that the README lists"
            ) from error
        assert self._watch is not None
        assert self._device is not None
        generators = Snapshot(self._device)
        try:
            labels, traced = trace_watched(function, given, self._watch, self._optimizers)
            graph = Graph(traced, labels, given, self._mode, self.across_peers, self._say)
        finally:
            generators.restore()
        if not self._passes(graph, function, given):
            raise NotTraced(
                "it gives other results when traced, so it may read a clock or set the random generator"
            )
        graph.calls = graph.checked_at = 1
        self._graphs[signature] = graph

    def _check_again(self, graph: "Graph", function: Callable[..., Outcome], given: Sequence[Tensor]) -> None:
        if not self._passes(graph, function, given):
            doubtful = graph.calls - graph.checked_at - 1
            raise NotTraced(
                "it now gives other results when traced, so it reads something that cannot be watched, "
                "such as a clock or a file"
                + (f". Up to {doubtful:,} calls used an old value" if doubtful else "")
            )

    def _passes(self, graph: "Graph", function: Callable[..., Outcome], given: Sequence[Tensor]) -> bool:
        assert self._watch is not None
        try:
            return graph.check(function, given, self._watch.tensors)
        finally:
            self._mode = graph.mode
            self._watch.require_no_change()

    def _look_for_changes(self) -> str | None:
        """The name of one that the graphs cannot follow."""
        with self._falling_back():
            for change in self._watch.changes() if self._watch else ():
                if not self._follow(change):
                    return change.slot.name
        return None

    def _follow(self, change: Change) -> bool:
        """A tensor that takes the place of a like one does so in the graphs too, unless they are captured."""
        assert self._watch is not None
        states = [graph.traced.state for graph in self._graphs.values()]
        places = [(state, i) for state in states for i, own in enumerate(state) if own is change.before]
        if self._mode.captures or len(places) < len(states) or not self._watch.swap(change):
            return False
        for state, index in places:
            state[index] = change.now
        return True

    def _add_change(self, name: str) -> None:
        self.history.add_change(self._worth_a_trace())
        if not self.history.keeps_changing:
            return self.forget()
        if self._graphs or not self._said:
            self._say(f"eagerly, because {keeps_changing(name)}")
        self._rest()

    def _worth_a_trace(self) -> int:
        return _CALLS_WORTH_INDUCTOR if "cuda" in self._mode.compiles_on else _CALLS_WORTH_A_TRACE

    def _rest(self) -> None:
        self._graphs = {}
        self._optimizers.place_counts(for_a_graph=False)

    @contextmanager
    def _rehearsal(self, shown: bool) -> Iterator[None]:
        """Calls inside do not count, and do not talk to other ranks."""
        self._is_rehearsing = True
        try:
            with compiling() if shown else nullcontext(), self._falling_back():
                yield
        finally:
            self._is_rehearsing = False
            if self._graphs:
                self._optimizers.clear_gradients()

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except Changed as change:
            self._unseen_change = str(change)
            self._rest()
        except Exception as error:
            is_known = isinstance(error, NotTraced)
            if not self._has_failed:
                self._say(
                    f"eagerly, because {error if is_known else f'tracing failed ({first_line(error)})'}"
                )
            self._has_failed = True
            self._rest()

    def _gather(self, value: Any) -> list[Any]:
        return self._peers.gather(value) if self._peers else [value]

    def _say(self, how: str) -> None:
        if self._subject and how not in self._said:
            self._said.add(how)
            notice(f"{self._subject} runs {how}.")
