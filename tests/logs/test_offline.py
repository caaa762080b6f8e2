"""Learning from a log, and judging a policy by one, on a task that is solved exactly."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import last_checkpoint, random_decisions, rows, summary
from toolkit.envs import EnvSource
from toolkit.learn import Replay
from toolkit.logs.stand_in import stand_in
from toolkit.logs.support import untried_share
from toolkit.models import TensorDictAgent
from toolkit.recipes import bc, csac, dqn, iql, sac, td3

SMALL = {"hidden": (32,), "minibatch": 64, "steps": 2_560, "frames": 51_200, "lr": 3e-3, "device": "cpu"}
SMALL |= {"gamma": 0.9, "tau": 0.1, "eval_every": 0}
STEPS = 5


class Ladder(gymnasium.Env):
    """Action 0 pays 0.3 and goes to the foot. Action 1 climbs, and pays 1 from the third rung on."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = float(self.rung == 2) if action else 0.3
        self.rung, self.time = min(2, self.rung + 1) * int(action), self.time + 1
        return np.full(1, self.rung, np.float32), reward, False, self.time == STEPS, {}


def logged(file, climbing=0.4, episodes=400):
    generator, env, lines = (
        np.random.default_rng(0),
        Ladder(),
        ["episode,rung,action,reward,next_rung,truncated"],
    )
    for episode in range(episodes):
        env.reset()
        for _ in range(STEPS):
            rung, action = env.rung, int(generator.random() < climbing)
            _, reward, _, is_cut, _ = env.step(action)
            lines.append(f"{episode},{rung},{('rest', 'up')[action]},{reward},{env.rung},{is_cut}")
    file.write_text("\n".join(lines))
    return file


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return logged(tmp_path_factory.mktemp("log") / "log.csv")


@pytest.fixture(scope="module")
def learnt(log):
    return iql.train(iql.Config(**SMALL, data=log, out=log.with_name("iql")))


def test_with_no_env_it_beats_its_log_and_invents_no_score(learnt, tmp_path):
    assert learnt.policy.act_batch([[0], [1], [2]]).tolist() == [1, 1, 1]
    assert ("return_mean" in learnt.evaluation, summary(learnt.path)["best_return"]) == (False, None)
    assert "Score: estimated at" in str(learnt)
    assert toolkit.evaluate(learnt.path, env=Ladder, checkpoint="best")["return_mean"] == 3
    assert toolkit.export(learnt, tmp_path / "policy.pt2").checked
    with pytest.raises(toolkit.InputError, match="needs an env to play in"):
        toolkit.evaluate(learnt.path)


def test_estimates_are_within_5_percent_of_the_exact_values(learnt, log, cli):
    clone = bc.train(bc.Config(data=log, frames=20_000, envs=1, out="clone"))
    assert (clone.evaluation, "no env" in str(clone)) == ({}, True)
    for run, value in ((learnt.path, 0.9**2 + 0.9**3 + 0.9**4), (clone.path, 0.3 * (1 - 0.99**5) / 0.01)):
        found = json.loads(cli(f"eval {run} --data {log} --json")[1])
        assert found["estimate"] == pytest.approx(value, rel=0.05)
        assert found["estimate_low"] <= found["estimate"] <= found["estimate_high"]
    rewards = np.loadtxt(log, delimiter=",", skiprows=1, usecols=3).reshape(-1, STEPS)
    assert (found["logged"], found["untried"]) == (
        pytest.approx((rewards @ 0.99 ** np.arange(STEPS)).mean()),
        0,
    )


def test_a_log_that_cannot_support_an_estimate_gives_none(learnt, tmp_path):
    for file, reason in (
        (logged(tmp_path / "timid.csv", climbing=0), "hardly tried"),
        (logged(tmp_path / "short.csv", episodes=9), "has 9 episodes"),
    ):
        found = toolkit.evaluate(learnt.path, data=file)
        assert (found["estimate"], reason in found["why_not"]) == (None, True)


def test_another_table_is_read_by_the_runs_own_columns_and_words(learnt, tmp_path):
    lines = logged(tmp_path / "bold.csv", climbing=1, episodes=3).read_text().splitlines()
    (tmp_path / "bold.csv").write_text("\n".join([f"extra,{lines[0]}", *(f"7,{line}" for line in lines[1:])]))
    assert toolkit.evaluate(learnt.path, data=tmp_path / "bold.csv")["untried"] == 0


def test_continuous_actions_in_any_units(tmp_path):
    seen, tried = np.random.default_rng(0).uniform(-1, 1, (2, 3_000, 1))
    for pay in (1e-3, 1e3):
        arrays = {"observations": 50 * seen, "actions": tried, "rewards": -pay * abs(tried - seen / 2)}
        np.savez(tmp_path / "log.npz", **arrays, terminated=np.ones(3_000))
        result = iql.train(
            iql.Config(**SMALL, validation=0, data=tmp_path / "log.npz", out=tmp_path / str(pay))
        )
        assert result.policy.act_batch([[-40], [40]]).ravel() == pytest.approx([-0.4, 0.4], abs=0.12)


def test_it_takes_the_best_action_that_the_mask_allows(tmp_path):
    generator = np.random.default_rng(0)
    masks = np.array([[1, 1, 1], [1, 1, 0]] * 1_000, bool)
    tried = generator.integers(masks.sum(1))
    arrays = {"observations": np.zeros((2_000, 1)), "actions": tried, "rewards": tried, "action_mask": masks}
    np.savez(tmp_path / "log.npz", **arrays, terminated=np.ones(2_000))
    result = iql.train(iql.Config(**SMALL, data=tmp_path / "log.npz", out=tmp_path / "run"))
    assert [result.policy.act([0], mask) for mask in masks[:2]] == [2, 1]
    assert result.evaluation["untried"] == 0


