"""Envs as people write them, and scores that are the task's own."""

import random
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import toolkit
from tests.helpers import collect, last_checkpoint, make_model, rows, small_config
from tests.recipes.test_off_policy import Thermostat
from tests.tiny_envs import Counter, Match
from toolkit import InputError
from toolkit.recipes import a2c, ppo, reinforce

DRAWS = {"numpy": np.random.rand, "random": random.random, "torch": lambda: float(torch.rand(()))}


class Lottery(Counter):
    def __init__(self, source):
        super().__init__(length=5)
        self.source, self.offset = source, DRAWS[source]()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation + DRAWS[self.source](), DRAWS[self.source](), *rest


@pytest.mark.parametrize("source", DRAWS)
def test_global_generators_differ_by_env_and_seed_and_not_by_worker(source):
    def drawn(**settings):
        config = small_config(env=Lottery, env_kwargs={"source": source}, **settings)
        return collect(config)[1][0].batch["next", "observation"]

    inline = drawn()
    assert torch.equal(inline, drawn(collector="sync", workers=2))
    assert len(torch.cat([inline, drawn(seed=2)]).unique()) == 2 * 4 * 8


@pytest.mark.parametrize("source", DRAWS)
def test_global_generators_survive_a_resume_and_the_callers_are_left_alone(tmp_path, source, capsys):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    for out, frames in (("whole", 128), ("parts", 64), ("parts", 128)):
        settings = {"env_kwargs": {"source": source}, "frames": frames, "out": tmp_path / out}
        ppo.train(small_config(env=Lottery, resume=True, **settings))
        toolkit.evaluate(tmp_path / out, env=Lottery, episodes=1)
    assert states() == before
    torch.testing.assert_close(
        *(last_checkpoint(tmp_path / n)["model_state_dict"] for n in ("whole", "parts")), atol=0, rtol=0
    )
    assert "new episodes" not in capsys.readouterr().err


def test_an_action_is_learnt_in_its_boxs_own_scale(tmp_path):
    ppo.train(small_config(env=Thermostat, frames=1500, lr=0.01, out=tmp_path))
    assert toolkit.load_policy(tmp_path).act({"now": [0]})[0] == pytest.approx(28, abs=1.5)
    assert toolkit.export(tmp_path, tmp_path / "a.pt2").checked


@pytest.mark.parametrize(
    ("low", "high", "mean", "std"),
    [
        (5, 35, 20, 15),
        (-2, 2, 0, 2),
        (-1e3, 1e3, 0, 1e3),
        (0, 1, 0.5, 0.5),
        (5, np.inf, 6, 1),
        (-3e38, 3e38, 0, 1),
    ],
)
def test_the_first_actions_spread_over_the_box(low, high, mean, std):
    config = small_config(env=lambda: Counter(actions=Box(low, high, (1,))), steps=200, log_std=0)
    actions = collect(config)[1][0].batch["action"]
    assert [actions.mean(), actions.std()] == pytest.approx([mean, std], abs=0.15 * std)


class Grid(Counter):
    observation_space = Box(0, 1, (4, 4, 1), np.uint8)

    def reset(self, **options):
        super().reset(**options)
        return np.ones((4, 4, 1), np.uint8), {}

    def step(self, action):
        return np.ones((4, 4, 1), np.uint8), float(action), *super().step(action)[2:]


def test_an_image_is_scaled_by_its_bounds():
    seen = []
    for scales in (True, False):
        model = make_model(small_config(env=Grid, scale_images=scales))[1]
        model.network.encoder.convolutions[0].layers.register_forward_pre_hook(
            lambda _, x: seen.append(x[0].max().item())
        )
        model({"observation": torch.ones(1, 4, 4, 1, dtype=torch.uint8)})
    assert seen == pytest.approx([1, 1 / 255])


