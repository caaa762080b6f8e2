"""A Stable-Baselines3 model as a checkpoint of the recipe that goes on training it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.objectives import SoftUpdate

from toolkit.config.base import BaseConfig
from toolkit.config.fields import check_all
from toolkit.config.groups import EnvSettings
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.experiments.importing.sb3_files import (
    Archive,
    Moments,
    Statistics,
    read_archive,
    read_statistics,
)
from toolkit.experiments.importing.sb3_networks import (
    Layer,
    Network,
    Weights,
    common_widths,
    fill,
    with_action_first,
)
from toolkit.models import ActorCritic, EpsilonGreedy, Spaces, TensorDictAgent, perceptron
from toolkit.models.moments import RunningMoments
from toolkit.models.networks.layers import weighted_layers
from toolkit.recipes import a2c, dqn, ppo, sac, td3
from toolkit.run.building import make_agent
from toolkit.run.state import RunState
from toolkit.store.checkpoint import Checkpoint

_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "Sigmoid": "sigmoid"}
_COMMON = {"gamma": "gamma", "lr": "learning_rate", "envs": "n_envs"}
_ON_POLICY = {
    "steps": "n_steps",
    "gae_lambda": "gae_lambda",
    "entropy": "ent_coef",
    "value_weight": "vf_coef",
}
_ON_POLICY |= {"max_grad_norm": "max_grad_norm"}
_OFF_POLICY = {"minibatch": "batch_size", "replay_size": "buffer_size", "tau": "tau", "n_step": "n_steps"}
# Our settings, with their names there.
_SETTINGS = {
    "ppo": _ON_POLICY | {"minibatch": "batch_size", "epochs": "n_epochs", "target_kl": "target_kl"},
    "a2c": _ON_POLICY,
    "sac": _OFF_POLICY,
    "td3": _OFF_POLICY | {name: name for name in ("policy_delay", "target_noise_clip")},
    "dqn": _OFF_POLICY | {"target_every": "target_update_interval", "epsilon": "exploration_final_eps"},
}
_SETTINGS["dqn"] |= {"max_grad_norm": "max_grad_norm"}
_SETTINGS["td3"] |= {"target_noise": "target_policy_noise"}
_GSDE = (
    "gSDE's exploration is not carried over. The greedy actions are, and training goes on with other noise."
)


def from_sb3(
    file: Path, statistics: Path | None, says_none: bool, env_settings: Mapping[str, Any]
) -> Checkpoint:
    if "env" not in env_settings:
        raise InputError(
            f"{file} is a Stable-Baselines3 model, which does not name its env. Give it with --env."
        )
    archive, env_settings = read_archive(file), check_all(EnvSettings, env_settings)
    known = read_statistics(statistics) if statistics else Statistics(None, None)
    try:
        model = _Model(archive, known, env_settings)
        state = model.on_policy() if model.family in ("ppo", "a2c") else model.off_policy()
        checkpoint = state.capture()
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, FloatingPointError) as error:
        raise InputError(f"{file} has parts that do not fit each other: {error!r}.") from None
    if archive.data.get("_last_original_obs") is not None and not (statistics or says_none):
        # Off-policy models keep that entry with or without VecNormalize.
        how = "was" if model.family in ("ppo", "a2c") else "may have been"
        raise InputError(
            f"{file} {how} trained with VecNormalize, and would act otherwise without it. Give its file with "
            "--statistics, or --statistics none if observations were not normalised."
        )
    if archive.data.get("use_sde"):
        notice(f"warning: {_GSDE}")
    return checkpoint


class _Model:
    def __init__(self, archive: Archive, statistics: Statistics, env_settings: dict[str, Any]) -> None:
        self._data, self._variables, self._statistics = archive.data, archive.variables, statistics
        self._options, self._weights = self._data.get("policy_kwargs") or {}, Weights(archive.weights)
        self.family, self._env_settings = _family(self._data), env_settings
        self._spaces = EnvSource.from_settings(
            env_settings | {"env_kwargs": env_settings.get("env_kwargs", {})}
        ).spaces
        self._refuse_options()
        _require_spaces(self._data, self._spaces)
        if observed := statistics.observations:
            depth = env_settings.get("frame_stack", 1)
            if self._spaces.width == depth * observed.mean.size:  # RL Zoo normalises before it stacks
                mean, variance = (np.tile(side.ravel(), depth) for side in observed[:2])
                observed = Moments(mean, variance, observed.rows)
                self._statistics = statistics._replace(observations=observed)
            if self._spaces.has_images or self._spaces.width != observed.mean.size:
                raise InputError("The --statistics are not of this env's observations, or are of images.")

    def on_policy(self) -> RunState:
        weights, (observed, returns) = self._weights, self._statistics
        shared = "mlp_extractor.shared_net"
        actor = weights.network("features_extractor", shared, "mlp_extractor.policy_net", "action_net")
        critic = weights.network("features_extractor", shared, "mlp_extractor.value_net", "value_net")
        weights.left -= {
            name for name in weights.left if re.match("(pi|vf)_features_extractor", name)
        }  # aliases
        if actor.convolutions and (
            len(actor.linear) > 2 or self._options.get("share_features_extractor") is False
        ):
            raise _cannot("A CnnPolicy with a net_arch or with share_features_extractor=False")
        log_std = weights.take("log_std")
        activation = "relu" if actor.convolutions else self._activation("Tanh", _ACTIVATIONS)
        settings: dict[str, Any] = {"hidden": common_widths(actor, critic), "activation": activation}
        settings |= {"scale_actions": False, "scale_images": False, "normalize": observed is not None}
        if observed:
            settings["normalize_rewards"] = returns is not None
        elif returns:
            settings["reward_scale"] = float(returns.variance**-0.5)
        if self.family == "a2c":
            settings |= {"optimizer": "rmsprop", "ranks": 1, "core": "mlp"}
        config = self._config({"ppo": ppo, "a2c": a2c}[self.family], settings)
        model = ActorCritic.from_config(self._spaces, config)
        towers: Any = model.network
        fill(weighted_layers(towers.encoder, towers.trunk, towers.actor), actor)
        fill(weighted_layers(towers.encoder, towers.trunk, towers.critic), critic)
        if model.log_std is not None and log_std is not None:
            model.log_std.data[:] = log_std if log_std.ndim == 1 else -1
        if observed:
            _load(model.normalizer.of("observation"), observed)
        if model.normalizer.return_moments is not None and returns:
            _load(model.normalizer.return_moments, returns)
        return _state(config, model=model)

    def off_policy(self) -> RunState:
        self._activation("ReLU", {"ReLU": "relu"})
        observed, returns = self._statistics
        # Here rewards are not scaled, so the values go back to the env's units.
        unit = float(returns.variance**0.5) if returns else 1.0
        settings = self._replay_ratio() | {"normalize": observed is not None, "normalize_rewards": False}
        settings["random_start"] = False
        if self.family == "dqn":
            values = _scaled(self._weights.network("q_net.features_extractor", "q_net.q_net"), unit)
            self._weights.left -= {name for name in self._weights.left if name.startswith("q_net_target.")}
            shape = {"hidden": common_widths(values), "layer_norm": False, "duelling": False}
            settings |= {"double": False, "epsilon_frames": 1, "value_loss": "smooth-l1"}
            settings |= {"n_step": self._data.get("n_steps", 1), "lr_schedule": "constant", "steps": 16}
            config = self._config(dqn, settings | shape)
            agent = self._agent(dqn, config, shape, values)
            exploration = EpsilonGreedy(self._spaces)
            exploration.epsilon.fill_(config.epsilon)
            loss = dqn.make_loss(agent, config)
            loss.make_value_estimator(gamma=config.gamma)
            SoftUpdate(loss, tau=config.tau)
            return _state(config, model=agent, loss=loss, exploration=exploration)
        actor, critics = self._actor(), [_scaled(critic, unit) for critic in self._critics()]
        shape = {"hidden": common_widths(actor, *critics)}
        if self.family == "sac":
            shape["mean_clip"] = (
                (self._options.get("clip_mean", 2.0) or None) if self._data.get("use_sde") else None
            )
            learnt = self._variables.get("log_ent_coef")
            given = str(self._data["ent_coef"])  # a number, `auto`, or `auto_` and where to start
            first = float(given.removeprefix("auto").lstrip("_") or 1)
            temperature = first if learnt is None else math.exp(learnt.item())
            settings |= {
                "temperature": max(1e-12, temperature * unit),
                "learn_temperature": learnt is not None or given.startswith("auto"),
            }
            with suppress(KeyError, ValueError):  # it may be `auto`, which is ours too
                settings["target_entropy"] = float(self._data["target_entropy"]) / self._spaces.continuous
            if (
                interval := self._data.get("target_update_interval", 1)
            ) > 1:  # here they move at every update
                settings["tau"] = 1 - (1 - self._data["tau"]) ** (1 / interval)
            settings |= {"noise_steps": 16} if self._data.get("use_sde") else {}
        recipe = sac if self.family == "sac" else td3
        config = self._config(recipe, settings | shape)
        agent = self._agent(recipe, config, shape, actor)
        loss = recipe.make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma)
        SoftUpdate(loss, tau=config.tau)
        for index, critic in enumerate(critics):
            own = perceptron(self._spaces, config.hidden, 1, ["value"], with_action=True)
            fill(weighted_layers(own), critic)
            for name, tensor in own.named_parameters():
                for stacked in (loss.qvalue_network_params, loss.target_qvalue_network_params):
                    stacked[tuple(name.split("."))].data[index] = tensor.data
        return _state(config, model=agent, loss=loss)

    def _actor(self) -> Network:
        actor = self._weights.network("actor.features_extractor", "actor.latent_pi", "actor.mu")
        if self.family == "td3":
            return actor
        mean = actor.linear[-1]
        self._weights.take("actor.log_std")  # gSDE's
        [spread] = self._weights.layers("actor.log_std") or [Layer(0 * mean.weight, 0 * mean.bias - 1)]
        return actor._replace(
            linear=[*actor.linear[:-1], Layer(*map(torch.cat, zip(mean, spread, strict=True)))]
        )

    def _critics(self) -> list[Network]:
        """DDPG has one, which stands for both."""
        weights, names = self._weights, ["critic.qf0", "critic.qf1"]
        if any(name.startswith("critic.qf2.") for name in weights.left):
            raise _cannot("n_critics above 2")
        names = names if any(name.startswith(names[1]) for name in weights.left) else names[:1] * 2
        weights.left -= {
            name for name in weights.left if name.startswith(("actor_target.", "critic_target."))
        }
        return [with_action_first(weights.network("critic.features_extractor", name)) for name in names]

    def _agent(self, recipe: Any, config: Any, shape: dict[str, Any], network: Network) -> TensorDictAgent:
        agent = make_agent(config, self._spaces, recipe.make_policy, shape)
        fill(weighted_layers(agent.policy), network)
        if observed := self._statistics.observations:
            _load(agent.normalizer.of("observation"), observed)
        return agent

    def _replay_ratio(self) -> dict[str, Any]:
        """SB3's `train_freq` is stored only as a pickle, so this goes by the updates that were made."""
        updates, frames = self._data.get("_n_updates", 0), self._data.get("num_timesteps", 0)
        frames -= self._data.get("learning_starts", 0)
        return (
            {"replay_ratio": round(updates * self._data["batch_size"] / frames, 2)}
            if min(updates, frames) > 0
            else {}
        )

    def _config(self, recipe: Any, settings: dict[str, Any]) -> Any:
        if left := sorted(self._weights.left):
            raise _cannot(f"The model's {', '.join(left[:6])}{', ...' if len(left) > 6 else ''}")
        names = _COMMON | _SETTINGS[self.family]
        own = {
            ours: v for ours, theirs in names.items() if isinstance(v := self._data.get(theirs), int | float)
        }
        if "replay_size" in own:
            room = 2 * 16 * own.get("envs", 1) * (1 + self._env_settings.get("frame_stack", 1))
            own["replay_size"] = max(own["replay_size"], room)
        return recipe.Config(preset="none", **own | settings | self._env_settings)

    def _activation(self, default: str, known: Mapping[str, str]) -> str:
        name = re.findall(r"\w+", str(self._options.get("activation_fn", default)))[-1]
        if name not in known:
            raise _cannot(f"The activation {name}", f"{self.family} takes {', '.join(known)}")
        return known[name]

    def _refuse_options(self) -> None:
        extractor = re.findall(r"\w+", str(self._options.get("features_extractor_class", "NatureCNN")))[-1]
        if extractor not in ("NatureCNN", "FlattenExtractor"):
            raise _cannot(f"The features extractor {extractor}")
        if self._options.get("squash_output"):
            raise _cannot("squash_output=True")
        if self._spaces.has_images and self._options.get("normalize_images") is False:
            raise _cannot("normalize_images=False")
        has_images = self._spaces.has_images and len(self._spaces.leaves) == 1
        if has_images and not any(".cnn." in name for name in self._weights.left):
            raise _cannot("An MlpPolicy on uint8 images or boards", "here they are read by convolutions")


