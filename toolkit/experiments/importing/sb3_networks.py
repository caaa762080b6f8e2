"""Stable-Baselines3's weights as stacks of layers, and those put into the toolkit's networks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.errors import InputError


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Network(NamedTuple):
    """The convolutions, if any, and the linear layers. The first of those is a Nature CNN's own."""

    convolutions: list[Layer]
    linear: list[Layer]


class Weights:
    """Keeps track of what has been taken, so that nothing is dropped without a word."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self.left = tensors, set(tensors)

    def take(self, name: str) -> Tensor | None:
        self.left.discard(name)
        return self._tensors.get(name)

    def layers(self, *prefixes: str) -> list[Layer]:
        """Each prefix is one layer's name, or that of a Sequential. Some may be absent."""
        found = []
        for prefix in prefixes:
            pattern = re.compile(re.escape(prefix) + r"(\.\d{1,4})?\.weight")
            names = [name[:-6] for name in self._tensors if pattern.fullmatch(name)]
            for name in sorted(names, key=lambda name: (len(name), name)):
                if self._tensors[f"{name}weight"].ndim in (2, 4) and f"{name}bias" in self._tensors:
                    found.append(Layer(self._tensors[f"{name}weight"], self._tensors[f"{name}bias"]))
                    self.left -= {f"{name}weight", f"{name}bias"}
        return found

    def network(self, extractor: str, *prefixes: str) -> Network:
        if not (own := self.layers(*prefixes)):
            raise InputError(f"The model has no {prefixes[-1]}, so its policy is not one of SB3's own.")
        return Network(self.layers(f"{extractor}.cnn"), [*self.layers(f"{extractor}.linear"), *own])


def common_widths(*networks: Network) -> tuple[int, ...]:
    """Hidden widths that hold each of them."""
    widths = [[len(layer.bias) for layer in network.linear[:-1]] for network in networks]
    if len(set(map(len, widths))) > 1:
        raise InputError(
            f"The model's net_arch cannot be carried over: its actor has the layers {widths[0]} and its "
            f"critic {widths[1]}, and here they have equally many."
        )
    return tuple(map(max, zip(*widths, strict=True)))


def with_action_first(critic: Network) -> Network:
    """SB3's critic takes the action after its CNN's linear layer. Here it passes through that, plus 1."""
    if not critic.convolutions:
        return critic
    first, second, *rest = critic.linear
    count = second.weight.shape[1] - len(first.bias)
    passing = Layer(
        torch.block_diag(first.weight, torch.eye(count)), torch.cat([first.bias, torch.ones(count)])
    )
    less_one = Layer(second.weight, second.bias - second.weight[:, -count:].sum(1))
    return Network(critic.convolutions, [passing, less_one, *rest])


@torch.no_grad()
def fill(ours: Sequence[Any], network: Network) -> None:
    """Units that a wider layer has to spare keep their random inputs, and start with no outputs."""
    theirs, count = [*network.convolutions, *network.linear], len(network.convolutions)
    shapes, own = ([layer.weight.shape for layer in side] for side in (theirs, ours))
    if len(own) != len(shapes) or own[:count] != shapes[:count] or own[count][1] != shapes[count][1]:
        raise InputError(
            "The model's first layers do not fit the env's observations. A CnnPolicy must be the Nature CNN, "
            "on uint8 images of 64x64 or more. Check --env, --atari and --frame-stack."
        )
    for layer, (weight, bias) in zip(ours, theirs, strict=True):
        layer.weight[: len(bias)] = 0
        layer.weight[: len(bias), : weight.shape[1]], layer.bias[: len(bias)] = weight, bias
