import functools
import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Discrete
from PIL import Image
from torchrl.objectives.value import GAE

import toolkit
from tests.helpers import last_checkpoint, rows, summary
from tests.tiny_games import Nim
from tests.tiny_teams import Mixed, Recall, Relay, RelayWithState, Secret, number, twice
from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.envs import EnvSource
from toolkit.learn import add_values
from toolkit.models import Team
from toolkit.recipes import mappo

SPREAD = "mpe2.simple_spread_v3:parallel_env"
SMALL = {"preset": "none", "collector": "inline", "device": "cpu", "envs": 2, "steps": 8, "frames": 32}
SMALL |= {"hidden": (8,), "minibatch": 16, "epochs": 2, "eval_episodes": 2, "env": Relay}
LEARNS = {"envs": 16, "frames": 4096, "hidden": (16,), "minibatch": 128, "epochs": 3, "lr": 0.02}
LEARNS |= {"eval_episodes": 40}
GRU = {"core": "gru", "core_size": 8, "sequence": 4}


def train(out, **settings):
    return mappo.train(mappo.Config(**SMALL | settings, out=out))


def played(batches=1, **settings):
    config = mappo.Config(**SMALL | settings)
    source = EnvSource.from_settings(vars(config))
    torch.manual_seed(0)
    team = Team.from_config(source.spaces, config)
    collector = make_collector(source, team, config)
    try:
        collector.start(0)
        results = [collector.collect() for _ in range(batches)]
    finally:
        collector.close()
    return team, results[-1].batch, results[-1].episodes


def first_episode(part, key):
    return part[key][:3, :4].reshape(3, 4).tolist()


@pytest.mark.parametrize("flags_death", [True, False])
def test_each_agent_has_its_own_presence_rewards_and_end(flags_death):
    team, batch, episodes = played(env_kwargs={"flags_death": flags_death}, gamma=0.5)
    [part] = team.split(batch).values()
    present = np.array(first_episode(part, ("collector", "mask")))
    assert present.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]]

    def own(key):
        return np.array(first_episode(part, key))[present].tolist()

    assert own("observation") == [1000, 1001, 1010, 1011, 1012, 1013, 1022, 1023]
    assert own(("next", "reward")) == [1, 1, 2, 2, 2, 2, 3, 3]
    assert own(("next", "terminated")) == [0, 1, 0, 0, 0, 0, 0, 0]
    assert own(("next", "truncated")) == [0, 0, 0, 0, 0, 1, 0, 1]
    assert own("is_init") == [1, 0, 1, 0, 0, 0, 1, 0]
    assert own("discounted_return") == [1, 1.5, 2, 3, 3.5, 3.75, 3, 4.5]
    assert episodes[0] == pytest.approx(
        {"return": 16 / 3, "return_runner": 16 / 3, "length": 4, "number": 1.5}
    )


@pytest.mark.parametrize(
    ("limit", "targets"),
    [
        (None, [1001 / 2 + 1, 1, 507.5, 508, 508.5, 509, 514.5, 515]),
        (3, [1001 / 2 + 1, 1, 507.5, 508, 508.5, 514.5]),
    ],
)
def test_a_cut_agent_bootstraps_from_its_final_observation_and_a_dead_one_does_not(
    limit, targets, monkeypatch
):
    team, batch, _ = played(critic="local", normalize=False, max_episode_steps=limit)
    policy, length = team.policies["runner"], limit or 4
    scores = policy.forward
    monkeypatch.setattr(policy, "forward", lambda inputs: (scores(inputs)[0], inputs["observation"]))
    part = GAE(gamma=0.5, lmbda=0, value_network=None)(add_values(policy, team.split(batch)["runner"]))[
        :3, :length
    ]
    assert part["value_target"][part["collector", "mask"]].flatten().tolist() == targets


@pytest.mark.parametrize("env", [Relay, RelayWithState])
def test_an_absent_agent_adds_nothing_to_a_normaliser(env):
    team, batch, _ = played(env=env, gamma=0)
    team.observe(batch)
    policy, seen = team.policies["runner"], np.array([1000, 1001, 1010, 1011, 1012, 1013, 1022, 1023])
    moments = policy.normalizer.of("observation")
    assert [moments.count, moments.mean, moments.variance] == pytest.approx([32, seen.mean(), seen.var()])
    assert policy.normalizer.return_moments.mean.item() == pytest.approx(2)
    shown = team.split(batch)["runner"]["observation/team/state"][0]
    if env is RelayWithState:
        assert shown[:4, 0].tolist() == [0, 1, 2, 3]
        assert policy.normalizer.of("observation/team/state").count == 32
    else:
        standard = (np.array([1000, 1010]) - seen.mean()) / seen.std()
        assert shown[0].tolist() == pytest.approx([*standard, 0, 1, 1, 0], abs=1e-4)