@pytest.mark.parametrize(
    ("env", "name"),
    [("tests.recipes.test_off_policy:Thermostat", "scale_actions"), (f"{__name__}:Grid", "scale_images")],
)
def test_a_run_from_before_a_scaling_rule_keeps_its_own(cli, tmp_path, env, name):
    ppo.train(small_config(env=env, out=tmp_path / "kept", normalize=False, **{name: False}))
    old = shutil.copytree(tmp_path / "kept", tmp_path / "old")
    checkpoint = last_checkpoint(old)
    del checkpoint["config"][name], checkpoint["model"]["architecture"][name]
    checkpoint["format_version"], metrics = 1, checkpoint["tracked"]["metrics"]
    metrics["latest"] = [episode["return"] for episode in metrics["latest"]]
    torch.save(checkpoint, max((old / "checkpoints").iterdir()))
    (old / "config.toml").write_text((old / "config.toml").read_text().replace(f"{name} = false\n", ""))
    assert getattr(ppo.Config.from_file(old / "config.toml"), name) is False
    assert toolkit.evaluate(old, env=env) == toolkit.evaluate(tmp_path / "kept", env=env)
    for folder in ("kept", "old"):
        assert cli(f"resume {folder} --frames 192 --trust-code")[0] == 0
    torch.testing.assert_close(*(last_checkpoint(tmp_path / n)["model_state_dict"] for n in ("kept", "old")))


@pytest.mark.parametrize(
    ("space", "wrong", "message"),
    [
        (Box(0, 1, (3,)), np.zeros(1), r"observation has shape \(1,\), but its space has shape \(3,\)"),
        (Box(0, 1, (3,)), 0.5, r"observation has shape \(\)"),
        (Box(0, 1, (3,)), [None] * 3, "observation must hold numbers"),
        (Discrete(3), 7, "observation 7, which is outside its space"),
        (Discrete(3), 1.5, "observation has float64 values"),
        (Box(0, 255, (4, 4, 3), np.uint8), np.full((4, 4, 3), 0.5), "observation has float64 values"),
    ],
)
def test_an_observation_outside_its_space_is_named(space, wrong, message):
    class Wrong(Counter):
        observation_space = space

        def reset(self, **options):
            return space.sample(), {}

        def step(self, action):
            return wrong, 0.0, False, False, {}

    with pytest.raises(InputError, match=message):
        collect(small_config(env=Wrong))
    assert "observation" in toolkit.check_env(Wrong).errors[0]


def vector_of(change, mode=AutoresetMode.SAME_STEP, declared=True):
    class Changed(VectorWrapper):
        metadata = {"autoreset_mode": mode} if declared else {}

        def reset(self, **options):
            observations, info = self.env.reset(**options)
            return change("observations", observations), info

        def step(self, actions):
            names = ("observations", "rewards", "flags", "flags", "info")
            return tuple(map(change, names, self.env.step(actions)))

    return lambda num_envs: Changed(
        SyncVectorEnv(
            [lambda: gymnasium.make("CartPole-v1", max_episode_steps=9)] * num_envs, autoreset_mode=mode
        )
    )


FORMS = {
    "tensors": lambda name, value: value if name == "info" else torch.tensor(value),
    "integers": lambda name, value: value.astype(int) if name == "flags" else value,
    "columns": lambda name, value: (
        value[:, None].astype(np.float32) if name in ("flags", "rewards") else value
    ),
    "lists": lambda name, value: value if name == "info" else value.tolist(),
}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("form", FORMS)
def test_a_vector_env_gives_the_same_run_in_any_form(tmp_path, form, mode):
    runs = [
        ppo.train(small_config(env=vector_of(change, mode), frames=64, out=tmp_path / str(number)))
        for number, change in enumerate([FORMS[form], lambda name, value: value])
    ]
    assert runs[0].evaluation == runs[1].evaluation
    torch.testing.assert_close(*(last_checkpoint(run.path)["model_state_dict"] for run in runs))


def test_check_and_train_agree_on_a_vector_env_that_resets_at_once_and_does_not_say_so(tmp_path):
    env = vector_of(lambda name, value: {} if name == "info" else value, declared=False)
    with pytest.raises(InputError, match=r"info\['final_obs'\]"):
        ppo.train(small_config(env=env, out=tmp_path))
    assert "info['final_obs']" in toolkit.check_env(env).errors[0]


