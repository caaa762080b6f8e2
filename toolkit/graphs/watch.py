"""Seeing when something that a function can read has changed, which a graph of it would miss."""

import gc
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.graphs.reach import ABSENT, SCALARS, Reach, Slot, dotted
from toolkit.graphs.refusal import NotTraced, first_line

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Changed(Exception):
    """Holds the name of what a function changed in a call that did not count."""


class Change(NamedTuple):
    slot: Slot
    before: Any = object()  # neither is known of a change within an array or the like
    now: Any = object()

    @property
    def is_first_use(self) -> bool:
        """As when something is made, or moved to the card, once it is needed."""
        if isinstance(self.before, Tensor) and isinstance(self.now, Tensor):
            return self.before.device != self.now.device
        return self.before is None or self.before is ABSENT or (self.before is False and self.slot.is_private)

    @property
    def is_scratch(self) -> bool:
        """If the function itself made it: whether it is only a framework's note of its last call."""
        return self.slot.is_private and not isinstance(self.before, int | float | Tensor)

    def undo(self) -> None:
        """As far as that can be done."""
        _, holder, key, is_field, _ = self.slot
        with suppress(AttributeError, LookupError, TypeError):
            if self.before is ABSENT:
                (delattr if is_field else operator.delitem)(holder, key)
            else:
                (setattr if is_field else operator.setitem)(holder, key, self.before)