@pytest.mark.parametrize("settings", [{}, GRU, {"compile": "on"}, {"collector": "async", "workers": 1}])
def test_nothing_of_an_absent_agent_reaches_the_weights_or_the_metrics(settings, tmp_path, monkeypatch):
    clean, split = train(tmp_path / "clean", **settings).path, Team.split

    def spoiled(team, batch, ranks):
        parts = split(team, batch, ranks)
        for part in parts.values():
            for key in ("observation", "action_log_prob", ("next", "reward"), ("next", "observation")):
                part[key][~part["collector", "mask"]] = 7
        return parts

    monkeypatch.setattr(Team, "split", spoiled)
    both = clean, train(tmp_path / "spoiled", **settings).path
    torch.testing.assert_close(*(last_checkpoint(run)["model_state_dict"] for run in both))
    names = ("loss_policy", "loss_value", "entropy", "kl", "clip_fraction", "explained_variance")
    torch.testing.assert_close(
        *([rows(run)[-1][name] for name in names] for run in both), atol=1e-5, rtol=1e-4
    )


def test_advantages_are_standardised_over_present_agents(tmp_path):
    """With one update on the whole batch, the ratio is 1 and the policy's loss is minus their mean."""
    first = rows(train(tmp_path, epochs=1, minibatch=999, normalize=False).path)[0]
    assert first["loss_policy"] == pytest.approx(0, abs=1e-5)


def test_a_policy_whose_agent_never_came_is_left_as_it_was(tmp_path):
    result = train(tmp_path, share=False, max_episode_steps=1, minibatch=1)
    saved = last_checkpoint(tmp_path)
    steps = [saved["tracked"][f"learner_runner_{index}"]["state"][0]["step"] for index in range(3)]
    assert steps == [64, 64, 0]
    assert saved["model_state_dict"]["members.2.model.normalizer.moments.observation.variance"] == 1
    assert result.evaluation["return_mean"] == 1.5


@pytest.mark.parametrize(
    "settings",
    [GRU | {"steps": 4, "max_episode_steps": 3}, {"env": Mixed}, {"env": Mixed, "share": False} | GRU],
)
def test_acting_and_learning_agree_on_each_agents_log_probability(settings):
    team, batch, _ = played(2, **settings | {"normalize": False})
    for name, part in team.split(batch).items():
        part, present = add_values(team.policies[name], part), part["collector", "mask"]
        torch.testing.assert_close(part["current_log_prob"][present], part["action_log_prob"][present])


def test_an_agent_that_joins_late_starts_with_no_memory():
    team, batch, _ = played(**GRU)
    states = team.split(batch)["runner"]["core_state"].abs().sum(-1) > 0
    assert states[:3, :5].tolist() == [[0, 1, 1, 0, 0], [0, 1, 1, 1, 0], [0, 0, 0, 1, 0]]


@pytest.mark.parametrize("masks_in", ["info", "observation"])
def test_groups_with_other_spaces_and_masks_learn_side_by_side(masks_in, tmp_path):
    result = train(tmp_path, env=Mixed, env_kwargs={"masks_in": masks_in}, **LEARNS)
    scores = result.evaluation
    assert (scores["return_picker"], scores["return_slider"]) == pytest.approx((1, 1), abs=0.15)
    assert scores["return_mean"] == pytest.approx((2 * scores["return_picker"] + scores["return_slider"]) / 3)
    assert max(row["episode_return_picker"] for row in rows(tmp_path)) <= 1
    env = Mixed(masks_in)
    observations, infos = env.reset(seed=3)
    masks = {agent: info.get("action_mask") for agent, info in infos.items()}
    actions = result.policy.act(observations, masks)
    assert result.policy.act_batch([observations], [masks])[0]["picker_1"] == actions["picker_1"]
    assert result.policy.probabilities(observations, masks)["picker_1"][2] == 0
    assert sum(env.step(actions)[1].values()) == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("share", "score"), [(True, 0.5), (False, 1)])