def _cannot(what: str, why: str = "") -> InputError:
    return InputError(f"{what} cannot be carried over: {why}." if why else f"{what} cannot be carried over.")


def _family(data: dict[str, Any]) -> str:
    module = str(data["policy_class"].get("__module__"))
    name = module.removeprefix("stable_baselines3.").removesuffix(".policies")
    if name == "common":
        name = "ppo" if "clip_range" in data else "TRPO" if "cg_max_steps" in data else "a2c"
    if name not in _SETTINGS:
        raise _cannot(f"A policy from {name}", "PPO, A2C, SAC, TD3, DDPG and DQN can")
    return name


def _require_spaces(data: dict[str, Any], spaces: Spaces) -> None:
    for name, ours in (("observation", spaces.observation_space), ("action", spaces.action_space)):
        theirs = data[f"{name}_space"]
        kind = re.findall(r"\w+", theirs[":type:"])[-1]
        if kind in ("Dict", "Tuple") or (kind, name) == ("MultiBinary", "action"):
            raise _cannot(f"A {kind} {name} space")
        shape = theirs.get("shape", theirs.get("_shape")) or ()
        counts = [int(count) for count in re.findall(r"\d+", str(theirs.get("nvec", theirs.get("n", ""))))]
        own_counts = np.ravel(getattr(ours, "nvec", getattr(ours, "n", []))).tolist()
        if (kind, math.prod(shape), counts) != (type(ours).__name__, math.prod(ours.shape or ()), own_counts):
            raise InputError(
                f"The model's {name}s are {kind}{tuple(counts or shape)}, but the env's are {ours}. Check "
                "--env, --atari and --frame-stack."
            )
    _require_layout(data["observation_space"], spaces)
    _require_bounds(data["action_space"], spaces)
    if spaces.masked:
        notice("warning: the env gives action masks, which the run obeys, and which SB3's model did not.")


