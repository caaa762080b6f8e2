"""A `cuda:0` for machines with no card: marked CPU memory, which must not mix with any other.

It counts copies and waits, and replays what is captured. It has no streams, Inductor, cuDNN or NCCL. The
tests marked `cuda` cover those.
"""

import contextlib
import threading
from collections import Counter
from unittest import mock

import torch
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode

from toolkit.graphs import Opaque, cuda
from toolkit.graphs.recording import Recorder, tensors_in
from toolkit.graphs.stages import written_by

DEVICE = torch.device("cuda", 0)
_SEEN_FROM_THE_CARD = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_NOT_COMPUTING = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "untyped_storage"}
_TAKES_BOTH = {"copy_", "view_as", "expand_as"}
_TAKES_CPU_INTEGERS = {"__getitem__", "__setitem__", "index", "index_put_", "gru", "lstm"}  # and lengths
_GROUP = "_group_tensors_by_device_and_dtype"
_READS = {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "unique", "masked_select", "is_nonzero"}
_READS |= {"__bool__", "__float__", "__int__", "__index__", "_local_scalar_dense"}


class _Traffic(Counter, Opaque):
    """`uploads` and `reads` are copies. `waits` are the reads, and the uploads from unpinned memory."""


class _Now(threading.local, Opaque):
    ends_on_card = False  # of the call that is running
    capture = None


traffic, _now = _Traffic(), _Now()


class WrongDevice(RuntimeError):
    pass


def _memory(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()  # a loss may call its critics under vmap


def is_marked(tensor):
    return "marked" in vars(_memory(tensor))


def _moved_to_card(name, tensor, arguments, options):
    """Whether `tensor.NAME(...)` ends on the card, and with which dtype."""
    if name != "to":
        return name == "cuda", tensor.dtype
    if others := tensors_in(arguments):
        return is_marked(others[0]), others[0].dtype
    known = {key: options[key] for key in ("device", "dtype") if key in options}
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **known)
    return is_marked(tensor) if device is None else device.type == "cuda", dtype or tensor.dtype