def test_a_resume_is_exact(log, tmp_path):
    settings = SMALL | {"data": log, "env": Ladder, "lr_schedule": "constant", "steps": 128, "resume": True}
    for name, budgets in (("whole", [512]), ("parts", [256, 512])):
        for frames in budgets:
            iql.train(iql.Config(**settings | {"frames": frames}, out=tmp_path / name))
    weights = (last_checkpoint(tmp_path / name)["model_state_dict"] for name in ("whole", "parts"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_log_is_half_of_each_minibatch(log):
    config = sac.Config(env=Ladder, data=log, normalize=False, normalize_rewards=False, replay_size=100)
    env = EnvSource(Ladder)
    agent = TensorDictAgent(sac.make_policy, env.spaces, hidden=(4,))
    replay = Replay(agent, config, env)
    own = replay._logged.sample(8).unsqueeze(0).set(("next", "reward"), torch.full((1, 8, 1), -7.0))
    own.update({"env": torch.zeros(1, 8, dtype=int), "is_init": torch.ones(1, 8, 1, dtype=bool)})
    replay.extend(own.set(("next", "truncated"), own["next", "done"]))
    assert [(part["next", "reward"] == -7).sum() for part in replay.sample(48).split(16)] == [8, 8, 8]


def test_sac_starts_from_iqls_policy_and_critics(learnt, log, tmp_path):
    settings = {"frames": 16, "warm_up": 0, "lr": 0, "replay_size": 100, "eval_episodes": 1}
    result = sac.train(sac.Config(env=Ladder, data=log, init_from=learnt, **settings, out=tmp_path))
    theirs, ours = (last_checkpoint(run)["tracked"]["loss"] for run in (learnt.path, tmp_path))
    names = [name for name in theirs if name.startswith("qvalue_network_params.") and "weight" in name]
    assert (result.evaluation["return_mean"], len(names) > 1, len(rows(tmp_path))) == (3, True, 1)
    for name in names:
        torch.testing.assert_close([ours[name], ours[f"target_{name}"]], [theirs[name]] * 2)


def test_td3_starts_from_iqls_critics_and_takes_its_log(tmp_path):
    shared = {"env": "Pendulum-v1", "hidden": (8,), "minibatch": 8, "eval_episodes": 1, "device": "cpu"}
    shared["data"] = random_decisions(shared, tmp_path / "log.npz")
    first = iql.train(iql.Config(**shared, frames=64, steps=64, out=tmp_path / "iql"))
    settings = {"frames": 16, "warm_up": 0, "lr": 0, "replay_size": 100, "replay_ratio": 1}
    td3.train(td3.Config(**shared | settings, init_from=first, out=tmp_path / "td3"))
    theirs, ours = (last_checkpoint(tmp_path / run)["tracked"]["loss"] for run in ("iql", "td3"))
    name = next(name for name in theirs if name.startswith("qvalue_network_params.") and "weight" in name)
    torch.testing.assert_close(ours[name], theirs[name])


def test_dqn_learns_from_a_log_what_its_own_short_episodes_cannot_show(log, tmp_path):
    settings = {"env": Ladder, "max_episode_steps": 1, "frames": 3_072, "warm_up": 32, "eval_episodes": 1}
    settings |= {"hidden": (32,), "gamma": 0.9, "n_step": 1, "lr": 3e-3, "target_every": 32, "device": "cpu"}
    policy = dqn.train(dqn.Config(**settings, data=log, out=tmp_path)).policy
    assert policy.value([2.0]) == pytest.approx(1 / (1 - 0.9), rel=0.15)


def test_a_minari_dataset_trains_iql(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = {"terminations": [True], "truncations": [False], "observations": np.zeros((2, 1), np.float32)}
    episodes = [
        minari.data_collector.EpisodeBuffer(actions=np.array([n % 2]), rewards=[n % 2], **ends)
        for n in range(40)
    ]
    spaces = {"observation_space": Ladder.observation_space, "action_space": Ladder.action_space}
    minari.create_dataset_from_buffers("ladder/mine-v0", episodes, **spaces)
    result = iql.train(iql.Config(**SMALL | {"frames": 12_800}, data="ladder/mine-v0", out=tmp_path / "run"))
    assert (result.policy.act([0.0]), result.evaluation["logged"]) == (1, 0.5)


def test_a_choice_that_was_never_logged_is_untried_among_many_that_were():
    generator = torch.Generator().manual_seed(0)
    states, codes = torch.randn(4_000, 2, generator=generator), 2 * torch.eye(41)
    logged = codes[torch.randint(40, (4_000,), generator=generator)]
    new, usual = (untried_share(states, logged, codes[[own] * 4_000], 41, generator) for own in (40, 7))
    assert (new, usual < 0.05) == (1, True)


def test_with_no_env_a_mask_keeps_the_first_action_and_frames_cannot_be_stacked(tmp_path):
    steps = {"observations": np.arange(6.0), "actions": [1, 2, 3] * 2, "action_mask": np.ones((6, 3))}
    np.savez(tmp_path / "log.npz", **steps)
    assert stand_in(iql.Config(data=tmp_path / "log.npz")).spaces.action_space == Discrete(3, start=1)
    with pytest.raises(toolkit.InputError, match="Give --env too"):
        stand_in(iql.Config(data=tmp_path / "log.npz", frame_stack=4))


def test_a_policy_with_no_layer_norm_is_not_loaded_into_one_that_has_it(learnt, tmp_path):
    with pytest.raises(toolkit.InputError, match="Add --no-layer-norm"):
        csac.train(csac.Config(env=Ladder, init_from=learnt, replay_size=100, out=tmp_path))
