import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.envs.utils import check_env_specs

import toolkit
from tests.helpers import collect, make_model, rows, small_config
from toolkit.envs import EnvSource
from toolkit.envs.tensor_batch import make_on_device
from toolkit.recipes import ppo

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
NAVIGATION = "toolkit/Navigation-v0"


class Ladders(EnvBase):
    """Env `i` counts to `i + 2`. Each step pays 1, or with `paid_for_action` the action."""

    def __init__(self, num_envs, device, paid_for_action=False):
        super().__init__(batch_size=[num_envs], device=device)
        self.observation_spec = Composite(count=Unbounded((num_envs, 1)), shape=[num_envs])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (num_envs, 1)), Unbounded((num_envs, 1))
        self.paid_for_action = paid_for_action

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        count, action = tensordict["count"] + 1, tensordict["action"]
        assert action.abs().max() <= 1
        done = count == 2 + torch.arange(len(count), device=count.device)[:, None]
        reward = action.clone() if self.paid_for_action else torch.ones_like(count)
        return TensorDict(count=count, reward=reward, done=done, terminated=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("core", ["mlp", "gru"])
def test_its_batches_are_those_of_inline_collection(core):
    settings = {"env": Ladders, "envs": 3, "core": core, "sequence": 4, "reward_clip": 0.5}
    model, on_device = collect(small_config(collector="device", **settings), 2)
    for ours, inline in zip(on_device, collect(small_config(**settings), 2)[1], strict=True):
        sampled = ("action", "action_log_prob")
        torch.testing.assert_close(
            *(c.batch.exclude(*sampled).flatten_keys().to_dict() for c in (ours, inline))
        )
        assert ours.episodes == inline.episodes
        density = model.distribution(model(ours.batch)[0]).log_prob(ours.batch["action"])
        torch.testing.assert_close(ours.batch["action_log_prob"], density)
    assert on_device[0].batch["observation/count"][0].flatten().tolist() == [0, 1] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_batched_torchrl_env_learns(tmp_path, device):
    env = {"env": Ladders, "env_kwargs": {"paid_for_action": True}, "collector": "device", "device": device}
    result = ppo.train(small_config(**env, lr=0.03, frames=1000, cuda_graphs=True, out=tmp_path))
    assert result.evaluation["return_mean"] > 1.9


def test_actions_are_drawn_with_the_policys_probabilities():
    def lean(model):
        model.network.actor[-1].weight.data.zero_()
        model.network.actor[-1].bias.data = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()

    _, [_, collected] = collect(small_config(env=NAVIGATION, collector="device", envs=200, steps=20), 2, lean)
    shares = collected.batch["action"].flatten().bincount() / 4000
    assert shares.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)


@pytest.mark.parametrize("device", DEVICES)
def test_navigation_on_the_device_follows_gymnasiums_step_for_step(device):
    source = EnvSource(NAVIGATION, max_episode_steps=40)
    batched, plain = make_on_device(source, 1, torch.device(device)).env, source.make()
    check_env_specs(batched)
    now, generator, endings = batched.reset(), np.random.default_rng(0), set()

    def views(data):
        return [data[key][0].tolist() for key in ("history", "goal", "scene")]

    for _ in range(25):
        wanted, done = views(now), False
        begun = batched._begun[0].tolist()
        task = plain.unwrapped
        while True:  # until Gymnasium's env draws the same beginning
            observation, _ = plain.reset()
            first = 0 if task._scene is task._pairs[0][0] else len(task._pairs[0][0].graph)
            if [task._trail[0] + first, task._target + first] == begun[:2]:
                break
        assert [np.asarray(observation[key]).tolist() for key in ("history", "goal", "scene")] == wanted
        while not done:
            action = int(generator.integers(4))
            stepped, now = batched.step_and_maybe_reset(
                now.set("action", torch.tensor([action], device=device))
            )
            observation, reward, *ends, info = plain.step(action)
            after, done = stepped["next"], any(ends)
            assert views(after)[0] == observation["history"].tolist()
            assert [after[key].item() for key in ("reward", "terminated", "truncated")] == pytest.approx(
                [reward, *ends]
            )
            assert {name: value.item() for name, value in after["info"].items()} == pytest.approx(info)
        endings.add(info["success"])
    assert endings == {0, 1}


def test_navigation_trains_and_resumes_on_the_device_collector(tmp_path):
    for frames in (64, 128):
        settings = {"env": NAVIGATION, "max_episode_steps": 5, "collector": "device", "frames": frames}
        ppo.train(small_config(**settings, out=tmp_path, resume=True))
    assert [(row["frames"], "episode_spl" in row) for row in rows(tmp_path)] == [
        (n, True) for n in (32, 64, 96, 128)
    ]


def test_other_envs_are_refused():
    with pytest.raises(toolkit.InputError, match="Choose another collector for CartPole-v1"):
        make_on_device(make_model(small_config())[0], 2, "cpu")