class _Marking(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if others := [kind for kind in types if not issubclass(kind, torch.Tensor)]:
            with self:  # a TensorDict hands the call on to its tensors
                return others[0].__torch_function__(func, types, args, kwargs)
        options, name = dict(kwargs or {}), getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__" and (field := getattr(func.__self__, "__name__", "")) in _SEEN_FROM_THE_CARD:
            return _SEEN_FROM_THE_CARD[field] if is_marked(args[0]) else func(*args)
        if name in _NOT_COMPUTING or name == "__get__":
            return func(*args, **options)
        given = [args[0]] if name == "__deepcopy__" else tensors_in([args, options])
        from_card = any(map(is_marked, given))
        if name in ("to", "cpu", "cuda"):
            to_card, dtype = _moved_to_card(name, args[0], args[1:], options)
            copies = options.get("copy") or to_card != is_marked(args[0])
            _count_copy(args[0], to_card, options)
            result = _call(to_card, args[0].to, dtype, copy=bool(copies))
        elif options.get("device") is not None:
            to_card = torch.device(options["device"]).type == "cuda"
            if name in ("tensor", "as_tensor", "_to_copy"):
                _count_copy(args[0], to_card, options)
            result = _call(to_card, func, *args, **options | {"device": "cpu"})
            result = _call(to_card, result.clone) if name == "as_tensor" else result
        elif name == "pin_memory":
            to_card, result = False, args[0].clone()
            _memory(result).pinned = True
        else:
            if from_card:
                _require_one_device(name, given, options)
                _count_call(name, args, given, options)
            to_card = from_card and (name not in _TAKES_BOTH | {"__getitem__"} or is_marked(given[0]))
            if _now.capture:
                _now.capture.keep_written(func, args, options)
            result = _call(to_card, func, *args, **options)
        _mark(result if to_card else ())
        if _now.capture:
            _now.capture.calls.append((func, args, options, result))
        return result.copy() if name == "numpy" and to_card else result


def _call(ends_on_card, func, *args, **options):
    before, _now.ends_on_card = _now.ends_on_card, ends_on_card
    try:
        return func(*args, **options)
    finally:
        _now.ends_on_card = before


def _tensors(result):
    return tensors_in(list(result) if isinstance(result, tuple) else result)


def _mark(result):
    for tensor in _tensors(result):
        _memory(tensor).marked = True


def _count(kind, waits=True):
    if _now.capture and waits:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    traffic.update({kind: 1, "waits": int(waits)})


def _count_copy(source, to_card, options):
    from_card = isinstance(source, torch.Tensor) and is_marked(source)
    if from_card and not to_card:
        _count("reads")
    elif to_card and not from_card:
        _count("uploads", waits=not (options.get("non_blocking") and "pinned" in vars(_memory(source))))


def _count_call(name, args, given, options):
    if name in _READS or (name in ("__getitem__", "index") and any(t.dtype == torch.bool for t in given[1:])):
        _count("reads")
    elif name in ("copy_", "__setitem__") and isinstance(args[-1], torch.Tensor) and args[-1].ndim:
        _count_copy(args[-1], is_marked(args[0]), options)


def _noting_devices(note):
    """A recorder works below the marks, so the graph is told here which of its results are on the card."""

    def noted(recorder, value, node):
        if node.op == "call_function" and hasattr(node.target, "_schema"):
            if _now.ends_on_card:
                _mark(value)
            if node.target is torch.ops.aten.lift_fresh_copy.default:
                _mark([source.meta["val"] for source in node.all_input_nodes] * _now.ends_on_card)
            elif any(argument.name == "device" for argument in node.target._schema.arguments):
                node.update_kwarg("device", DEVICE if _now.ends_on_card else torch.device("cpu"))
        note(recorder, value, node)

    return noted


class _CapturedGraph:
    """As on a card, a capture changes nothing, and a replay uses the very tensors that the capture did."""

    def __init__(self):
        self.calls, self._written = [], []

    def keep_written(self, func, args, options):
        if hasattr(func, "_schema"):
            self._written += [(own, own.clone()) for own in tensors_in(written_by(func, args, options))]

    @contextlib.contextmanager
    def capturing(self, **_):
        _now.capture = self
        try:
            yield
        finally:
            _now.capture = None
            with torch._C.DisableTorchFunction():
                for tensor, before in reversed(self._written):
                    tensor.copy_(before)

    def replay(self):
        traffic["replays"] += 1
        for func, args, options, captured in self.calls:
            for old, new in zip(_tensors(captured), _tensors(func(*args, **options)), strict=True):
                if _memory(old).data_ptr() != _memory(new).data_ptr():
                    old.copy_(new)


def _require_one_device(name, given, options):
    if name in ("numpy", "__array__") and not options.get("force"):
        raise WrongDevice("NumPy cannot read a tensor on the card")
    left_behind = [tensor for tensor in given if tensor.ndim and not is_marked(tensor)]
    if name in _TAKES_CPU_INTEGERS and is_marked(given[0]):
        left_behind = [
            tensor for tensor in left_behind if tensor.is_floating_point() and name != "__setitem__"
        ]
    if name == "__setitem__" and not any(map(is_marked, given[:-1])):
        return  # it copies the value over
    changes_a_scalar = name.endswith("_") and not name.endswith("__") and not is_marked(given[0])
    if (left_behind or changes_a_scalar) and name not in _TAKES_BOTH:
        raise WrongDevice(f"{name} was given tensors on the card and on the CPU")


def _grouping(group):
    """torch groups tensors by their real device, and then moves others to it."""

    def grouped(lists, with_indices=False):
        found = group(lists, with_indices)
        return {(own[0][0][0].device, dtype): own for (_, dtype), own in found.items()}

    return grouped


class _AnyDevice(type):
    """`torch.Generator(device)` gives one for the CPU."""

    def __call__(cls, device=None):
        return torch._C.Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


@contextlib.contextmanager
def pretend_gpu(free_bytes=2**30):
    """It draws from the CPU's generator."""
    answers = {"is_available": True, "device_count": 1, "get_device_name": "pretend", "current_device": 0}
    answers |= dict.fromkeys(["set_device", "synchronize", "manual_seed_all"])
    answers |= {"is_current_stream_capturing": False, "mem_get_info": (free_bytes, free_bytes)}
    run = threading.Thread.run

    def run_marking(thread):
        with _Marking():
            run(thread)

    with (
        mock.patch.multiple(
            torch.cuda, **{name: mock.Mock(return_value=own) for name, own in answers.items()}
        ),
        mock.patch.multiple(
            torch.cuda,
            **{
                name: mock.MagicMock()
                for name in ("Stream", "Event", "stream", "current_stream", "set_stream", "device")
            },
        ),
        mock.patch.multiple(
            torch.cuda,
            default_generators=[torch.default_generator],
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=lambda state, device=None: torch.set_rng_state(state),
            CUDAGraph=_CapturedGraph,
            graph=_CapturedGraph.capturing,
        ),
        # A CUDA build of torch would ask the driver.
        mock.patch.object(torch.accelerator, "current_accelerator", return_value=None),
        mock.patch.object(clip_grad, _GROUP, _grouping(getattr(clip_grad, _GROUP))),
        mock.patch.object(cuda, "with_inductor", lambda graph, example: graph.forward),
        mock.patch.object(Recorder, "_note", _noting_devices(Recorder._note)),
        mock.patch.object(torch, "Generator", _AnyDevice("Generator", (), {})),
        mock.patch.object(threading.Thread, "run", run_marking),
        _Marking(),
    ):
        yield


def on_pretend_gpu(target, *arguments):
    """For a child process."""
    with pretend_gpu():
        target(*arguments)
