"""`--collector torchrl`, and the transforms of a user's own TorchRL env."""

import re

import gymnasium
import numpy as np
import pytest
import torch
from torchrl import envs

import toolkit
from tests.collect.test_on_device import Ladders
from tests.helpers import collect, last_checkpoint, rows, small_config
from tests.tiny_envs import Counter, Everything, Faulty, Match
from toolkit.envs import EnvSource
from toolkit.errors import WorkerFailed
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.recipes import ppo, sac


def transformed(make, *transforms):
    def make_env():
        base = envs.GymWrapper(make(), categorical_action_encoding=True)
        return envs.TransformedEnv(base, envs.Compose(*(transform() for transform in transforms)))

    return make_env


def frames():
    return envs.CatFrames(2, dim=-1, in_keys=["observation"])


def normalizer(kind=envs.VecNormV2, keys=("observation",)):
    return lambda: kind(in_keys=list(keys), decay=1.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "core": "gru", "sequence": 4},
        {"env": Everything, "ignore_keys": ["note"]},
        {
            "env": transformed(
                lambda: gymnasium.make("Pendulum-v1"), frames, lambda: envs.RewardScaling(0, 0.1)
            )
        },
        {"env": transformed(lambda: gymnasium.make("CartPole-v1"))},
    ],
    ids=["recurrent", "nested", "transformed", "torchrl"],
)
def test_both_paths_give_the_loss_the_same_batch(settings):
    def nudge(model):
        model.network.actor[-1].bias.data[0] += 0.5

    fast, stock = (
        collect(small_config(collector=name, workers=2, max_episode_steps=5, **settings), 3, nudge)[1]
        for name in ("async", "torchrl")
    )
    for ours, theirs in zip(fast, stock, strict=True):
        torch.testing.assert_close(theirs.batch.to_dict(), ours.batch.to_dict(), atol=0, rtol=0)
        assert theirs.episodes == [pytest.approx(episode) for episode in ours.episodes] != []


def test_a_batched_env_is_stepped_as_one():
    _, [collected] = collect(small_config(env=Ladders, collector="torchrl", workers=1))
    assert collected.batch.shape == (4, 8)
    assert len(collected.episodes) == collected.batch["next", "done"].sum() > 0


def far_match():
    return Match(continuous=True, offset=100.0)


@pytest.mark.parametrize("kind", [envs.VecNormV2, envs.VecNorm])
def test_a_normalisers_state_is_shared_saved_and_used_by_evaluation_and_the_policy(tmp_path, capsys, kind):
    env = transformed(far_match, normalizer(kind, ["observation", "reward"]))
    settings = {"env": env, "collector": "torchrl", "workers": 2, "normalize": False, "lr": 0.02}
    for budget in (320, 640):
        ppo.train(small_config(frames=budget, out=tmp_path, resume=True, **settings))
        saved = last_checkpoint(tmp_path)["tracked"]["env.transforms"]["tensors"]
        [count] = [value for name, value in saved.items() if "count" in name and "reward" in name]
        assert budget <= count <= budget + 200  # every env's steps, and the batches that were played ahead
    assert "warning" not in capsys.readouterr().err
    assert 0.8 < rows(tmp_path)[-1]["episode_return"] <= 1  # the task's own rewards
    assert toolkit.evaluate(tmp_path, env=env, episodes=20)["return_mean"] == 1
    policy, raw = toolkit.load_policy(tmp_path), [[99.0], [101.0]]
    actions = np.array([policy.act({"observation": row}) for row in raw])
    assert actions[0] < 0 < actions[1]
    program = torch.export.load(toolkit.export(tmp_path, tmp_path / "a.pt2").path).module()
    np.testing.assert_allclose(
        program({"observation/observation": torch.tensor(raw)})["action"].detach(), actions, 1e-4
    )
    with pytest.raises(toolkit.InputError, match="--collector torchrl"):
        ppo.train(small_config(frames=700, out=tmp_path, resume=True, **settings | {"collector": "inline"}))


