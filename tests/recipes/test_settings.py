"""Each setting of each recipe has an effect, or is said to have none. TorchRL's losses accept any keyword."""

import functools
import importlib
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from tests.envs.test_as_written import Grid, Thermostat
from tests.helpers import last_checkpoint, random_decisions, rows, summary
from tests.tiny_envs import Costly, Counter, Line
from tests.tiny_games import in_turns
from tests.tiny_teams import twice
from toolkit import InputError
from toolkit.cli.recipes import recipe_sources
from toolkit.config.fields import flag, settings_of

TINY = {"preset": "none", "env": "Pendulum-v1", "max_episode_steps": 6, "frames": 48, "envs": 2, "lr": 0.05}
TINY |= {"hidden": (4,), "eval_episodes": 1, "device": "cpu", "log_every": 0}
OFF_POLICY = {"steps": 8, "minibatch": 8, "replay_ratio": 2, "warm_up": 16, "replay_size": 100}
PLAIN = {"n_step": 1, "lr_schedule": "constant"}
BASES = {
    "ppo": {"steps": 8, "minibatch": 8, "epochs": 2, "collector": "inline"},
    "mappo": {"steps": 8, "minibatch": 8, "epochs": 2, "collector": "inline"},
    "ppo_lagrangian": {"steps": 8, "minibatch": 8, "epochs": 2, "collector": "inline", "cost_limit": 1},
    "selfplay": {"steps": 8, "minibatch": 8, "epochs": 2, "collector": "inline", "pool_every": 1}
    | {"eval_every": 0, "save_every": 0, "max_episode_steps": 12},
    "a2c": {"steps": 8, "ranks": 1, "core": "mlp"},
    "a3c": {"steps": 8, "workers": 1, "log_every": 48},  # one worker that never pauses repeats
    "reinforce": {"ranks": 1},
    "threaded_ac": {"steps": 8, "minibatch": 16, "collector": "inline"},
    "bc": {"steps": 8, "minibatch": 8, "normalize": True},
    "iql": {"steps": 8, "minibatch": 8, "layer_norm": False} | PLAIN,
    "sac": OFF_POLICY,
    "csac": OFF_POLICY
    | {
        "replay_ratio": 4,
        "critic_hidden": (4,),
    }
    | PLAIN,
    "td3": OFF_POLICY | {"replay_ratio": 4},
    "dqn": OFF_POLICY
    | {"env": "CartPole-v1", "target_every": 32, "epsilon_frames": 16, "frames": 64}
    | PLAIN,
}


class TwoActions(Counter):
    def __init__(self):
        super().__init__(length=5, actions=Box(-1, 1, (2,)))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0] - action[1] ** 2), *rest


class TwoKeys(TwoActions):
    observation_space = Dict(a=Counter.observation_space, b=Counter.observation_space)

    def reset(self, **options):
        shown, info = super().reset(**options)
        return {"a": shown, "b": shown + 1}, info

    def step(self, action):
        shown, *rest = super().step(action)
        return {"a": shown, "b": shown + 1}, *rest


class Lamp(TwoActions):
    observation_space = Box(0, 255, (3, 3, 1), np.uint8)

    def reset(self, **options):
        return np.zeros((3, 3, 1), np.uint8), super().reset(**options)[1]

    def step(self, action):
        _, *rest = super().step(action)
        return np.full((3, 3, 1), 9 * self.count, np.uint8), *rest


def linear_encoder(space):
    return torch.nn.Linear(space.shape[0], 3)


class Linear(torch.nn.Linear):
    def __init__(self, space, outputs):
        super().__init__(space.shape[0], outputs + 1)

    def forward(self, observation):
        return tuple(super().forward(observation).split([self.out_features - 1, 1], -1))