class Plain:
    """Old Gym's API. Action 0 is forbidden."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)
    info, pays = dict, 1

    def reset(self):
        return np.zeros(1)

    def step(self, action):
        assert action != 0
        return np.zeros(1), self.pays, True, self.info()

    def use_for_evaluation(self, limit):
        self.pays = 5


class WithMethod(Plain):
    def action_masks(self):
        return [0, 1, 1]


class WithInfo(Plain):
    def info(self):
        return {"action_mask": [0, 1, 1]}

    def reset(self):
        return super().reset(), self.info()


class OldSubclass(WithMethod, gymnasium.Env):
    pass


class HalfNew(WithMethod, gymnasium.Env):
    def reset(self, seed=None):
        return np.zeros(1)


gymnasium.register("OldSubclass-v0", OldSubclass, max_episode_steps=5)


@pytest.mark.parametrize("env", [WithMethod, WithInfo, OldSubclass, HalfNew, "OldSubclass-v0"])
def test_the_old_api_has_masks_and_hooks_with_or_without_a_base_class(tmp_path, env):
    assert ppo.train(small_config(env=env, out=tmp_path)).evaluation["return_mean"] == 5
    assert rows(tmp_path)[0]["entropy"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize("one", [Counter(), WithMethod()], ids=["gymnasium", "plain"])
def test_one_object_for_every_slot_is_refused_and_works_alone(tmp_path, one):
    with pytest.raises(InputError, match=r"same env each time.*--envs 1"):
        ppo.train(small_config(env=lambda: one, collector="async", out=tmp_path))
    assert ppo.train(small_config(env=lambda: one, envs=1, frames=16, out=tmp_path)).frames == 16


def test_one_object_can_evaluate_a_run_of_many_envs(tmp_path):
    ppo.train(small_config(env=Counter, out=tmp_path))
    one = Counter(7)
    assert toolkit.evaluate(tmp_path, env=lambda: one, episodes=3)["returns"] == [7] * 3


class Generous(Counter):
    def step(self, action):
        observation, _, *rest, _ = super().step(action)
        return observation, 10.0, *rest, {"speed": 1, "speed_mean": 2, "length": 99, "return_ratio": 4}


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Generous, "wrappers": ["ClipReward(min_reward=-1, max_reward=1)"]},
        {"env": Generous, "wrappers": ["NormalizeReward"], "collector": "async"},
        {"env": lambda: wrappers.ClipReward(wrappers.NormalizeReward(Generous()), -1, 1)},
        {"env": lambda num_envs: wrappers.vector.ClipReward(SyncVectorEnv([Generous] * num_envs), -1, 1)},
    ],
    ids=["clipped", "normalised", "in the env", "vector"],
)
def test_a_score_is_in_the_envs_own_rewards(tmp_path, settings):
    result = ppo.train(small_config(out=tmp_path, **settings))
    assert result.evaluation["return_mean"] == rows(tmp_path)[0]["episode_return"] == 30
    assert collect(small_config(**settings))[1][0].batch["next", "reward"][:, -1].max() < 10


def test_figures_from_info_keep_their_own_names(tmp_path):
    ppo.train(small_config(env=Generous, out=tmp_path))
    last = rows(tmp_path)[-1]
    names = ("eval_speed", "eval_speed_mean", "eval_length", "eval_info_length", "episode_info_length")
    assert [last[name] for name in names] == [1, 2, 3, 99, 99]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Match, "wrappers": ["NormalizeObservation"]},
        {"env": lambda: wrappers.NormalizeObservation(Match())},
    ],
)
def test_normalize_observation_is_refused_for_normalize(tmp_path, settings):
    with pytest.raises(InputError, match="use --normalize"):
        ppo.train(small_config(out=tmp_path, **settings))
    assert "--normalize" in toolkit.check_env(**settings).errors[0]


@pytest.mark.slow
def test_ales_vector_env_has_game_scores_and_a_video(tmp_path):
    settings = {"env": "ALE/Asterix-v5", "vectorized": True, "envs": 2, "steps": 400, "frames": 800}
    [collected] = collect(small_config(**settings))[1]
    assert collected.batch["next", "reward"].max() == 1
    assert (
        {episode["return"] % 50 for episode in collected.episodes}
        == {0}
        != {e["return"] for e in collected.episodes}
    )
    ppo.train(small_config(out=tmp_path, **settings | {"steps": 4, "frames": 8, "eval_episodes": 1}))
    assert toolkit.record_video(tmp_path, tmp_path / "a.gif").stat().st_size > 1000


@pytest.mark.slow
def test_envpool_keeps_the_limit_that_its_cliff_walking_ignores():
    config = small_config(env="CliffWalking-v1", env_backend="envpool", max_episode_steps=3)
    assert {episode["length"] for episode in collect(config)[1][0].episodes} == {3}


def test_with_gamma_0_each_return_is_its_reward(tmp_path):
    rewards = torch.tensor([[1.0, 2], [3, 0]]).unsqueeze(-1)
    assert reinforce.advantages(rewards, 0.0, reinforce.Ranks()).flatten().tolist() == [-2, 2, 2, -2]
    config = a2c.Config(env=Match, gamma=0, returns="monte-carlo", frames=16, ranks=1, out=tmp_path)
    assert a2c.train(config).frames == 16
