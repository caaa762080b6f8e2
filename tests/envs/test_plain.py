import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.helpers import collect, rows, small_config
from toolkit import InputError
from toolkit.envs import EnvSource, PlainEnv
from toolkit.recipes import ppo


class Window:
    """A plain class, which draws from NumPy's global generator."""

    def reset(self, length):
        self.left = length
        return torch.tensor(np.random.rand(2), requires_grad=True)

    def step(self, action):
        self.left -= 1
        return torch.zeros(2), torch.tensor(1.0), self.left == 0, "a message"


class Discrete:
    n = 3


class OldGym:
    action_space = Discrete()

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        return np.zeros((4, 4, 3), np.uint8)

    def step(self, action):
        return self.reset(), 1, True, {"TimeLimit.truncated": action == 0, "lives": 2}


def test_a_plain_class_runs_in_workers_that_draw_different_numbers():
    config = small_config(
        env=lambda: Window(), actions=2, reset_kwargs={"length": 4}, collector="sync", workers=2
    )
    _, [collected] = collect(config)
    assert collected.episodes == [{"return": 4, "length": 4}] * 8
    assert len(collected.batch["observation"][:, ::4].unique()) == 4 * 2 * 2


def test_evaluation_does_not_rewind_trainings_generators(tmp_path):
    class Lottery(Window):
        def step(self, action):
            return np.zeros(2), np.random.rand(), True, ""

    ppo.train(small_config(env=Lottery, actions=2, reset_kwargs={"length": 1}, eval_every=32, out=tmp_path))
    assert len({row["episode_return"] for row in rows(tmp_path)}) == 4


def test_old_gym_keeps_its_spaces_seed_and_time_limit():
    old = OldGym()
    env = PlainEnv(old)
    env.reset(seed=7)
    assert (env.action_space, env.observation_space) == (
        spaces.Discrete(3),
        spaces.Box(0, 255, (4, 4, 3), np.uint8),
    )
    assert old.seeded == 7
    assert [env.step(action)[2:] for action in (0, 1)] == [
        (False, True, {"lives": 2}),
        (True, False, {"lives": 2}),
    ]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Window, {}, "--actions"),
        (Window, {"actions": 2}, "length.*--reset-kwargs"),
        ("CartPole-v1", {"actions": 2}, "leave out"),
    ],
)
def test_what_cannot_be_inferred_is_asked_for(env, options, message):
    with pytest.raises(InputError, match=message):
        EnvSource(env, **options)
