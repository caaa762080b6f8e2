"""The recurrent core."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from toolkit.graphs import NotTraced

_MOST_PADDING = 4
_MOST_UNROLLED = {"cpu": 256, "cuda": 32}  # compiling takes longer with each


class GRU(nn.GRU):
    def flatten_parameters(self) -> None:
        """On a GPU, torch's would move the weights out of the one tensor that a `Learner` steps."""


class LSTM(nn.LSTM):
    flatten_parameters = GRU.flatten_parameters


class Core(nn.Module):
    """A GRU or LSTM whose state is one flat row for each env, and is zero at an episode's start.

    TorchRL's modules choose between a step and a sequence by a process-wide mode, which a collector thread
    beside a learner cannot share, and they pad every episode to the full length.
    """

    def __init__(self, kind: str, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        self.rnn: nn.RNNBase = {"gru": GRU, "lstm": LSTM}[kind](inputs, size, layers)
        self._shape = (2 if kind == "lstm" else 1, layers, size)
        self.unrolls = False
        self.state_size = self._shape[0] * layers * size
        for name, parameter in self.rnn.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            else:  # torch's default shrinks the signal at every layer
                for gate in parameter.data.split(size):
                    nn.init.orthogonal_(gate)
        if kind == "gru" and layers > 1:
            # A half-open update gate halves and delays the input at each layer, and a deep stack then stalls.
            for layer in range(layers):
                getattr(self.rnn, f"bias_ih_l{layer}").data[size : 2 * size] = -1

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Written out, because `torch.export` fixes the batch size of `nn.GRU` and `nn.LSTM`."""
        parts, layers = list(state.chunk(self.state_size // self.rnn.hidden_size, 1)), self.rnn.num_layers
        weights: Any = self.rnn.all_weights
        for layer, (from_input, from_hidden, input_bias, hidden_bias) in enumerate(weights):
            new = functional.linear(inputs, from_input, input_bias)
            old = functional.linear(parts[layer], from_hidden, hidden_bias)
            if isinstance(self.rnn, nn.GRU):
                parts[layer] = _gru(new, old, parts[layer])
            else:
                parts[layer], parts[layers + layer] = _lstm(new + old, parts[layers + layer])
            inputs = parts[layer]
        return inputs, torch.cat(parts, 1)

    def forward(self, inputs: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """Run (rows, steps) of inputs from each row's first `state`, as one packed call over its episodes."""
        if self.unrolls:
            return self._unrolled(inputs, state, is_init)
        rows, steps = is_init.shape
        is_init = is_init.cpu()
        starts = (is_init | (torch.arange(steps) == 0)).flatten().nonzero().squeeze(1)
        lengths = torch.diff(starts, append=torch.tensor([rows * steps]))
        lengths, order = lengths.sort(descending=True, stable=True)
        starts, offsets = starts[order], torch.arange(int(lengths[0])).unsqueeze(1)
        within = offsets < lengths
        positions = (starts + offsets)[within].to(inputs.device)
        carried = ~is_init.flatten()[starts].unsqueeze(1)
        first = state[(starts // steps).to(state.device)] * carried.to(state.device)
        if isinstance(self.rnn, nn.LSTM) and inputs.is_cpu and within.numel() <= _MOST_PADDING * rows * steps:
            # The CPU has a fused LSTM for rectangles only. What follows an episode's end is not read.
            padded = inputs.flatten(0, 1)[(starts + offsets) * within]
            outputs = self.rnn(padded, self._hidden(first))[0][within]
        else:
            outputs = self._packed(inputs.flatten(0, 1)[positions], within.sum(1), first)
        return outputs[positions.argsort()].unflatten(0, (rows, steps))

    def _packed(self, inputs: Tensor, batch_sizes: Tensor, first: Tensor) -> Tensor:
        if not inputs.is_cuda:
            return self.rnn(PackedSequence(inputs, batch_sizes), self._hidden(first))[0].data
        warnings.filterwarnings("ignore", "RNN module weights are not part of")  # see `flatten_parameters`
        with torch.autocast("cuda", enabled=False):  # it would give cuDNN float16, even if asked for bfloat16
            return self.rnn(PackedSequence(inputs.float(), batch_sizes), self._hidden(first))[0].data

    def _unrolled(self, inputs: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        most = _MOST_UNROLLED[inputs.device.type]
        if torch.compiler.is_compiling() and self.rnn.num_layers * inputs.shape[1] > most:
            raise NotTraced(f"its core would unroll to over {most} steps of a layer")
        outputs = []
        for features, starts in zip(inputs.unbind(1), is_init.unbind(1), strict=True):
            output, state = self.step(features, state * ~starts.unsqueeze(1))
            outputs.append(output)
        return torch.stack(outputs, 1)

    def _hidden(self, state: Tensor) -> Tensor | tuple[Tensor, ...]:
        parts = state.unflatten(1, self._shape).permute(1, 2, 0, 3).contiguous().unbind()
        return parts if len(parts) == 2 else parts[0]


@contextmanager
def unrolling(module: nn.Module, wanted: bool) -> Iterator[None]:
    """Cores go step by step inside. No shape then depends on the data, so they can be in a graph."""
    cores = [part for part in module.modules() if isinstance(part, Core)] if wanted else []
    for core in cores:
        core.unrolls = True
    try:
        yield
    finally:
        for core in cores:
            core.unrolls = False


def _gru(new: Tensor, old: Tensor, hidden: Tensor) -> Tensor:
    (new_reset, new_keep, new_value), (old_reset, old_keep, old_value) = new.chunk(3, 1), old.chunk(3, 1)
    candidate = (new_value + (new_reset + old_reset).sigmoid() * old_value).tanh()
    return candidate + (new_keep + old_keep).sigmoid() * (hidden - candidate)


def _lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    write, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell
