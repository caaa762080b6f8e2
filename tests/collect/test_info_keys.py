"""Numbers from `info`, and entries that a recipe adds, on their way to a loss."""

import functools

import gymnasium
import pytest
import torch

from tests.helpers import collect, small_config
from tests.learn.test_replay import distinct, filled
from tests.tiny_envs import Counter, TensorShops
from tests.tiny_teams import twice
from toolkit import InputError
from toolkit.envs import EnvSource
from toolkit.models import Team
from toolkit.recipes import mappo, ppo


class Costly(Counter):
    """Step n costs 10 n. Only the second has a fee."""

    def step(self, action):
        *result, _ = super().step(action)
        fees = {"fees": {"late": 5}} if self.count == 2 else {}
        return *result, {"cost": 10 * self.count, "note": "text", **fees}


def vector(mode, num_envs):
    return gymnasium.vector.SyncVectorEnv([Costly] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    "settings",
    [
        *({"collector": name, "workers": 1} for name in ("inline", "async", "server", "torchrl")),
        *({"env": functools.partial(vector, mode)} for mode in gymnasium.vector.AutoresetMode),
    ],
)
def test_each_step_has_its_own_number_and_zero_where_info_had_none(settings, capfd):
    config = small_config(**{"env": Costly, "envs": 2, "info_keys": ["cost", "fees.late"]} | settings)
    batch = collect(config)[1][0].batch
    steps = batch[batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))]
    found = distinct(steps, "observation", ("next", "info", "cost"), ("next", "info", "fees.late"))
    assert found == [(0, 10, 0), (1, 20, 5), (2, 30, 0)]
    assert "warning" not in capfd.readouterr().err


def test_on_the_device_too():
    config = small_config(env=TensorShops, collector="device", envs=2, info_keys=["costs.holding"])
    batch, plain = (
        collect(own)[1][0].batch for own in (config, small_config(**vars(config) | {"collector": "inline"}))
    )
    assert batch["next", "info", "costs.holding"].equal(plain["next", "info", "costs.holding"])
    assert batch["next", "info", "costs.holding"].any()


def test_a_team_gets_the_mean_over_its_agents(tmp_path, monkeypatch):
    split, seen = Team.split, []
    monkeypatch.setattr(Team, "split", lambda *given: seen.append(split(*given)) or seen[-1])
    settings = {"envs": 1, "steps": 3, "frames": 3, "collector": "inline", "eval_episodes": 1}
    mappo.train(mappo.Config(env=twice(Costly), info_keys=["cost"], out=tmp_path, **settings))
    [batch] = seen[0].values()
    assert batch["next", "info", "cost"][..., 0].tolist() == [[10, 20, 30]] * 2


def test_a_wrong_key_is_named(capsys):
    collect(small_config(env=Costly, info_keys=["cots"]))
    assert (
        "--info-keys cots: the first episode's info had no such number. Did you mean cost?"
        in capsys.readouterr().err
    )
    with pytest.raises(InputError, match="note='text', which is not one number"):
        collect(small_config(env=Costly, info_keys=["note"]))
    with pytest.raises(InputError, match="--info-keys"):
        EnvSource("CartPole-v1", env_backend="envpool", info_keys=["cost"])


def test_replay_sums_them_as_it_does_rewards():
    memory = filled(env=Costly, info_keys=["cost"], n_step=2, gamma=0.5)[0]
    found = distinct(memory.sample(100), "observation", ("next", "info", "cost"), "steps_to_next_obs")
    assert found == [(0, 20, 2), (1, 35, 2), (2, 30, 1)]


def test_replay_keeps_what_a_policy_or_a_recipe_added_also_across_a_save():
    _, [batch], new = filled(n_step=2)
    memory = new()
    memory.extend(
        batch.set("bonus", batch["observation"] + 100).set(("next", "tag"), batch["observation"] + 50)
    )
    (restored := new()).load_state_dict(memory.state_dict())
    samples = restored.sample(100)
    assert distinct(samples, "observation", "bonus", ("next", "tag")) == [
        (0, 100, 51),
        (1, 101, 52),
        (2, 102, 52),
    ]
    assert distinct(samples, "observation", "action_value") == distinct(
        batch[0], "observation", "action_value"
    )


def test_rewards_in_replay_are_clipped_one_by_one_and_then_scaled():
    memory = filled(n_step=2, gamma=0.5, reward_clip=0.5, reward_scale=10)[0]
    assert distinct(memory.sample(100), "observation", ("next", "reward")) == [(0, 7.5), (1, 7.5), (2, 5)]


def test_recent_figures_are_means_over_recent_episodes_and_survive_a_resume(tmp_path):
    seen = []
    settings = {"env": Costly, "envs": 1, "steps": 2, "info_sum": ["cost"], "out": tmp_path, "resume": True}
    for frames in (6, 8):
        ppo.train(small_config(frames=frames, **settings), lambda run: seen.append(run.recent_figures))
    assert seen == [{}, *[{"cost": 60, "return": 3, "length": 3}] * 3]
