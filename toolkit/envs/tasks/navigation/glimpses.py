"""The small pictures that an agent in `toolkit/Rooms-v0` sees."""

import numpy as np
from PIL import Image

from toolkit.envs.tasks.navigation.scenes import Scene, derived, open_hdf5
from toolkit.parallel.watchdog import beat

GLIMPSE_SHAPE = (8, 32, 3)  # wide, because turning and moving shift a view sideways


def glimpse(picture: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize(GLIMPSE_SHAPE[1::-1], Image.Resampling.BOX))


def glimpses_of(scene: Scene) -> np.ndarray:
    def make() -> np.ndarray:
        beat()
        with open_hdf5(scene.path) as file:
            return np.array([glimpse(np.asarray(view, np.uint8)) for view in file["observation"]])

    return derived(scene.path, f"glimpses{GLIMPSE_SHAPE}", make)


def random_hues(generator: np.random.Generator) -> np.ndarray:
    """A matrix that turns colours round the axis of greys, and half of the time reverses their order."""
    angle, sign = generator.uniform(0, 2 * np.pi), generator.choice((-1, 1))
    plane = np.array([(1, -1, 0) / np.sqrt(2), (1, 1, -2) / np.sqrt(6)])
    turn = np.array([(np.cos(angle), -np.sin(angle)), (sign * np.sin(angle), sign * np.cos(angle))])
    return 1 / 3 + plane.T @ turn @ plane


def disguised(glimpses: np.ndarray, hues: np.ndarray, is_mirrored: np.ndarray) -> np.ndarray:
    """Each of `glimpses` with its own `hues`, and with left and right swapped where it `is_mirrored`."""
    pixels = glimpses.reshape(len(glimpses), -1, 3).astype(np.float32) @ hues
    pictures = (pixels + 0.5).clip(0, 255).astype(np.uint8).reshape(glimpses.shape)
    pictures[is_mirrored] = pictures[is_mirrored, :, ::-1]
    return pictures
