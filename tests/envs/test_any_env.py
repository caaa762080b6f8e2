import importlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from torchrl.envs import GymEnv, PendulumEnv

import toolkit
from tests.helpers import collect, make_model, rows, small_config
from tests.tiny_envs import Counter, Everything, Match
from toolkit import InputError
from toolkit.envs import EnvSource
from toolkit.models import ActorCritic, Policy
from toolkit.models.architecture import Architecture
from toolkit.recipes import ppo
from toolkit.spaces import Spaces
from toolkit.store.checkpoint import load_tensors

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
array_shapes = st.sampled_from([(1,), (3,), (2, 2)])
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, array_shapes),
    array_shapes.map(lambda shape: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, -1))),
    st.builds(spaces.Box, st.just(0), st.just(2), shapes, st.sampled_from([np.float16, np.float64, np.int8])),
    st.builds(spaces.Box, st.sampled_from([-np.inf, -1]), st.just(np.inf), shapes),
)
images = st.sampled_from([(3, 8, 9), (9, 8, 3), (16, 17), (2, 5, 5, 3)]).map(
    lambda s: spaces.Box(0, 255, s, np.uint8)
)


def nested(leaf):
    def containers(children):
        named = st.dictionaries(st.sampled_from(["a", "b.c", "é"]), children, min_size=1)
        return named.map(spaces.Dict) | st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaf, containers, max_leaves=5)


@given(nested(leaves | images), nested(leaves), st.sampled_from(["mlp", "gru"]))
def test_any_space_gives_legal_actions_that_survive_saving(tmp_path_factory, observations, actions, core):
    model = ActorCritic(Spaces(observations, actions), Architecture(hidden=(4,), core=core, log_std=1.0))
    file = tmp_path_factory.getbasetemp() / "model.pt"
    torch.save([model.describe(), model.state_dict()], file)
    description, weights = load_tensors(file)
    loaded = ActorCritic.from_description(description)
    loaded.load_state_dict(weights)
    before, after = Policy(model, seed=0), Policy(loaded, seed=0)
    observations.seed(0)
    for sample in (True, False, True):
        observation = observations.sample()
        action = before.act(observation, sample=sample)
        assert actions.contains(action)
        np.testing.assert_equal(after.act(observation, sample=sample), action)


class Masked(Counter):
    """Allows only option 1 of the first choice and option 3 of the second, and nothing at step `stuck`."""

    def __init__(self, sizes=(5, 5), source="info", stuck=3):
        super().__init__(actions=spaces.MultiDiscrete(sizes))
        self.sizes, self.source, self.stuck = sizes, source, stuck
        if source == "key":
            self.observation_space = spaces.Dict(
                x=self.observation_space, action_mask=spaces.MultiBinary(sum(sizes))
            )
        if source == "method":
            self.action_masks = lambda: np.concatenate(self.mask()).tolist()

    def mask(self):
        return tuple(
            (np.arange(n) == i) & (self.count != self.stuck) for n, i in zip(self.sizes, (1, 3), strict=True)
        )

    def dress(self, observation):
        keyed = {"x": observation, "action_mask": np.concatenate(self.mask())}
        return keyed if self.source == "key" else observation, {
            "action_mask": self.mask()
        } if self.source == "info" else {}

    def reset(self, **options):
        return self.dress(super().reset(**options)[0])

    def step(self, action):
        observation, *outcome, _ = super().step(action)
        observation, info = self.dress(observation)
        return observation, *outcome, info


@pytest.mark.parametrize("source", ["info", "key", "method"])
@pytest.mark.parametrize("sizes", [(5, 5), (5, 4)])
def test_masks_from_each_source_bind_actions_and_densities(sizes, source):
    model, [collected] = collect(small_config(env=Masked, env_kwargs={"sizes": sizes, "source": source}))
    assert (collected.batch["action"] == torch.tensor([1, 3])).all()
    assert not collected.batch["action_log_prob"].any()
    assert not model.actor.get_dist(collected.batch).entropy().any()


def test_a_mask_that_allows_nothing_names_the_env_and_the_step():
    with pytest.raises(RuntimeError, match="Env 0 gave a mask that allows no action at step 2"):
        collect(small_config(env=Masked, env_kwargs={"stuck": 2}))


def test_an_unreadable_key_is_named_with_the_flag_that_leaves_it_out():
    with pytest.raises(InputError, match=r"observation/note is a Text.*--ignore-keys note"):
        EnvSource(Everything)
    with pytest.raises(InputError, match="Did you mean note"):
        EnvSource(Everything, ignore_keys=["notes"])


