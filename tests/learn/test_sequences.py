"""Replay for an agent with a core, against the same agent stepped through its episodes."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformAction
from hypothesis import given
from hypothesis import strategies as st

import toolkit
from tests.helpers import last_checkpoint, rows, summary
from tests.learn.test_replay import Numbered, filled
from tests.recipes.test_off_policy import named, train
from tests.tiny_envs import Counter, Recall
from toolkit.learn import add_features
from toolkit.learn.replay.sequences import sequence_errors
from toolkit.recipes import csac, dqn, sac, td3

CORE = {"core": "gru", "core_size": 3, "minibatch": 12}


class Small(Numbered):
    """Its ids stay where a core can tell them apart."""

    def show(self):
        shown = super().show()
        return shown | {"id": np.float32([self.id % 997 / 100])}


def played_features(agent, batches):
    """By each observation's id, from the present weights, and with a memory of its whole episode."""
    found = {}
    for steps in torch.cat(batches, 1):
        for step in steps.unsqueeze(1):
            if step["is_init"]:
                state = torch.zeros(1, agent.front.state_size)
            features, state = agent.front.step(agent.by_leaf(step), state)
            following, _ = agent.front.step(agent.by_leaf(step["next"]), state)
            found[id_of(step)], found[id_of(step["next"])] = features[0], following[0]
    return found


def id_of(step):
    return step["observation", "id"].flatten()[-1].item()


@given(
    envs=st.integers(1, 2),
    frame_stack=st.integers(1, 2),
    n_step=st.integers(1, 3),
    sequence=st.sampled_from([3, 4]),
    core=st.sampled_from(["gru", "lstm"]),
    is_stale=st.booleans(),
)
@torch.no_grad()
def test_both_sides_get_the_features_that_acting_would_give(is_stale, **settings):
    """Stored states will do while the weights stand still. Once they move, a whole episode's burn-in does."""
    memory, batches, _ = filled(4, env=Small, core_burn_in=6 if is_stale else 1, **CORE | settings)
    agent = memory._agent
    for weight in agent.front.parameters() if is_stale else ():
        weight += torch.randn_like(weight) / 3
    expected = played_features(agent, batches)
    samples = add_features(agent, memory.sample(48), settings["n_step"])
    assert samples.shape == (48 // settings["sequence"], settings["sequence"])
    for step in samples[samples["priority_weight"] > 0]:
        torch.testing.assert_close(step["features"], expected[id_of(step)])
        torch.testing.assert_close(step["next", "features"], expected[id_of(step["next"])])


def test_every_step_of_an_episode_counts_alike_and_has_its_n_step_return():
    memory = filled(5, env_kwargs={"length": 6}, sequence=4, n_step=2, gamma=0.5, **CORE)[0]
    samples = memory.sample(40_000).reshape(-1)
    weights, shown = samples["priority_weight"], samples["observation"].flatten().long()
    assert (torch.bincount(shown, weights) / weights.sum()).tolist() == pytest.approx(
        [1 / 6] * 6 + [0], abs=0.01
    )
    real = samples[weights > 0]
    assert real["next", "reward"].equal(torch.where(real["observation"] == 5, 1, 1.5))


def test_a_sequences_priority_is_mostly_its_largest_error_and_leaves_out_padding():
    errors = sequence_errors(np.array([1.0, -3, 100, 2, 2, 2]), np.array([[1, 2, 0], [1, 1, 1]]))
    assert errors.tolist() == pytest.approx([0.9 * 3 + 0.1 * 2, 2])


def test_sequences_are_drawn_by_their_errors():
    memory = filled(2, env_kwargs={"length": 6}, sequence=2, priority=1, replay_ratio=100, **CORE)[0]
    for samples in memory.samples(12):
        samples["td_error"] = (samples["observation"][..., 0] == 3).float()
    starts = memory.sample(400)["observation"][:, 0, 0]
    assert set(starts.tolist()) == {2, 3}


def pushed_recall():
    return TransformAction(Recall(), lambda push: 0 if push[0] > 0 else -1, Box(-1, 1, (1,)))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (
            dqn,
            {
                "env": Recall,
                "core": "lstm",
                "n_step": 1,
                "target_every": 32,
                "epsilon_frames": 300,
                "priority": 0.5,
            },
        ),
        (sac, {"env": Recall, "core": "gru", "temperature": 0.1, "n_step": 2}),
        (sac, {"env": pushed_recall, "core": "gru", "temperature": 0.1, "quantiles": 3, "drop": 0}),
        (csac, {"env": Recall, "core": "gru", "n_step": 2}),
        (csac, {"env": pushed_recall, "core": "lstm", "n_step": 1, "priority": 0.5}),
        (td3, {"env": pushed_recall, "core": "gru", "noise": 0.5, "burn_in": 10}),
        pytest.param(
            sac, {"env": pushed_recall, "core": "lstm", "collector": "async"}, marks=pytest.mark.slow
        ),
        pytest.param(
            dqn,
            {"env": Recall, "core": "gru", "n_step": 1, "ranks": 2, "frames": 1600},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_learns_to_repeat_what_it_saw_a_step_ago(tmp_path, recipe, settings):
    options = {
        "frames": 800,
        "lr": 0.005,
        "sequence": 2,
        "core_size": 8,
        "eval_episodes": 20,
        "compile": "on",
    }
    assert train(recipe, tmp_path, **options | settings).evaluation["return_mean"] == 1
    assert summary(tmp_path)["compiled"]


@pytest.mark.parametrize("recipe", [sac, td3], ids=named)
def test_the_actors_loss_does_not_train_the_core(tmp_path, recipe):
    """After one update, the core is the same whether or not the actor sat it out."""
    options = {
        "env": pushed_recall,
        "core": "gru",
        "sequence": 2,
        "frames": 48,
        "optimizer": "sgd",
        "lr": 0.1,
    }
    options["replay_ratio"] = 2 if recipe is sac else 4
    both = []
    for burn_in in (0, 5):
        train(recipe, tmp_path / str(burn_in), burn_in=burn_in, **options)
        both.append(last_checkpoint(tmp_path / str(burn_in))["model_state_dict"])
    differing = {name.partition(".")[0] for name in both[0] if not both[0][name].equal(both[1][name])}
    assert differing == {"policy"}


def test_its_policy_remembers_when_loaded_and_exported(tmp_path):
    pytest.importorskip("onnxruntime")
    result = train(
        sac, tmp_path / "run", env="Pendulum-v1", core="lstm", sequence=4, frames=64, noise_steps=2
    )
    policy = toolkit.load_policy(result.path)
    first, second = policy.act([1, 0, 0]), policy.act([1, 0, 0])
    policy.reset()
    assert policy.act([1, 0, 0]) == first != second
    assert "state" in str(toolkit.export(result.path, tmp_path / "policy.onnx"))


def test_td3s_logged_value_leaves_out_padding(tmp_path):
    """With no discount every step is worth 1, and three of four in a sequence are padding."""
    settings = {
        "env_kwargs": {"length": 1, "actions": Box(-1, 1, (1,))},
        "gamma": 0,
        "frames": 640,
        "lr": 0.01,
    }
    train(td3, tmp_path, env=Counter, core="gru", sequence=4, core_size=4, **settings)
    assert rows(tmp_path)[-1]["q_value"] == pytest.approx(1, abs=0.02)
