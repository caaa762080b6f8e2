"""Importing Stable-Baselines3's models. The slow tests train them with SB3 itself."""

import collections
import importlib
import io
import json
import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import collect, last_checkpoint, rows, small_config
from toolkit.experiments.importing import inert, sb3_files

slow = pytest.mark.slow


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_is_read_as_data_and_nothing_in_it_runs(tmp_path, protocol):
    shared = [1, -2.5, "é", None, True, (1, 2, 3, 4), 2**70]
    given = {"a": shared, "b": shared, "trap": Trap(tmp_path / "ran"), "order": collections.OrderedDict(x=1)}
    read = inert.read(io.BytesIO(pickle.dumps(given, protocol)))
    assert read["a"] == shared
    assert (read["a"] is read["b"], read["trap"].name, read["order"].items) == (True, "open", {"x": 1})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_come_back_equal(protocol):
    for array in (np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.float32([1.5]), np.float64(3), 2):
        read = sb3_files._array(inert.read(io.BytesIO(pickle.dumps(array, protocol))))
        assert read.tolist() == np.asarray(array).tolist()


def as_saved(tensors, **options):
    torch.save(tensors, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_come_back_equal_from_both_of_torchs_formats(is_zip):
    whole = torch.arange(12.0).view(3, 4)
    tensors = {"turned": whole.T, "part": whole[1:, 2], "weight": torch.nn.Parameter(torch.ones(()))}
    torch.testing.assert_close(
        sb3_files._tensors(as_saved(tensors, _use_new_zipfile_serialization=is_zip)), tensors
    )


def by_hand(file, weights=None, **changes):
    """A DQN for CartPole that pushes the way that the pole turns."""
    space = {":type:": "<class 'gym.spaces.box.Box'>", ":serialized:": "never read", "shape": [4]}
    data = {"policy_class": {"__module__": "stable_baselines3.dqn.policies"}, "observation_space": space}
    data |= {"action_space": {":type:": "<class 'gym.spaces.discrete.Discrete'>", "n": "2"}, "gamma": 0.9}
    own = {
        "q_net.q_net.0.weight": torch.tensor([[0, 0, -1, -1.0], [0, 0, 1, 1]]),
        "q_net.q_net.0.bias": torch.zeros(2),
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", json.dumps(data | changes))
        archive.writestr("policy.pth", as_saved(own | (weights or {})))
    return file


def test_a_model_evaluates_exports_and_trains_on(cli, tmp_path):
    by_hand(tmp_path / "model.zip")
    assert cli("import model.zip --env CartPole-v1 --out run")[0] == 0
    assert json.loads(cli("eval run --json --episodes 3")[1])["return_mean"] > 400
    assert cli("export run --to policy.pt2")[0] == cli("resume run --frames 1100 --eval-episodes 1")[0] == 0
    assert last_checkpoint(tmp_path / "run")["config"]["gamma"] == 0.9
    assert rows(tmp_path / "run")[0]["episode_return"] > 200  # the model plays the warm-up


def test_a_dqn_keeps_its_clipping_and_gets_a_copy_as_its_target(cli, tmp_path):
    by_hand(tmp_path / "model.zip", max_grad_norm=0.5, _last_original_obs={})
    assert cli("import model.zip --env CartPole-v1 --statistics none --out run")[0] == 0
    stored = last_checkpoint(tmp_path / "run")
    [target] = (
        v for k, v in stored["tracked"]["loss"].items() if k.startswith("target") and k.endswith("weight")
    )
    assert (stored["config"]["max_grad_norm"], target.tolist()) == (0.5, [[0, 0, -1, -1], [0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "", "Give it with --env"),
        ({}, "--env Acrobot-v1", "observations are Box(4,)"),
        ({}, "--env CartPole-v1 --statistics model.zip", "not what VecNormalize.save writes"),
        ({"policy_class": {"__module__": "sb3_contrib.qrdqn.policies"}}, None, "sb3_contrib.qrdqn"),
        ({"policy_kwargs": {"activation_fn": "<class 'torch.nn.modules.activation.GELU'>"}}, None, "GELU"),
        ({"policy_kwargs": {"features_extractor_class": "<class 'mine.Lidar'>"}}, None, "Lidar"),
        ({"observation_space": {":type:": "<class 'gym.spaces.dict.Dict'>"}}, None, "A Dict observation"),
        ({"weights": {"q_net.norm.weight": torch.ones(2)}}, None, "q_net.norm.weight cannot"),
        ({"weights": {"q_net.q_net.0.bias": torch.ones(3)}}, None, "do not fit"),
        ({"policy_class": 7}, None, "do not fit"),
        ({"_last_original_obs": {}}, None, "--statistics none"),
        ({"observation_space": {":type:": "Box", "shape": [2, 2]}}, None, "another order"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(cli, tmp_path, changes, flags, message):
    by_hand(tmp_path / "model.zip", **changes)
    status, _, errors = cli(f"import model.zip {'--env CartPole-v1' if flags is None else flags} --out run")
    assert (status, message in errors, (tmp_path / "run").exists()) == (2, True, False), errors


def test_code_in_its_weights_never_runs(cli, tmp_path):
    by_hand(tmp_path / "model.zip", {"trap": Trap(tmp_path / "ran")})
    assert cli("import model.zip --env CartPole-v1 --out run")[0] == 2
    assert not (tmp_path / "ran").exists()


class Noise(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        self.left = 5
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), 3.0 + np.sum(action), not self.left, False, {}


VECTOR, IMAGE = Box(2, 9, (3,)), Box(0, 255, (64, 64, 3), np.uint8)
CHOICE, VALUES = Discrete(3), Box(np.float32([5, -2]), np.float32([35, 2]))
UNEVEN = {"net_arch": {"pi": [8, 5], "vf": [6, 7], "qf": [6, 7]}}
CASES = [
    ("PPO", VECTOR, CHOICE, {}, True),
    ("PPO", VECTOR, VALUES, {"policy_kwargs": UNEVEN | {"activation_fn": torch.nn.ELU}}, False),
    ("PPO", IMAGE, CHOICE, {}, False),
    ("A2C", Discrete(4), gymnasium.spaces.MultiDiscrete([2, 3]), {}, False),
    ("A2C", VECTOR, Box(-1, 1, (2,)), {"use_sde": True}, True),
    ("SAC", VECTOR, VALUES, {"policy_kwargs": UNEVEN}, True),
    ("SAC", VECTOR, VALUES, {"use_sde": True, "ent_coef": 0.1, "policy_kwargs": {"clip_mean": 0.05}}, False),
    ("SAC", IMAGE, VALUES, {"policy_kwargs": {"net_arch": [8]}}, False),
    ("TD3", VECTOR, VALUES, {}, False),
    ("TD3", IMAGE, VALUES, {"policy_kwargs": {"net_arch": [8]}}, False),
    ("DDPG", VECTOR, VALUES, {}, False),
    ("DQN", VECTOR, CHOICE, {}, True),
    ("DQN", IMAGE, CHOICE, {}, False),
]


def trained(folder, name, make, options, is_normalised):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([make])) if is_normalised else DummyVecEnv([make])
    own = {"PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 1}, "A2C": {}}
    own = own.get(name, {"learning_starts": 8, "batch_size": 4, "buffer_size": 100, "learning_rate": 1e-4})
    model = getattr(sb3, name)(
        "CnnPolicy" if envs.observation_space == IMAGE else "MlpPolicy",
        envs,
        seed=0,
        device="cpu",
        **own | options,
    )
    model.learn(16).save(folder / "model.zip")
    if is_normalised:
        envs.save(folder / "vecnormalize.pkl")
    return model, envs


@slow
@pytest.mark.parametrize("case", CASES, ids=[f"{case[0]}-{index}" for index, case in enumerate(CASES)])
def test_it_takes_the_actions_and_has_the_values_that_sb3_has(tmp_path, capsys, case):
    name, observations, actions, options, is_normalised = case

    def make():
        return Noise(observations, actions)

    model, envs = trained(tmp_path, name, make, options, is_normalised)
    statistics = tmp_path / "vecnormalize.pkl" if is_normalised else "none"
    run = toolkit.import_checkpoint(tmp_path / "model.zip", tmp_path / "run", env=make, statistics=statistics)
    assert "VecNormalize" not in capsys.readouterr().err
    policy, seen = toolkit.load_policy(run), np.array([observations.sample() for _ in range(20)])
    shown = envs.normalize_obs(seen) if is_normalised else seen
    np.testing.assert_allclose(policy.act_batch(seen), model.predict(shown, deterministic=True)[0], atol=1e-4)
    unit = np.sqrt(envs.ret_rms.var + 1e-8) if is_normalised else 1
    inputs, values = model.policy.obs_to_tensor(shown)[0], []
    recipe = importlib.import_module("toolkit.recipes." + name.lower().replace("ddpg", "td3"))
    config = recipe.Config(env=make, out=run, resume=True, frames=1, eval_episodes=1)
    if name in ("PPO", "A2C", "DQN"):
        theirs = model.q_net(inputs).amax(1) if name == "DQN" else model.policy.predict_values(inputs)
        values = [policy.value(one) for one in seen]
    else:
        taken = np.array([actions.sample() for _ in seen])
        theirs = model.critic(inputs, torch.tensor(model.policy.scale_action(taken)))[-1]
        loss = recipe.make_loss(policy._agent, config)
        loss.make_value_estimator(gamma=0.9)
        loss.load_state_dict(last_checkpoint(run)["tracked"]["loss"])
        with loss.qvalue_network_params[1].to_module(loss.qvalue_network):
            values = loss.qvalue_network(observation=torch.tensor(shown), action=torch.tensor(taken)).detach()
    np.testing.assert_allclose(np.ravel(values), unit * theirs.detach().flatten(), atol=1e-4 * unit)
    assert recipe.train(config).status == "finished"


@slow
def test_missing_statistics_and_uneven_depths_are_named(tmp_path):
    def make():
        return Noise(VECTOR, CHOICE)

    trained(tmp_path, "PPO", make, {}, True)
    with pytest.raises(toolkit.InputError, match="was trained with VecNormalize"):
        toolkit.import_checkpoint(tmp_path / "model.zip", tmp_path / "a", env=make)
    trained(tmp_path, "PPO", make, {"policy_kwargs": {"net_arch": {"pi": [4], "vf": [4, 4]}}}, False)
    with pytest.raises(toolkit.InputError, match="net_arch cannot be carried over"):
        toolkit.import_checkpoint(tmp_path / "model.zip", tmp_path / "b", env=make)


@slow
def test_sacs_settings_are_carried_over_also_as_its_first_versions_wrote_them(tmp_path):
    def imported(name, **changes):
        with (
            zipfile.ZipFile(tmp_path / "model.zip") as old,
            zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as new,
        ):
            new.writestr("data", json.dumps(json.loads(old.read("data")) | changes))
            new.writestr("policy.pth", old.read("policy.pth"))
        run = toolkit.import_checkpoint(
            tmp_path / f"{name}.zip", tmp_path / name, env=make, statistics="none"
        )
        config = last_checkpoint(run)["config"]
        return [config[key] for key in ("target_entropy", "tau", "temperature", "learn_temperature")]

    def make():
        return Noise(VECTOR, VALUES)

    trained(tmp_path, "SAC", make, {"target_entropy": -7.0, "tau": 0.75, "target_update_interval": 2}, False)
    assert imported("new") == [-3.5, 0.5, 1, True]
    assert imported("old", target_entropy="auto", ent_coef="auto_0.1") == [-1, 0.5, 0.1, True]


@slow
@pytest.mark.parametrize(
    ("observations", "theirs", "message"),
    [(VECTOR, Box(-1, 1, (2,)), "low bound"), (Box(0, 2, (3, 3, 2), np.uint8), VALUES, "An MlpPolicy on")],
)
def test_a_model_that_would_act_otherwise_is_refused(observations, theirs, message, tmp_path):
    trained(tmp_path, "PPO", lambda: Noise(observations, theirs), {}, False)
    with pytest.raises(toolkit.InputError, match=message):
        toolkit.import_checkpoint(
            tmp_path / "model.zip", tmp_path / "run", env=lambda: Noise(observations, VALUES)
        )


@slow
def test_statistics_from_before_the_stack_apply_to_each_frame(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    def make():
        return Noise(VECTOR, Box(-1, 1, (2,)))

    model = sb3.PPO(
        "MlpPolicy", VecFrameStack(envs := VecNormalize(DummyVecEnv([make])), 2), n_steps=64
    ).learn(64)
    model.save(tmp_path / "model.zip")
    envs.save(file := tmp_path / "statistics.pkl")
    run = toolkit.import_checkpoint(
        tmp_path / "model.zip", tmp_path / "run", env=make, frame_stack=2, statistics=file
    )
    seen = np.array([VECTOR.sample(), VECTOR.sample()])
    expected = model.predict(envs.normalize_obs(seen).ravel(), deterministic=True)[0]
    np.testing.assert_allclose(toolkit.load_policy(run).act(seen), expected, atol=1e-5)


@slow
def test_masks_pass_through_sb3s_wrappers():
    pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecMonitor

    _, [collected] = collect(small_config(env=lambda num_envs: VecMonitor(make_vec_env("Taxi-v4", num_envs))))
    assert not collected.batch["action_mask"].all()
