"""The figures of a navigation episode."""

import functools

import numpy as np

from toolkit.envs.tasks.navigation.scenes import Scene


def figures(shortest: int, taken: int, collisions: int, arrived: bool) -> dict[str, float]:
    return {
        "success": float(arrived),
        "spl": arrived * shortest / max(taken, shortest),
        "path_length": taken,
        "collisions": collisions,
        "shortest_path": shortest,
    }


def random_figures(scene: Scene, start: int, target: int, limit: int) -> dict[str, float]:
    """What uniformly random actions achieve within `limit` steps, computed exactly."""
    return {name: float(values[start]) for name, values in _random_walk(scene, target, limit).items()}


@functools.lru_cache(maxsize=256)
def _random_walk(scene: Scene, target: int, limit: int) -> dict[str, np.ndarray]:
    states = np.arange(len(scene.graph))
    successors = np.where(scene.graph < 0, states[:, None], scene.graph)
    arrives_now = (states == target).astype(float)
    success, steps, inverse_steps = np.zeros((3, len(states)))
    for step in range(1, limit + 1):
        arrives_now = arrives_now[successors].mean(1)
        arrives_now[target] = 0
        success += arrives_now
        steps += step * arrives_now
        inverse_steps += arrives_now / step
    return {
        "random_success": success,
        "random_spl": scene.distance[:, target] * inverse_steps,
        "random_path_length": steps + (1 - success) * limit,
    }
