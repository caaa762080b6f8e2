"""A `cuda:0` for machines with no card: marked CPU memory, which must not mix with any other.

It has no streams, graphs, cuDNN or NCCL. The tests marked `cuda` cover those.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from toolkit.graphs.recording import tensors_in

DEVICE = torch.device("cuda", 0)
_SEEN_FROM_THE_CARD = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_NOT_COMPUTING = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "untyped_storage"}
_TAKES_BOTH = {"copy_", "view_as", "expand_as"}
_TAKES_CPU_INTEGERS = {"__getitem__", "__setitem__", "index_put_", "gru", "lstm"}  # indices and lengths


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
        options, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and (field := getattr(func.__self__, "__name__", "")) in _SEEN_FROM_THE_CARD:
            return _SEEN_FROM_THE_CARD[field] if is_marked(args[0]) else func(*args)
        if name in _NOT_COMPUTING or name == "__get__":
            return func(*args, **options)
        given = [args[0]] if name == "__deepcopy__" else tensors_in([args, options])
        ends_on_card = any(map(is_marked, given))
        if name in ("to", "cpu", "cuda"):
            ends_on_card, dtype = _moved_to_card(name, args[0], args[1:], options)
            result = args[0].to(dtype, copy=options.get("copy") or ends_on_card != is_marked(args[0]))
        elif options.get("device") is not None:
            ends_on_card = torch.device(options["device"]).type == "cuda"
            result = func(*args, **options | {"device": "cpu"})
            result = result.clone() if name == "as_tensor" else result
        elif name == "pin_memory":
            result = args[0].clone()
        else:
            if ends_on_card:
                _require_one_device(name, given, options)
            ends_on_card &= name not in _TAKES_BOTH | {"__getitem__"} or is_marked(given[0])
            result = func(*args, **options)
        for tensor in tensors_in(list(result) if isinstance(result, tuple) else result) * ends_on_card:
            _memory(tensor).marked = True
        return result.copy() if name == "numpy" and ends_on_card else result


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


class _AnyDevice(type):
    """`torch.Generator(device)` gives one for the CPU."""

    def __call__(cls, device=None):
        return torch._C.Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


@contextlib.contextmanager
def pretend_gpu():
    answers = {"is_available": True, "device_count": 1, "get_device_name": "pretend", "current_device": 0}
    answers |= dict.fromkeys(
        ["set_device", "synchronize", "get_rng_state", "set_rng_state", "manual_seed_all"]
    )
    answers |= {"is_current_stream_capturing": False}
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
                for name in ("Stream", "Event", "stream", "current_stream", "set_stream")
            },
        ),
        mock.patch.object(torch.cuda, "default_generators", [torch.default_generator]),
        mock.patch.object(torch, "Generator", _AnyDevice("Generator", (), {})),
        mock.patch.object(threading.Thread, "run", run_marking),
        _Marking(),
    ):
        yield


def on_pretend_gpu(target, *arguments):
    """For a child process."""
    with pretend_gpu():
        target(*arguments)
