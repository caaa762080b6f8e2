"""From pictures to the features that a navigating agent sees."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from toolkit.config.fields import Setting
from toolkit.envs.tasks.navigation.rendering import HEIGHT, WIDTH
from toolkit.errors import InputError, require_extra

_POOL = 4
_RESNET, _RESNET_WIDTH, _RESNET_SIDE = "resnet50.a1_in1k", 2_048, 224


class ViewFeatures:
    """`kind` is `resnet50`, or the width of a fixed random layer over the pixels, which needs no download."""

    def __init__(self, kind: int | str) -> None:
        self.is_resnet = str(kind).lower().replace("-", "") == "resnet50"
        if self.is_resnet:
            require_extra("--features resnet50", "resnet", "timm")
        elif str(kind)[:1].isalpha():
            raise InputError(f"--features must be resnet50, or a width such as 128, not {kind!r}.")
        width = Setting("features", int, None, least=1, most=65_536)
        self.width: int = _RESNET_WIDTH if self.is_resnet else width.check(kind)

    def __call__(self, pictures: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """A row for each RGB picture. They may have any sizes."""
        if not self.is_resnet:
            return random_features(_resized(pictures, WIDTH, HEIGHT), self.width)
        model = _resnet()
        mean, std = (torch.tensor(model.pretrained_cfg[name], device="cpu") for name in ("mean", "std"))
        pixels = torch.from_numpy(_resized(pictures, _RESNET_SIDE, _RESNET_SIDE)) / 255
        with torch.inference_mode():
            return model(((pixels - mean) / std).permute(0, 3, 1, 2)).numpy()


def random_features(views: np.ndarray, width: int) -> np.ndarray:
    blocks = views.reshape(*views.shape[:-3], HEIGHT // _POOL, _POOL, WIDTH // _POOL, _POOL, 3)
    pixels = blocks.mean((-4, -2)).reshape(*views.shape[:-3], -1) / 255
    pixels -= pixels.mean(-1, keepdims=True)
    projected = pixels @ _projection(pixels.shape[-1], width) * (6 / np.sqrt(pixels.shape[-1]))
    return np.maximum(projected, 0).astype(np.float32)


@functools.lru_cache(maxsize=1)
def _projection(inputs: int, outputs: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((inputs, outputs))


def _resized(pictures: Sequence[np.ndarray] | np.ndarray, width: int, height: int) -> np.ndarray:
    """Whole, because a crop would hide what is at the sides."""
    return np.array([Image.fromarray(picture).resize((width, height)) for picture in pictures])


@functools.cache
def _resnet() -> Any:
    import timm

    try:
        model = timm.create_model(_RESNET, pretrained=True, num_classes=0)
    except Exception as error:
        raise InputError(
            f"The weights of timm/{_RESNET} cannot be fetched ({error}). Go online once, or set HF_HOME to a "
            "folder that has them."
        ) from error
    return model.eval().to(memory_format=torch.channels_last)