@pytest.mark.parametrize("core", ["mlp", "gru"])
def test_only_the_critic_sees_its_keys(core):
    keys = {"ignore_keys": ["note", "image"], "critic_keys": ["secret"]}
    source, model = make_model(small_config(env=Everything, core=core, sequence=4, **keys))
    seen = source.make().reset(seed=0)[0]
    inputs = Policy(model)._inputs(seen, None, source.spaces.leaves) | {
        "core_state": np.zeros((1, 64), np.float32)
    }
    tensors = {key: torch.tensor(array) for key, array in inputs.items()}
    (outputs, value), (same, other) = (
        model(tensors | {"observation/secret": torch.tensor([n])}) for n in (0, 1)
    )
    assert torch.equal(outputs, same)
    assert value != other
    assert source.spaces.action_space.contains(Policy(model).act({"state": seen["state"]}))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (
            "ppo",
            {"collector": "async", "steps": 16, "sequence": 2, "minibatch": 128, "epochs": 4, "frames": 6000},
        ),
        pytest.param(
            "ppo",
            {"collector": "server", "steps": 16, "minibatch": 128, "frames": 6000},
            marks=pytest.mark.slow,
        ),
        pytest.param("a2c", {"collector": "async", "steps": 4}, marks=pytest.mark.slow),
        pytest.param("a3c", {"steps": 4, "optimizer": "adam", "frames": 40_000}, marks=pytest.mark.slow),
        pytest.param(
            "reinforce", {"ranks": 2, "envs": 32, "frames": 40_000, "normalize": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            "threaded_ac", {"steps": 4, "replay_size": 1000, "minibatch": 128}, marks=pytest.mark.slow
        ),
    ],
)
def test_memory_images_masks_and_mixed_actions_learn_together(tmp_path, recipe, settings):
    module = importlib.import_module(f"toolkit.recipes.{recipe}")
    network = {
        "core": "gru",
        "core_size": 32,
        "hidden": (32,),
        "activation": "tanh",
        "ignore_keys": ["note", "secret"],
    }
    common = {
        "preset": "none",
        "envs": 16,
        "frames": 12_000,
        "lr": 3e-3,
        "lr_schedule": "constant",
        "eval_episodes": 40,
        "device": "cpu",
    }
    result = module.train(module.Config(env=Everything, out=tmp_path, **network | common | settings))
    assert result.evaluation["return_mean"] == 1


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("collector", ["inline", "sync"])
def test_no_transition_joins_two_episodes_under_any_autoreset_mode(mode, collector):
    def one():  # Gymnasium keeps a final observation without copying it, and Counter reuses its array
        return gymnasium.wrappers.TransformObservation(Counter(end="truncated"), np.copy, None)

    def vector(num_envs):
        return SyncVectorEnv([one] * num_envs, autoreset_mode=mode)

    _, [collected] = collect(small_config(env=vector, collector=collector, envs=2, steps=5))
    row = collected.batch[0]
    row = row[row.get(("collector", "mask"), torch.ones(5, dtype=bool))]
    assert torch.cat([row["observation"], row["next", "observation"]], -1)[:4].tolist() == [
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 1],
    ]
    assert row["is_init"].flatten()[:4].tolist() == [True, False, False, True]
    assert (collected.frames, collected.episodes) == (
        2 * len(row),
        [{"return": 3, "length": 3, "depth": 7}] * 2,
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_trains_and_is_evaluated(tmp_path, mode):
    def vector(num_envs):
        return SyncVectorEnv([Match] * num_envs, autoreset_mode=mode)

    assert (
        ppo.train(small_config(env=vector, frames=600, lr=0.02, eval_episodes=20, out=tmp_path)).evaluation[
            "success"
        ]
        == 1
    )


def test_a_registered_vector_env_and_a_torchrl_env_run(tmp_path):
    ppo.train(small_config(vectorized=True, max_episode_steps=5, out=tmp_path / "vector"))
    ppo.train(small_config(env=lambda: PendulumEnv(), max_episode_steps=5, out=tmp_path / "torchrl"))
    assert (
        rows(tmp_path / "vector")[0]["episode_length"] == rows(tmp_path / "torchrl")[0]["episode_length"] == 5
    )
    ours, theirs = EnvSource(lambda: GymEnv("CartPole-v1")).make(), gymnasium.make("CartPole-v1")
    ours.reset(seed=1)
    theirs.reset()
    theirs.unwrapped.state = ours.torchrl.unwrapped.state
    np.testing.assert_equal(ours.step(1)[0]["observation"], theirs.step(1)[0])


def test_wrappers_and_frame_stacking():
    source = EnvSource(Counter, wrappers=["ClipReward(min_reward=0, max_reward=0.5)"], frame_stack=3)
    env = source.make()
    env.reset()
    observation, reward, *_ = env.step(0)
    assert (observation.flatten().tolist(), reward) == ([0, 0, 1], 0.5)
    with pytest.raises(InputError, match="Did you mean ClipReward"):
        EnvSource(Counter, wrappers=["ClipRewards"])


def test_check_describes_a_good_env_and_names_a_bad_ones_problem(cli):
    status, output, _ = cli("check CartPole-v1 --core gru")
    assert status == 0
    assert all(word in output for word in ("Discrete(2)", "GRU(128, 64)", "steps a second"))
    status, output, _ = cli("check tests.tiny_envs:Faulty --env-kwargs fault=reward")
    assert (status, "NaN or infinite reward" in output) == (2, True)
    assert "share an object" in " ".join(toolkit.check_env(Counter).warnings)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["taxi", "minigrid", "hopper", "pong"])
def test_outside_tasks_run_from_their_presets(tmp_path, preset):
    config = ppo.Config(
        preset=preset, frames=1, epochs=1, steps=16, eval_episodes=1, max_episode_steps=20, out=tmp_path
    )
    assert ppo.train(config).evaluation["length_mean"] <= 20
    assert rows(tmp_path)[0]["frames"] == 16 * config.envs


def test_of_stacked_frames_the_newest_ones_mask_counts():
    def alternating():
        space = gymnasium.spaces.Dict(
            action_mask=gymnasium.spaces.MultiBinary(2), count=Counter.observation_space
        )
        return gymnasium.wrappers.TransformObservation(
            Counter(), lambda x: {"action_mask": np.int8([x[0] % 2, 1 - x[0] % 2]), "count": x.copy()}, space
        )

    batch = collect(small_config(env=alternating, frame_stack=2, envs=1, steps=3))[1][0].batch
    assert batch["action"].flatten().tolist() == [1, 0, 1]
    assert batch["observation/count"].flatten().tolist() == [0, 0, 0, 1, 1, 2]