RECURRENT = {"core": "gru", "core_size": 4, "sequence": 4}
NAVIGATION = {"env": "toolkit/Navigation-v0", "network": "siamese", "hidden": (2, 2, 2), "normalize": False}
# Each setting's other value, and what else has to be set for it to matter. The weights must then differ.
LEARNING = {
    "env": ("MountainCarContinuous-v0", {}),
    "env_kwargs": ({"g": 1.0}, {}),
    "wrappers": (["ClipReward(min_reward=-1, max_reward=0)"], {}),
    "frame_stack": (2, {}),
    "ignore_keys": (["b"], {"env": TwoKeys}),
    "max_episode_steps": (3, {}),
    "frames": (80, {}),
    "stop_at": (-1e6, {"log_every": 16, "max_episode_steps": 2, "frames": 96}),
    "seed": (2, {}),
    "envs": (3, {}),
    "steps": (4, {}),
    "gamma": (0.1, {}),
    "lr": (0.01, {}),
    "network": (Linear, {}),
    "encoder": (linear_encoder, {}),
    "critic_keys": (["b"], {"env": TwoKeys}),
    "scene_heads": (False, NAVIGATION),
    "targets": (["room_01:3"], NAVIGATION),
    "hidden": ((3,), {}),
    "activation": (("elu",), {}),
    "core": ("lstm", RECURRENT),
    "core_size": (3, RECURRENT),
    "core_layers": (2, RECURRENT),
    "head_hidden": ((3,), {}),
    "shared_std": (True, {"env": TwoActions}),
    "squash_mean": (True, {}),
    "log_std_scale": (0.1, {}),
    "log_std": (-1, {}),
    "scale_actions": (False, {"env": Thermostat}),
    "scale_near_bounds": (False, {}),
    "critic_gain": (3, {}),
    "normalize_eps": (1.0, {}),
    "scale_images": (False, {"env": Grid}),
    "normalize": (False, {}),
    "normalize_images": (True, {"env": Grid}),
    "normalize_rewards": (False, {}),
    "reward_clip": (0.5, {"normalize": False}),
    "reward_scale": (0.01, {}),
    "optimizer": ("adagrad", {}),
    "lr_schedule": ("linear", {"lr_schedule": "constant"}),
    "optimizer_eps": (1.0, {}),
    "rmsprop_alpha": (0.5, {"optimizer": "rmsprop"}),
    "max_grad_norm": (1e-3, {"optimizer": "sgd"}),
    "precision": ("bf16", {}),
    "entropy": (0.5, {}),
    "ranks": (2, {}),
    "collector": ("async", {}),
    "minibatch": (4, {}),
    "epochs": (3, {}),
    "averaged": (0.9, {}),
    "clip": (0.01, {}),
    "clip_schedule": ("linear", {"clip": 0.05}),
    "gae_lambda": (0.1, {}),
    "lag_correction": (False, {"collector": "async", "workers": 1}),
    "value_weight": (5, {"optimizer": "sgd"}),
    "target_kl": (1e-9, {}),
    "burn_in": (1, {}),
    "sequence": (2, RECURRENT),
    "returns": ("monte-carlo", {}),
    "standardize_returns": (True, {"returns": "monte-carlo"}),
    "value_loss": ("smooth-l1", {"optimizer": "sgd"}),
    "reduction": ("sum", {"optimizer": "sgd", "max_grad_norm": 0, "lr": 1e-3}),
    "replay_size": (16, {}),
    "replay_ratio": (4, {}),
    "warm_up": (32, {}),
    "tau": (0.9, {}),
    "temperature": (1.0, {}),
    "critic_hidden": ((3,), {}),
    "atoms": (5, {}),
    "target_entropy": (5, {}),
    "entropy_share": (1, {"env": "CartPole-v1"}),
    "learn_temperature": (False, {}),
    "layer_norm": (True, {}),
    "noise_steps": (9, {}),
    "quantiles": (4, {}),
    "drop": (0, {"quantiles": 4, "gamma": 0.5}),
    "n_step": (3, {}),
    "priority": (1, {}),
    "hindsight": (1, {"env": Line, "env_kwargs": {"continuous": True}}),
    "policy_delay": (1, {}),
    "noise": (0.5, {}),
    "target_noise": (1, {}),
    "target_noise_clip": (0, {}),
    "double": (False, {"target_every": 999, "lr": 0.5}),
    "duelling": (False, {}),
    "target_every": (16, {}),
    "epsilon": (1, {}),
    "epsilon_frames": (999, {}),
    "lr_end": (0.04, {}),
    "random_start": (False, {}),
    "mean_clip": (0.01, {}),
    "validation": (0.5, {}),
    "entropy_scales": ((1, 50), {"compile": "on"}),
    "cost": ("wear", {}),
    "cost_limit": (99, {}),
    **dict.fromkeys(("gain_p", "gain_i"), (9, {})),
    "margin": (1, {}),
    "gain_d": (9, {"frames": 320, "cost_limit": 0, "seed": 2}),
    "expectile": (0.95, {}),
    "greed": (0, {}),
    "share": (False, {}),
    "past_games": (1, {}),
    "barrier": (9, {}),
    "step_weight": (50, {}),
    "magnet": (9, {"pool_every": 9}),
    "pool": (1, {"frames": 80}),
    "pool_every": (9, {"pool": 1}),
    "critic": ("local", {}),
    "core_burn_in": (0, RECURRENT),
}
WIDE = {"hidden": (96, 96), "minibatch": 96, "replay_ratio": 12, "compile": "on", "precision": "float32"}
FOR_REPLAY = {
    "replay_size": (32, {"frames": 80}),
    "precision": ("bfloat16", WIDE),
    "replay_ratio": (7, {}),
    "burn_in": (2, {}),
    "reward_clip": (0.5, {"normalize_rewards": False}),
    "lr_schedule": ("linear", {}),
    "core_burn_in": (0, RECURRENT | {"frames": 80}),
    "critic_keys": (["b"], {"env": TwoKeys}),
    "targets": (["room_01:3"], {"env": "toolkit/Navigation-v0"}),
}
# Where a recipe needs other values than those.
OWN = {
    "bc": {
        "activation": (("elu",), {}),
        "squash_mean": (False, {}),
        "log_std": (0, {"optimizer": "sgd", "max_grad_norm": 0, "lr": 1e-3}),
        "lr_schedule": ("constant", {}),
        "entropy": (0.5, {"env": "CartPole-v1"}),
        "stop_at": (-1e6, {"eval_every": 16}),
    },
    "iql": FOR_REPLAY | {"stop_at": (-1e6, {"eval_every": 16})},
    "selfplay": {"stop_at": (-1e6, {"eval_every": 16})},
    "ppo_lagrangian": {"stop_at": (-1e6, LEARNING["stop_at"][1] | {"cost_limit": 99})},
    "threaded_ac": {"collector": ("async", {})},
    "mappo": {"network": (Linear, {"critic": "local"}), "lr_schedule": ("constant", {})},
    "a3c": {"normalize_images": (True, {"env": "toolkit/Catch-v0", "lr": 1e-4})},
    "sac": FOR_REPLAY,
    "csac": FOR_REPLAY | {"layer_norm": (False, {}), "reward_clip": (0.5, {})},
    "td3": FOR_REPLAY | {"normalize_images": (True, {"env": Lamp})},
    "dqn": FOR_REPLAY
    | {
        "env": ("Acrobot-v1", {}),
        "layer_norm": (False, {}),
        "normalize_images": (True, {"env": "toolkit/Catch-v0"}),
        "env_kwargs": ({"sutton_barto_reward": True}, {}),
        "ignore_keys": (["desired_goal"], {"env": Line}),
        "hindsight": (1, {"env": Line}),
    },
}
# These leave the weights as they are, and must change what the run folder holds.
RECORDING = {
    "log_every": (32, {}),
    "eval_every": (16, {"log_every": 16}),
    "save_every": (16, {"log_every": 16}),
    "eval_episodes": (3, {}),
    "eval_sample": (True, {}),
    "eval_max_episode_steps": (2, {}),
}
# No recipe reads these: the toolkit does, alike for all. Each is set by a test in the file that is named.
SHARED = {
    "envs/test_plain.py": "reset_kwargs actions",
    "envs/test_atari.py": "atari vectorized",
    "envs/test_shrinking.py": "frame_size",
    "collect/test_info_keys.py": "info_keys",
    "envs/test_pool.py": "env_backend",
    "recipes/test_a3c.py": "scenes shared_optimizer",
    "models/test_custom.py": "init_from trust_code",
    "run/test_exact_resume.py": "worker_restarts env_timeout resume out",
    "run/test_loggers.py": "logger",
    "run/test_machine_limits.py": "threads pin_cpus workers",
    "learn/test_fast_paths.py": "compile cuda_graphs pin_memory device",
    "config/test_config.py": "preset",
    "learn/test_replay.py": "replay_dir",
    "recipes/test_bc.py": "data lends_network",
    "games/test_selfplay.py": "information",
    "logs/test_reading.py": "columns",
    "run/test_figures.py": "info_sum best_by",
    "run/test_steering.py": "stop_on time_limit eval_env eval_env_kwargs",
}
NOT_APPLICABLE = {
    ("reinforce", "critic_keys"),  # refused
    ("reinforce", "collector"),  # none of its collectors acts ahead, so all learn the same
    # The env only evaluates a clone, which learns from no reward, has no critic, and keeps its noise fixed.
    *(("bc", name) for name in ("env_kwargs", "wrappers", "max_episode_steps", "targets", "critic_keys")),
    *(("bc", name) for name in ("shared_std", "log_std_scale", "scale_near_bounds")),
    *(("ppo_lagrangian", name) for name in ("network", "scene_heads", "targets")),  # towers alone
    *(("iql", name) for name in ("env_kwargs", "wrappers", "max_episode_steps", "targets", "validation")),
    ("dqn", "critic_keys"),  # refused
    ("csac", "normalize_rewards"),  # refused
    ("td3", "targets"),  # the navigation task's actions are discrete
    *itertools.product(
        ("mappo", "selfplay"), ("wrappers", "frame_stack", "scene_heads", "targets")
    ),  # refused
    ("selfplay", "eval_sample"),  # it samples
}


