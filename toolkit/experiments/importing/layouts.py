"""Two published checkpoints, which are known by the names and shapes of their weights."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete

from toolkit.config import RunConfig
from toolkit.errors import InputError
from toolkit.experiments.importing.sb3_files import read_old_torch_file
from toolkit.learn.optimizer import FlatOptimizer
from toolkit.models import ActorCritic
from toolkit.recipes import a3c, ppo
from toolkit.run.state import RunState
from toolkit.spaces import Spaces
from toolkit.store.checkpoint import Checkpoint, load_tensors


class _Layout(NamedTuple):
    name: str
    shapes: dict[str, tuple[int, ...]]
    convert: Callable[[Any], RunState]


def from_known_layout(file: Path) -> Checkpoint:
    data = load_tensors(file) if zipfile.is_zipfile(file) else read_old_torch_file(file)
    weights = data.get("model_state_dict", data) if isinstance(data, Mapping) else data
    found = {}
    if isinstance(weights, Mapping):
        found = {str(key): tuple(getattr(value, "shape", ())) for key, value in weights.items()}
    layout = next((layout for layout in _LAYOUTS if layout.shapes == found), None)
    if layout is None:
        supported = "; ".join(f"{layout.name} ({_list(layout.shapes)})" for layout in _LAYOUTS)
        contents = _list(found) or f"a {type(data).__name__}"
        raise InputError(
            f"{file} is not in a known layout. It holds {contents}. "
            f"Supported: a Stable-Baselines3 .zip; {supported}."
        )
    try:
        return layout.convert(data).capture()
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError, FloatingPointError) as error:
        raise InputError(
            f"{file} has the weights of {layout.name}, but the rest does not fit: {error!r}."
        ) from None


def _list(shapes: Mapping[str, tuple[int, ...]], most: int = 14) -> str:
    entries = [f"{key} {list(shape)}" for key, shape in shapes.items()]
    return ", ".join(entries[:most] + ["..."] * (len(entries) > most))


def _linear_shapes(layers: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, ...]]:
    return {
        f"{name}.{part}": shape if part == "weight" else shape[:1]
        for name, shape in layers.items()
        for part in ("weight", "bias")
    }


def _new_state(config: RunConfig, spaces: Spaces) -> RunState:
    model, state = ActorCritic.from_config(spaces, config), RunState(config)
    state.track(
        {
            "model": model,
            "learner": FlatOptimizer(list(model.parameters()), model.critic_parameters(), config),
        }
    )
    return state


def _from_walker(data: Any) -> RunState:
    weights, optimizer = data["model_state_dict"], data["optimizer_state_dict"]
    [group] = optimizer["param_groups"]
    # How it was built and trained, which the file does not say.
    network = {"hidden": (192, 192), "activation": "leaky-relu", "normalize": False}
    gaussian = {"squash_mean": True, "shared_std": True, "log_std_scale": 0.05}
    training = {
        "reward_scale": 0.01,
        "gamma": 0.95,
        "clip": 0.15,
        "epochs": 10,
        "minibatch": 32,
        "burn_in": 10,
    }
    batches = {"env": "BipedalWalker-v3", "preset": "none", "collector": "server", "envs": 16, "steps": 625}
    rmsprop = {"lr": group["lr"], "rmsprop_alpha": group["alpha"], "optimizer_eps": group["eps"]}
    config = ppo.Config(
        **network, **gaussian, **training, **batches, **rmsprop, optimizer="rmsprop", max_grad_norm=0
    )
    state = _new_state(config, Spaces(Box(-np.inf, np.inf, (24,)), Box(-1, 1, (4,))))

    def renamed(key: str) -> str:
        return "log_std" if key == "logstd" else "network." + key.replace("mean.", "actor.")

    state.model.load_state_dict({renamed(key): value for key, value in weights.items()})
    # The state is keyed by memory address, and `params` lists those in the order of the weights.
    addresses = dict(zip(map(renamed, weights), group["params"], strict=True))
    order = [addresses[name] for name, _ in state.model.named_parameters()]
    for address, parameter in zip(order, state.model.parameters(), strict=True):
        if torch.as_tensor(optimizer["state"][address]["square_avg"]).shape != parameter.shape:
            raise ValueError("the optimiser's state is not in the order of the weights")
    state.tracked["learner"].load_state_dict(
        {"state": optimizer["state"], "param_groups": [{"params": order}]}
    )
    state.counters.epochs = int(data["epochs"])
    return state


def _from_navigator(weights: Any) -> RunState:
    # The port's own settings. It has one head, whatever the scene.
    port = {"scene_heads": False, "steps": 20, "optimizer": "rmsprop", "optimizer_eps": 1e-8}
    config = a3c.Config(preset="icra2017", targets=(), workers=None, **port)
    stack = Box(-np.inf, np.inf, (2048, 4))
    state = _new_state(
        config, Spaces(Dict({"history": stack, "goal": stack, "scene": Discrete(1)}), Discrete(4))
    )
    # The port runs both inputs through h_s_flat, so h_t_flat was never trained.
    layers = {
        "h_s_flat": "embed",
        "h_fc2": "fuse",
        "h_fc3": "heads.0",
        "actor": "actors.0",
        "critic": "critics.0",
    }
    parts = ("weight", "bias")
    state.model.load_state_dict(
        {f"network.{new}.{p}": weights[f"{old}.{p}"] for old, new in layers.items() for p in parts}
    )
    return state


_NAVIGATOR_LAYERS = {
    "h_s_flat": (512, 8192),
    "h_t_flat": (512, 8192),
    "h_fc2": (512, 1024),
    "h_fc3": (512, 512),
    "actor": (4, 512),
    "critic": (1, 512),
}
_WALKER_LAYERS = {
    f"{tower}.{index}": shape
    for tower, outputs in (("mean", 4), ("critic", 1))
    for index, shape in ((0, (192, 24)), (2, (192, 192)), (4, (outputs, 192)))
}
_LAYOUTS = [
    _Layout("walker.pt", {"logstd": (1,)} | _linear_shapes(_WALKER_LAYERS), _from_walker),
    _Layout("checkpoint.pth.tar", _linear_shapes(_NAVIGATOR_LAYERS), _from_navigator),
]