class Watch:
    """All that `function` can read, as it is now. The arguments are those of `Reach`."""

    def __init__(
        self,
        function: Callable[..., Any],
        ignored: Collection[tuple[int, Any]] = (),
        on_tensor: Callable[[Tensor], object] = lambda _: None,
        ran: "Watch | None" = None,
    ) -> None:
        self._layouts: dict[int, tuple[int, bool, torch.Size]] = {}
        self._refusal: str | None = None

        def note(tensor: Tensor) -> None:
            self._layouts[id(tensor)] = _layout(tensor)
            on_tensor(tensor)

        self._reach: Reach = Reach(function, ignored, note, ran._reach if ran else None)
        self._reach.add_probe("autocast, or another of torch's modes,", _modes)
        self._lay_out()

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._reach.tensors.values())

    @contextmanager
    def following(self) -> Iterator[None]:
        """Code that runs inside is taken in just before it runs, and so before it can change anything.

        It never disturbs that code. If it cannot follow, `own_changes` raises the reason.
        """

        def safely(take: Callable[[FrameType], Any], frame: FrameType) -> Any:
            try:
                return self._refusal is None and take(frame)
            except NotTraced as reason:
                self._refusal = str(reason)
            except Exception as error:
                self._refusal = f"what it reads cannot be watched ({first_line(error)})"

        def on_call(frame: FrameType, *_: Any) -> Any:
            if frame.f_globals.get("__package__") == __package__ or not safely(self._reach.enter, frame):
                return None
            frame.f_trace_lines = False
            return on_return

        def on_return(frame: FrameType, *_: Any) -> Any:
            safely(self._reach.open_all_in, frame)  # its variables hold more by now
            return on_return

        with ExitStack() as held:
            # A card's backward pass would otherwise run its hooks in another thread, out of sight.
            held.enter_context(torch.autograd.set_multithreading_enabled(False))
            if gc.isenabled():  # its callbacks would be taken for the function's own code
                gc.disable()
                held.callback(gc.enable)
            held.callback(sys.settrace, sys.gettrace())
            sys.settrace(on_call)
            yield
        self._lay_out()

    def add_values_of(self, tensor: Tensor) -> None:
        """Watch a tensor's values too, which a graph otherwise reads afresh at each call."""
        sharing = [own for own in self.tensors if memory_address(own) == memory_address(tensor)]
        self._reach.references.update(map(id, sharing))  # so that none may be swapped
        self._reach.add_probe(self._reach.names[id(sharing[0])], lambda: repr(tensor.tolist()).encode())

    def changes(self) -> list[Change]:
        """What has been given another value since this view was made, or since the last call."""
        found = [] if self._has_same_slots() else self._changed_slots()
        if list(map(len, self._containers)) != self._lengths:
            found += self._changed_sizes()
        if self._read_layouts() != self._laid_out:
            found += self._changed_layouts()
        for index, (name, read, before) in enumerate(self._reach.probes):
            if (now := read()) != before:
                self._reach.probes[index] = (name, read, now)
                found.append(Change(Slot(name, None, None)))
        return found

    def own_changes(self) -> list[Change]:
        """Those that the function has just made."""
        if self._refusal:
            raise NotTraced(self._refusal)
        return [change for change in self.changes() if not change.is_scratch]

    def require_no_change(self) -> None:
        """After a call that did not count."""
        if changes := self.own_changes():
            for change in changes:
                change.undo()
            raise Changed(changes[0].slot.name)

    def swap(self, change: Change) -> bool:
        """Accept a tensor in place of a like one, if nothing else here refers to either."""
        slot, old, new = change
        reach = self._reach
        if not (type(old) is type(new) is Tensor and reach.references[id(old)] == 1):
            return False
        if old.requires_grad or new.requires_grad or old.stride() != new.stride():
            return False
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        if memory_address(new) in {memory_address(own) for own in self._tensors if own is not old}:
            return False
        del reach.tensors[id(old)], reach.references[id(old)], self._layouts[id(old)]
        reach.tensors[id(new)], reach.names[id(new)], reach.references[id(new)] = new, slot.name, 1
        self._layouts[id(new)] = _layout(new)
        self._lay_out_tensors()
        return True

    def _lay_out(self) -> None:
        """In flat lists, which Python's own loops compare quickly."""
        slots = self._reach.slots
        self._slots = [slot for slot, _ in slots if not slot.is_field]
        self._holders, self._keys = [s.holder for s in self._slots], [s.key for s in self._slots]
        fields = [slot for slot, _ in slots if slot.is_field]
        self._owners, self._fields = [s.holder for s in fields], [s.key for s in fields]
        self._slots += fields
        self._values = [value for wanted in (False, True) for s, value in slots if s.is_field == wanted]
        self._containers = [sized.container for sized, _ in self._reach.sizes]
        self._lengths = [len(keys) for _, keys in self._reach.sizes]
        self._lay_out_tensors()

    def _lay_out_tensors(self) -> None:
        self._tensors = self.tensors
        self._laid_out = [[self._layouts[id(own)][part] for own in self._tensors] for part in range(3)]

    def _read_layouts(self) -> list[list[Any]]:
        return [list(map(read, self._tensors)) for read in (Tensor.data_ptr, _REQUIRES_GRAD, Tensor.size)]

    def _has_same_slots(self) -> bool:
        try:
            self._now = list(map(operator.getitem, self._holders, self._keys))
            self._now += map(getattr, self._owners, self._fields)
        except (LookupError, AttributeError, ValueError):
            self._now = [slot.read() for slot in self._slots]
        return all(map(operator.is_, self._now, self._values))

    def _changed_slots(self) -> list[Change]:
        triples = zip(self._slots, self._values, self._now, strict=True)
        self._values = self._now
        return [
            Change(slot, was, now) for slot, was, now in triples if was is not now and not _is_equal(was, now)
        ]

    def _changed_sizes(self) -> list[Change]:
        found = []
        for sized, keys in self._reach.sizes:
            name, container, owner, is_private = sized
            if len(container) == len(keys):
                continue
            if isinstance(container, Mapping):
                known = set(keys)
                for key in [key for key in container if key not in known and self._reach.counts(sized, key)]:
                    is_hidden = is_private and (owner is None or str(key).startswith("_"))
                    label = dotted(name, key) if isinstance(key, str) else name
                    found.append(
                        Change(Slot(label, container, key, False, is_hidden), ABSENT, container[key])
                    )
                keys[:] = container
            else:
                found.append(Change(Slot(name, None, None, False, is_private)))
                keys[:] = range(len(container))
        self._lengths = list(map(len, self._containers))
        return found

    def _changed_layouts(self) -> list[Change]:
        moved = [tensor for tensor in self._tensors if _layout(tensor) != self._layouts[id(tensor)]]
        self._layouts.update({id(tensor): _layout(tensor) for tensor in moved})
        self._lay_out_tensors()
        names = (f"{self._reach.names[id(tensor)]}.data or .requires_grad" for tensor in moved)
        return [Change(Slot(name, None, None)) for name in names]


def memory_address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _modes() -> bytes:
    """Those that torch keeps outside Python, and that choose its operations."""
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return repr([casts, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()]).encode()


def _layout(tensor: Tensor) -> tuple[int, bool, torch.Size]:
    return tensor.data_ptr(), tensor.requires_grad, tensor.size()


def _is_equal(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if isinstance(before, tuple):
        return len(before) == len(now) and all(map(_is_equal, before, now))
    return isinstance(before, (*SCALARS, MethodType, torch.device)) and before == now