def test_agents_that_see_the_same_can_differ_only_without_sharing(share, score, tmp_path):
    result = train(tmp_path, env=Secret, share=share, **LEARNS | {"frames": 1024})
    assert result.evaluation["return_mean"] == score
    assert result.policy.act({1: number(0)}).keys() == {1}


@pytest.mark.parametrize(("critic", "values"), [("central", [0, 10]), ("local", [5, 5])])
def test_only_a_central_critic_knows_what_another_agent_saw(critic, values, tmp_path):
    policy = train(
        tmp_path, env=Secret, env_kwargs={"told": True}, critic=critic, share=False, **LEARNS
    ).policy
    found = [policy.value({0: number(seen), 1: number(0)})[1] for seen in (-1, 1)]
    assert found == pytest.approx(values, abs=1)


def test_each_agent_remembers_its_own_cue_also_when_deployed_and_exported(tmp_path):
    result = train(tmp_path / "run", env=Recall, **LEARNS | GRU | {"frames": 8192, "gamma": 0.9})
    assert result.evaluation["return_mean"] == 1
    exported = toolkit.export(result, tmp_path / "team.onnx", also=["value"])
    assert exported.outputs["value"][0] == (2,)
    toolkit.export(result, tmp_path / "actor.onnx")
    session, env, policy = onnxruntime.InferenceSession(tmp_path / "actor.onnx"), Recall(), result.policy
    for seed in range(6):
        policy.reset()
        observations, state, total = env.reset(seed=seed)[0], np.zeros((1, 16), np.float32), 0
        while env.agents:
            actions = policy.act({agent: observations[agent] for agent in env.agents})
            inputs = {f"observation/{x}": observations.get(x, number(9))[None] for x in env.possible_agents}
            inputs["observation/team/present"] = np.int8([[x in env.agents for x in env.possible_agents]])
            *chosen, state = session.run(
                ["action/early", "action/late", "next_state"], inputs | {"state": state}
            )
            assert actions.items() <= {"early": chosen[0][0], "late": chosen[1][0]}.items()
            observations, rewards, *_ = env.step(actions)
            total += sum(rewards.values())
        assert total == 2


@pytest.mark.parametrize("file", ["team.onnx", "team.pt2"])
def test_mixed_groups_export_with_an_action_for_each_agent(file, tmp_path):
    outputs = toolkit.export(train(tmp_path / "run", env=Mixed), tmp_path / file).outputs
    assert outputs == {f"action/picker_{i}": ((), "int64") for i in (0, 1)} | {
        "action/slider": ((1,), "float32")
    }