def recipe_module(name):
    return importlib.import_module(f"toolkit.recipes.{name}")


def is_slow(recipe, name):
    starts_processes = name in ("ranks", "collector") and recipe != "ppo"
    return starts_processes or (
        recipe in ("a3c", "mappo", "ppo_lagrangian", "selfplay") and name in SHARED_WITH_PPO
    )


def cases(table):
    return [
        pytest.param(recipe, name, marks=[pytest.mark.slow] * is_slow(recipe, name))
        for recipe in recipe_sources()
        for name, declared in settings_of(recipe_module(recipe).Config).items()
        if name in table and not declared.is_hidden and (recipe, name) not in NOT_APPLICABLE
    ]


SHARED_WITH_PPO = {
    name for name, own in settings_of(recipe_module("ppo").Config).items() if own.group != "Algorithm"
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    @functools.cache
    def folder(recipe, described):
        return tmp_path_factory.mktemp(recipe)

    def run(recipe, settings):
        module, out = recipe_module(recipe), folder(recipe, repr(settings))
        if not any(out.iterdir()):
            settings = TINY | BASES[recipe] | settings
            settings |= {"env": twice(settings["env"])} if recipe == "mappo" else {}
            settings |= {"env": in_turns(settings["env"])} if recipe == "selfplay" else {}
            settings["wrappers"] = [*settings.get("wrappers", ()), *[Costly] * ("cost_limit" in settings)]
            known = {name: value for name, value in settings.items() if name in settings_of(module.Config)}
            known |= (
                {"data": random_decisions(known, out.with_suffix(".npz"))} if recipe in ("bc", "iql") else {}
            )
            module.train(module.Config(**known, out=out))
        return out

    return run


def trained_weights(folder):
    state = last_checkpoint(folder)["model_state_dict"]
    return [tensor.tolist() for name, tensor in state.items() if "moments" not in name]


@pytest.mark.parametrize("recipe", recipe_sources())
def test_the_runs_that_are_compared_repeat(train, recipe):
    assert trained_weights(train(recipe, {})) == trained_weights(train(recipe, {"seed": 1}))


@pytest.mark.slow
def test_reinforce_learns_the_same_from_workers(train):
    folders = [train("reinforce", own) for own in ({}, {"collector": "sync", "workers": 2})]
    torch.testing.assert_close(*map(trained_weights, folders), atol=1e-4, rtol=1e-4)


def check_at_a_pause(train, name, value, others):
    def resumed(settings):
        first = train("a3c", settings | {"eval_every": 1})
        a3c = recipe_module("a3c")
        out = shutil.copytree(first, first.with_name(f"{first.name}-{name}"))
        a3c.train(a3c.Config(out=out, resume=True, frames=96, env=(TINY | settings)["env"]))
        return trained_weights(out)

    assert resumed(others | {name: value}) != resumed(others)


@pytest.mark.parametrize(("recipe", "name"), cases(LEARNING))
def test_a_setting_changes_what_is_learnt(train, recipe, name):
    value, others = (LEARNING | OWN.get(recipe, {}))[name]
    if recipe == "a3c" and name in (
        "stop_at",
        "normalize",
        "normalize_eps",
        "normalize_rewards",
        "normalize_images",
    ):
        # These act only when the workers pause, which they do when the first part of a resumed run ends.
        needed = {"normalize_images": others, "stop_at": {"max_episode_steps": 1}}
        return check_at_a_pause(train, name, value, needed.get(name, {}))
    assert trained_weights(train(recipe, others | {name: value})) != trained_weights(train(recipe, others))


@pytest.mark.parametrize(("recipe", "name"), cases(RECORDING))
def test_a_setting_changes_what_is_recorded(train, recipe, name):
    def record(folder):
        kept = [len(list(folder.glob("checkpoints/*"))), len(rows(folder)), summary(folder)["evaluation"]]
        return [*kept, sum("eval_return" in row for row in rows(folder))]

    value, others = RECORDING[name]
    if recipe == "a3c":  # its pauses come by the clock, so it needs long enough to make some
        others, value = others | {"frames": 4000}, 500 if name.endswith("every") else value
        if not name.endswith("every"):
            others |= {"frames": 48, "lr": 1e-3}
    assert record(train(recipe, others | {name: value})) != record(train(recipe, others))


@pytest.mark.parametrize("recipe", recipe_sources())
def test_no_setting_is_left_without_a_test(recipe):
    tested = {*LEARNING, *RECORDING}
    for file, names in SHARED.items():
        text = (Path(__file__).parent.parent / file).read_text()
        tested |= {name for name in names.split() if re.search(rf"\b{name}\b|{flag(name)}", text)}
    assert sorted(settings_of(recipe_module(recipe).Config).keys() - tested) == []


SHARED_FLAGS = (
    "ranks collector core encoder activation critic_keys normalize normalize_images normalize_rewards scenes "
    "optimizer lr_schedule reward_clip layer_norm burn_in precision info_keys frame_size"
)


@pytest.mark.parametrize("name", SHARED_FLAGS.split())
@pytest.mark.parametrize("recipe", recipe_sources())
def test_a_shared_flag_is_in_every_recipe_or_is_refused_with_a_reason(cli, recipe, name):
    """The tests above show that each flag which a recipe has also works there."""
    config = recipe_module(recipe).Config
    if name not in settings_of(config):
        status, _, errors = cli(f"train {recipe} {flag(name)} 1")
        assert (status, errors) == (
            2,
            f"error: This recipe has no {flag(name)}, because {config.without[name]}.\n",
        )


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        ("dqn", {"critic_keys": ["b"]}, "acts with its critic"),
        ("csac", {"normalize_rewards": False}, "fixed range"),
        ("reinforce", {"critic_keys": ["b"], "env": TwoKeys}, "needs a recipe with a critic"),
        ("bc", {"critic_keys": ["b"], "env": TwoKeys}, "needs a recipe with a critic"),
        ("reinforce", {"collector": "async"}, "cannot play whole episodes with the newest weights"),
        ("mappo", {"frame_stack": 2}, "has several agents"),
        ("a3c", {"ranks": 2}, "each of its --workers both collects and learns"),
        ("sac", RECURRENT | {"n_step": 5}, "needs a --sequence of at least"),
        ("sac", RECURRENT | {"sequence": 3}, "must divide --minibatch"),
        ("sac", RECURRENT | {"hindsight": 0.5}, "changes the goals that a core has seen"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_before_training(train, recipe, settings, reason):
    with pytest.raises(InputError, match=reason):
        train(recipe, settings) if recipe != "a3c" else recipe_module(recipe).Config(**settings)


def test_mappo_has_every_setting_of_ppo():
    assert (
        not settings_of(recipe_module("ppo").Config).keys()
        - settings_of(recipe_module("mappo").Config).keys()
    )


@pytest.mark.parametrize("recipe", ["sac", "csac", "td3", "dqn"])
def test_bfloat16_also_works_where_the_cpus_kernels_do_not_run(train, recipe):
    exact, rounded = (
        trained_weights(train(recipe, {"precision": name, "lr": 1e-3})) for name in ("float32", "bf16")
    )
    assert exact != rounded
    torch.testing.assert_close(rounded, exact, atol=0.02, rtol=0)


def test_ppo_standardises_its_advantages(train):
    """With one update on the whole batch, the ratio is 1 and the policy's loss is minus their mean."""
    first = rows(train("ppo", {"epochs": 1, "minibatch": 16, "normalize": False}))[0]
    assert first["loss_policy"] == pytest.approx(0, abs=1e-5)
    assert first["loss_value"] > 1


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        ("ppo", {"env": "CartPole-v1", "log_std": -1}, "--log-std has no effect, because the env has no Box"),
        ("ppo", {"sequence": 2}, "--sequence has no effect, because --core is mlp"),
        ("ppo", {"workers": 2}, "--workers has no effect, because --collector inline has no workers"),
        ("ppo", {"rmsprop_alpha": 0.5}, "--rmsprop-alpha has no effect"),
        ("sac", {"cuda_graphs": True}, "--cuda-graphs has no effect, because the run is on the CPU"),
        ("dqn", {"eval_sample": True}, "--eval-sample has no effect"),
        ("td3", {"eval_sample": True}, "--eval-sample has no effect"),
        ("reinforce", {"steps": 5}, "--steps has no effect"),
        ("a2c", {"returns": "monte-carlo", "gae_lambda": 0.5, "steps": 16}, "--gae-lambda has no effect"),
    ],
)
def test_a_setting_with_no_effect_is_named_once(train, capsys, recipe, settings, reason):
    train(recipe, settings | {"seed": 7})
    [warning] = re.findall("warning: .*", capsys.readouterr().err)
    assert reason in warning


def test_help_shows_groups_and_a_new_recipe_has_only_its_own(cli):
    ppo, sac = (cli(f"train {recipe} --help")[1] for recipe in ("ppo", "sac"))
    assert re.search(r"(?s)Algorithm:.*--clip .*Env:.*Network:.*--hidden.*Navigation:.*--scenes", ppo)
    assert re.search(r"(?s)Algorithm:.*--tau.*Replay:.*--warm-up", sac)
    assert not re.search("--log-std|--head-hidden", sac)
    assert "--gamma" not in cli("train bc --help")[1]