def test_the_policy_applies_a_chain_of_normalisers_as_the_env_does(tmp_path):
    def fixed():
        return envs.ObservationNorm(3.0, 2.0, in_keys=["observation"])

    env = transformed(lambda: gymnasium.make("Pendulum-v1"), fixed, normalizer(), envs.StepCounter)
    options = {"frames": 64, "warm_up": 16, "replay_ratio": 1, "minibatch": 8, "eval_episodes": 1}
    sac.train(sac.Config(env=env, ignore_keys=["step_count"], collector="torchrl", out=tmp_path, **options))
    [expected] = toolkit.evaluate(tmp_path, env=env, episodes=1, max_episode_steps=20)["returns"]
    policy, plain, total = (
        toolkit.load_policy(tmp_path),
        EnvSource(transformed(lambda: gymnasium.make("Pendulum-v1"))).make(),
        0,
    )
    observation, _ = plain.reset(seed=derive_seed(0, Stream.EVALUATION, 0))
    for _ in range(20):
        observation, reward, *_ = plain.step(policy.act(observation))
        total += reward
    assert total == pytest.approx(expected, rel=1e-4)


class Visits(envs.Transform):
    def __init__(self, in_place=True):
        super().__init__(in_keys=["observation"], out_keys=["observation"])
        self.register_buffer("seen", torch.zeros(()))
        self.in_place = in_place

    def _apply_transform(self, observation):
        self.seen = self.seen.add_(1) if self.in_place else self.seen + 1
        return observation


def warnings_of(tmp_path, capsys, collector, *transforms):
    ppo.train(small_config(env=transformed(Counter, *transforms), collector=collector, out=tmp_path))
    errors = capsys.readouterr().err
    return re.findall("warning: .*", errors.partition("Training ppo")[0])


def test_a_transform_of_ones_own_is_shared_and_saved(tmp_path, capsys):
    [warning] = warnings_of(tmp_path, capsys, "torchrl", Visits)
    assert "load_policy and export cannot apply the env's Visits" in warning
    assert last_checkpoint(tmp_path)["tracked"]["env.transforms"]["tensors"]["0.Visits.seen"] > 100


@pytest.mark.parametrize(
    ("collector", "transforms", "message"),
    [
        ("torchrl", [normalizer(), frames], "cannot apply the env's VecNormV2"),
        ("inline", [frames, envs.StepCounter, envs.RewardSum], None),
        ("torchrl", [frames, normalizer(), envs.InitTracker], None),
    ],
)
def test_what_cannot_be_done_for_a_transform_is_said_before_training(
    tmp_path, capsys, collector, transforms, message
):
    found = warnings_of(tmp_path, capsys, collector, *transforms)
    assert [bool(re.search(message, warning)) for warning in found] == [True] * bool(message)


@pytest.mark.parametrize(
    ("collector", "transform", "message"),
    [
        ("inline", normalizer(), "VecNormV2 keeps state.*--collector torchrl"),
        ("inline", Visits, "Visits keeps state"),
        ("torchrl", lambda: Visits(in_place=False), "Visits cannot be shared or saved"),
    ],
)
def test_state_that_would_be_lost_is_refused(tmp_path, collector, transform, message):
    with pytest.raises(toolkit.InputError, match=message):
        ppo.train(small_config(env=transformed(Counter, transform), collector=collector, out=tmp_path))


def test_a_fixed_normaliser_is_applied_by_the_policy_under_any_collector(tmp_path):
    def fixed():
        return envs.ObservationNorm(loc=3.0, scale=5.0, in_keys=["observation"])

    for frames_in_all in (64, 128):
        ppo.train(
            small_config(env=transformed(Counter, fixed), frames=frames_in_all, resume=True, out=tmp_path)
        )
    value = (policy := toolkit.load_policy(tmp_path)).value({"observation": [1.0]})
    policy._normalizers = {}
    assert value == pytest.approx(policy.value({"observation": [8.0]}))


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "simulator broke"), ("reward", "NaN or infinite reward")]
)
def test_a_failing_env_is_named_and_the_run_is_saved(tmp_path, fault, message):
    with pytest.raises(WorkerFailed, match=message):
        ppo.train(small_config(env=transformed(lambda: Faulty(fault, 20)), collector="torchrl", out=tmp_path))
    assert last_checkpoint(tmp_path)["frames"] >= 32
