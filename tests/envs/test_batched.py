"""Vector envs of tensors, and Stable-Baselines3's."""

import gymnasium
import pytest
import torch

import toolkit
from tests.helpers import collect, make_model, rows, small_config
from tests.tiny_envs import Counter, Forbidden, Shop, TensorShops
from toolkit.collect import make_collector
from toolkit.recipes import dqn, ppo

MODES = ["SameStep", "NextStep", "Disabled"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("collector", ["inline", "device"])
def test_a_tensor_env_gives_true_steps_and_episodes(collector, mode):
    config = small_config(
        env=TensorShops, env_kwargs={"mode": mode}, envs=2, collector=collector, info_sum=["costs"]
    )
    [collected] = collect(config)[1]
    batch = collected.batch[collected.batch.get(("collector", "mask"), torch.ones(2, 8, dtype=torch.bool))]
    assert (batch["next", "observation"] == batch["observation"] + 1).all()
    assert (batch["next", "reward"] == 1 + batch["action"]).all()
    assert (
        batch["next", "truncated"][:, 0] == (batch["next", "observation"][:, 0] == 2 + batch["env"])
    ).all()
    assert (batch["is_init"] == (batch["observation"] == 0)).all()
    assert (collected.frames, batch["next", "terminated"].any()) == (len(batch), False)
    assert {(episode["length"], episode["costs.holding"]) for episode in collected.episodes} == {
        (2, 3),
        (3, 6),
    }


@pytest.mark.parametrize("mode", MODES)
def test_on_the_device_nothing_goes_through_numpy(mode, monkeypatch):
    config = small_config(env=TensorShops, env_kwargs={"mode": mode}, collector="device")
    collector = make_collector(*make_model(config), config)
    for name in ("numpy", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("it went through NumPy"))
    collector.start(0)
    assert collector.collect().batch.shape == (4, 8)
    collector.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("recipe", [ppo, dqn])
def test_it_learns_in_one(tmp_path, recipe, device):
    own = {"warm_up": 32, "epsilon_frames": 200} if recipe is dqn else {}
    options = {
        "envs": 4,
        "steps": 8,
        "frames": 320,
        "lr": 0.01,
        "hidden": (8,),
        "eval_episodes": 1,
        "gamma": 0,
    }
    result = recipe.train(
        recipe.Config(env=TensorShops, collector="device", device=device, out=tmp_path, **options | own)
    )
    assert result.evaluation["return_mean"] == 4


def test_one_that_returns_tensors_and_takes_only_numpy_is_given_numpy(tmp_path):
    class Outward(gymnasium.vector.VectorWrapper):
        def __init__(self, num_envs):
            super().__init__(gymnasium.vector.SyncVectorEnv([Counter] * num_envs))

        def reset(self, **options):
            return torch.tensor(self.env.reset(**options)[0]), {}

        def step(self, actions):
            *arrays, info = self.env.step(torch.from_numpy(actions).numpy())
            return *map(torch.tensor, arrays), info

    assert ppo.train(small_config(env=Outward, out=tmp_path)).evaluation["return_mean"] == 3


def vec_env(make, kind="DummyVecEnv", **options):
    vec_envs = pytest.importorskip("stable_baselines3.common.vec_env")
    return lambda num_envs: getattr(vec_envs, kind)([make] * num_envs, **options)


@pytest.mark.slow
@pytest.mark.parametrize("env", [lambda: Counter(end="truncated"), Counter, Shop])
def test_sb3s_vec_env_gives_the_batch_that_single_envs_give(env):
    def copying():  # SB3 keeps no copy of a final observation
        return gymnasium.wrappers.TransformObservation(env(), lambda shown: shown.copy(), None)

    [ours], [theirs] = (
        collect(small_config(env=own, info_sum=["costs"] * (env is Shop)))[1]
        for own in (env, vec_env(copying))
    )
    assert (ours.batch == theirs.batch).all()
    assert ours.episodes == theirs.episodes


@pytest.mark.slow
def test_its_masks_are_obeyed(tmp_path):
    assert ppo.train(small_config(env=vec_env(Forbidden), out=tmp_path)).frames == 128


@pytest.mark.slow
@pytest.mark.parametrize("kind", [{}, {"kind": "SubprocVecEnv", "start_method": "fork"}], ids=str)
def test_set_env_reaches_its_envs(tmp_path, kind):
    ppo.train(small_config(env=vec_env(Shop, **kind), out=tmp_path), lambda run: run.set_env(price=5))
    assert rows(tmp_path)[-1]["episode_return"] == 15


@pytest.mark.slow
def test_its_vec_normalize_is_refused_and_a_missing_num_envs_is_named(tmp_path):
    make = vec_env(Counter)
    from stable_baselines3.common.vec_env import VecNormalize

    for env, message in (
        (lambda num_envs: VecNormalize(make(num_envs)), "--normalize"),
        (lambda: make(2), "num_envs"),
    ):
        with pytest.raises(toolkit.InputError, match=message):
            ppo.train(small_config(env=env, out=tmp_path))