def _require_layout(theirs: dict[str, Any], spaces: Spaces) -> None:
    """`VecFrameStack` joins frames along their last axis, where a stack here has them one after another."""
    shapes = theirs.get("shape", theirs.get("_shape")) or (), spaces.observation_space.shape or ()
    axes, own = ([size for size in shape if size > 1] for shape in shapes)
    if len(axes) > 1 and axes != own and not spaces.has_images:
        raise InputError(
            f"The model's observations have the shape {tuple(shapes[0])}, and the env's {shapes[1]}, so "
            "their numbers lie in another order. Give --env a function that stacks them as in training."
        )


def _require_bounds(theirs: dict[str, Any], spaces: Spaces) -> None:
    for side, own in zip(("low", "high"), spaces.limits, strict=True):
        written = np.array(re.findall(r"-?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)", str(theirs.get(side, ""))), float)
        if len(written) == len(own) and not np.allclose(
            written.clip(-1e18, 1e18), own.clip(-1e18, 1e18), 1e-3, 1e-6
        ):
            raise InputError(
                f"The model's actions have the {side} bound {written}, and the env's {own}. Add the wrapper "
                'that it was trained with, such as --wrappers "RescaleAction(min_action=-1, max_action=1)".'
            )


def _scaled(network: Network, factor: float) -> Network:
    *hidden, (weight, bias) = network.linear
    return network._replace(linear=[*hidden, Layer(weight * factor, bias * factor)])


def _load(moments: Any, theirs: Moments) -> None:
    assert isinstance(moments, RunningMoments)
    mean, variance = (torch.tensor(np.ravel(side)) for side in theirs[:2])
    state = {"count": torch.tensor(theirs.rows), "mean": mean, "variance": variance}
    moments.load_state_dict(state | {"shift": mean, "scale": variance.rsqrt()})


def _state(config: BaseConfig, **parts: Any) -> RunState:
    state = RunState(config)
    state.track(parts)
    return state