@pytest.mark.parametrize(
    "settings",
    [{"env": SPREAD} | GRU, {"env": Recall, "steps": 7, "collector": "sync", "workers": 2}, {"env": Mixed}],
)
def test_a_resumed_run_ends_as_one_that_never_stopped(settings, tmp_path):
    settings = settings | {"lr_schedule": "constant"}
    train(tmp_path / "whole", **settings, frames=56)
    train(tmp_path / "parts", **settings, frames=28)
    train(tmp_path / "parts", **settings, frames=56, resume=True)
    weights = (last_checkpoint(tmp_path / name)["model_state_dict"] for name in ("whole", "parts"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    "collector",
    ["sync", "async", "torchrl", "server", pytest.param("ray", marks=[pytest.mark.slow, pytest.mark.ray])],
)
def test_workers_play_what_the_inline_collector_plays(collector):
    inline, other = (
        played(env=Recall, **GRU, collector=name, workers=2)[1] for name in ("inline", collector)
    )
    if collector == "server":  # it has noise of its own, and takes rows as they come
        assert other["observation/team/present"].sum(1).tolist() == [[6, 6], [6, 6]]
    else:
        torch.testing.assert_close(other.to_dict(), inline.to_dict())


@pytest.mark.parametrize("settings", [{"env": Mixed}, {"env": Recall} | GRU])
def test_the_compiled_update_equals_the_plain_one(settings, tmp_path):
    runs = [train(tmp_path / mode, compile=mode, optimizer="sgd", **settings).path for mode in ("on", "off")]
    assert [summary(run)["compiled"] for run in runs] == [True, False]
    torch.testing.assert_close(*(last_checkpoint(run)["model_state_dict"] for run in runs))


def test_agents_that_see_pictures_train_with_a_central_critic(tmp_path):
    assert train(tmp_path, env=twice("toolkit/Catch-v0")).evaluation["length_mean"] > 1


def test_the_commands_work_on_a_pettingzoo_env(cli, tmp_path):
    env = "mpe2.simple_tag_v3:parallel_env"
    status, report, _ = cli(f"check {env}")
    assert (status, "No problems found" in report) == (0, True), report
    assert "Agents of group adversary: adversary_0, adversary_1, adversary_2" in report
    assert cli(f"train mappo --env {env} --collector inline --envs 2 --steps 8 --frames 16 --out run")[0] == 0
    assert cli("resume run --frames 32 --trust-code")[0] == 0
    scores = json.loads(cli("eval run --json --trust-code --record steps.npz")[1])
    assert scores["return_mean"] == pytest.approx(
        (3 * scores["return_adversary"] + scores["return_agent"]) / 4
    )
    assert np.load(tmp_path / "steps.npz")["actions/agent_0"].shape == (250,)
    assert cli("video run --to tag.gif --trust-code --max-episode-steps 3")[0] == 0
    assert Image.open(tmp_path / "tag.gif").size == (700, 700)


def test_an_env_in_turns_is_converted_if_pettingzoo_can(tmp_path):
    both = [train(tmp_path / name, env=f"mpe2.simple_spread_v3:{name}") for name in ("env", "parallel_env")]
    assert both[0].evaluation == both[1].evaluation
    with pytest.raises(InputError, match=r"turn-based.*is_parallelizable"):
        train(tmp_path / "turns", env=Nim)


@pytest.mark.parametrize(
    "recipe", ["ppo", "sac", "dqn", "a2c", "a3c", "reinforce", "threaded_ac", "td3", "csac"]
)
def test_a_single_agent_recipe_points_here(recipe, cli, tmp_path):
    status, _, errors = cli(f"train {recipe} --env {SPREAD} --out run")
    assert (status, "Use the recipe mappo" in errors, (tmp_path / "run").exists()) == (2, True, False)


class Faulty(Relay):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, actions):
        result = super().step(actions)
        return self.change(self, *result) or result


def faulty(change):
    return {"env": functools.partial(Faulty, change)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "has one agent. Use ppo"),
        ({"frame_stack": 2}, "SuperSuit"),
        ({"collector": "device"}, "--collector device"),
        (
            {"ignore_keys": ["coins"], "env": Mixed},
            "no agent's observation has a key 'coins'. Did you mean coin",
        ),
        ({"network": "siamese"}, "--critic local"),
        (faulty(lambda env, *result: result[:4]), "five dicts"),
        (faulty(lambda env, *_: env.agents.append("ghost")), "'ghost' is not in the env's possible_agents"),
        (faulty(lambda env, seen, *_: seen.clear()), "no observation for 'runner_0'"),
        (faulty(lambda env, seen, *_: seen.update(runner_1=np.zeros(2))), "observation/runner_1 has shape"),
        (
            faulty(lambda env, seen, *_: seen.update(runner_1=number(np.nan))),
            "NaN or infinite observation/runner_1",
        ),
        (faulty(lambda env, seen, paid, *_: paid.update(runner_1=np.inf)), "reward of runner_1 is inf"),
        (
            faulty(lambda env, *result: result[4]["runner_1"].update(action_mask=[1, 0])),
            "no agent did at reset",
        ),
    ],
)
def test_bad_input_is_named(settings, message, tmp_path):
    with pytest.raises((InputError, FloatingPointError), match=message):
        train(tmp_path, **settings)


def test_a_deployed_team_names_bad_input(tmp_path):
    policy = train(tmp_path, env=Mixed, env_kwargs={"masks_in": "observation"}).policy
    assert policy.action_space["picker_0"] == Discrete(3, start=-1)
    for observations, message in [
        (number(0), "takes a dict by agent, with some of: 'picker_0'"),
        ({"slider": number(np.nan)}, "observation/slider is NaN"),
        ({"picker_1": {"coin": 0}}, "picker_1 has no action_mask"),
        ({"picker_1": {"coin": 0, "action_mask": [0, 0, 0]}}, "picker_1 allows no action"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(observations)


@pytest.mark.slow
def test_ranks_go_on_together_where_agents_come_and_go(tmp_path):
    result = train(tmp_path, ranks=2, share=False, steps=1, frames=64)
    assert (result.status, result.frames) == ("finished", 64)
