"""What is learnt is what the env pays, and what is recorded is what is used."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

import toolkit
from tests.helpers import collect, last_checkpoint, rows, small_config
from tests.models.test_tensordict_agent import batches
from tests.recipes.test_off_policy import train
from tests.tiny_envs import Counter, Match
from toolkit.collect import make_collector
from toolkit.config import AgentConfig
from toolkit.learn import add_values
from toolkit.models import Spaces, TensorDictAgent
from toolkit.recipes import dqn, ppo, sac, td3
from toolkit.run import Run
from toolkit.run.evolving import evolve, numbers_in

ONE = np.ones(1, np.float32)


class Gamble(gymnasium.Env):
    """A sure 1, or else 2, but -50 one time in ten."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ONE, {}

    def step(self, action):
        return ONE, (-50.0 if self.np_random.random() < 0.1 else 2.0) if action else 1.0, True, False, {}


@pytest.mark.parametrize(
    ("settings", "action"), [({}, 0), ({"value_loss": "smooth-l1", "normalize_rewards": False}, 1)]
)
def test_dqn_takes_a_sure_1_over_a_gamble_worth_less(settings, action, tmp_path):
    options = {
        "frames": 1600,
        "replay_size": 4000,
        "lr": 0.01,
        "lr_end": 0,
        "minibatch": 128,
        "replay_ratio": 32,
    }
    assert train(dqn, tmp_path, env=Gamble, **options | settings).policy.act(ONE) == action


def test_dqns_value_is_that_of_its_best_legal_action(tmp_path):
    class Toll(Gamble):
        observation_space = Dict(x=Box(0, 1, (1,)), action_mask=MultiBinary(2))

        def reset(self, **_):
            return seen, {}

        def step(self, action):
            return seen, -6.0, True, False, {}

    seen = {"x": ONE, "action_mask": np.int8([0, 1])}
    policy = train(dqn, tmp_path, env=Toll, frames=400, lr=0.03).policy
    assert policy.value(seen) == policy.value({"x": ONE}, mask=[0, 1]) == pytest.approx(-6, abs=0.2)


def test_dqn_starts_from_another_runs_policy_and_not_from_chance(tmp_path):
    train(dqn, tmp_path / "first", env=Match, frames=640, lr=0.01)
    train(dqn, tmp_path / "next", env=Match, frames=64, warm_up=48, init_from=tmp_path / "first", epsilon=0)
    assert [row["episode_return"] for row in rows(tmp_path / "next")[:3]] == [1, 1, 1]


@pytest.mark.parametrize(("recipe", "network"), [(dqn, "value"), (td3, "actor")])
def test_a_target_network_starts_as_the_loaded_one(recipe, network, tmp_path):
    train(recipe, tmp_path / "first", frames=16, seed=1)
    train(recipe, tmp_path / "next", frames=16, seed=2, init_from=tmp_path / "first")
    state = last_checkpoint(tmp_path / "next")["tracked"]["loss"]
    own = [key for key in state if key.startswith(f"{network}_network_params") and key.endswith("weight")]
    assert own
    torch.testing.assert_close([state[f"target_{key}"] for key in own], [state[key] for key in own])


def test_acting_leaves_a_batch_norm_alone():
    def make_policy(spaces):
        return TensorDictModule(
            nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), ["observation"], ["action"]
        )

    norm = batches(make_policy, 1, env="Pendulum-v1")[0].policy.module[0]
    assert (norm.num_batches_tracked, norm.training) == (0, True)


def test_an_encoders_dropout_and_batch_norm_leave_the_first_ratio_at_1():
    def encoder(space):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())

    model, [collected] = collect(small_config(encoder=encoder))
    batch = add_values(model.train(), collected.batch)
    torch.testing.assert_close(batch["current_log_prob"], batch["action_log_prob"])


def test_a_policy_over_a_set_is_not_tried_on_an_empty_one():
    def first_present(present):
        assert present.any(-1).all()
        return present.argmax(-1)

    spaces = Spaces(Box(0, 1, (3,)), Discrete(3))
    agent = TensorDictAgent(lambda _: TensorDictModule(first_present, ["observation"], ["action"]), spaces)
    assert agent.greedy({"observation": torch.tensor([[0.0, 1, 0]])})[0] == 1


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_torchrls_recurrent_modules_export(kind, tmp_path):
    def make_policy(spaces):
        core = kind(3, 4, in_key="observation", out_key="features")
        return TensorDictSequential(core, TensorDictModule(nn.Linear(4, 1), ["features"], ["action"]))

    config = AgentConfig(
        env="Pendulum-v1", collector="inline", steps=2, frames=1, eval_episodes=1, out=tmp_path
    )
    with Run(config) as run:
        run.track(model=(agent := run.make_agent(make_policy)))
        list(run.batches(make_collector(run.env, agent, config)))
    assert "next_state" in toolkit.export(run.result, tmp_path / "policy.pt2").outputs


@pytest.mark.parametrize("rule", ["recent", "running"])
def test_one_lucky_episode_solves_nothing(rule, tmp_path):
    class Lucky(Counter):
        episodes = 0

        def step(self, action):
            self.episodes += self.count == 0
            shown, _, *rest = super().step(action)
            return shown, float(self.episodes == 1), *rest

    config = small_config(
        env=Lucky, envs=1, steps=3, frames=90, log_every=0, stop_at=2, stop_on=rule, out=tmp_path
    )
    assert ppo.train(config).status == "finished"


def test_set_env_gives_a_list_of_arrays_as_arrays(tmp_path):
    class Goals(Counter):
        goals = ()

        def step(self, action):
            kinds.update(type(goal) for goal in self.goals)
            return super().step(action)

    kinds = set()
    ppo.train(small_config(env=Goals, out=tmp_path), lambda run: run.set_env(goals=[ONE, ONE]))
    assert kinds == {np.ndarray}


def test_a_fork_replaces_the_numbers_that_its_settings_make_and_no_others():
    def state(lr, alpha, moment):
        return {"groups": [{"lr": lr}], "log_alpha": torch.tensor(alpha), "moment": moment}

    saved = state(0.25, 0.5, 0.5)  # the rate has fallen to half, and the moment equals the old rate by chance
    evolve(saved, numbers_in(state(0.5, 0.5, 0.0)), numbers_in(state(2.0, -1.0, 0.0)))
    assert saved == state(1.0, -1.0, 0.5)


@pytest.mark.slow
def test_a_populations_fork_trains_with_the_temperature_that_it_records(tmp_path):
    settings = {
        "hidden": (4,),
        "warm_up": 16,
        "replay_ratio": 4,
        "eval_episodes": 1,
        "learn_temperature": False,
    }
    toolkit.sweep(sac, out=tmp_path, population=2, every=32, frames=64, evolve=["temperature"], **settings)
    [fork] = map(last_checkpoint, tmp_path.glob("population-1/*-round-002"))
    assert fork["tracked"]["loss"]["log_alpha"].exp() == pytest.approx(fork["config"]["temperature"])


@pytest.mark.slow
def test_a_runs_warning_reaches_the_user_of_a_sweep_once(tmp_path, capfd):
    (tmp_path / "a.csv").write_text("note,x,reward_a,reward_b\n" + "text,1,1,0\n" * 30)
    env = {"env": "toolkit/Series-v0", "env_kwargs": {"data": str(tmp_path / "a.csv"), "window": 2}}
    toolkit.sweep(dqn, out=tmp_path / "study", seeds=[1, 2], frames=32, warm_up=16, eval_episodes=1, **env)
    assert capfd.readouterr().err.count("are left out: note") == 1
