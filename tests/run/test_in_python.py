"""What a notebook's user reaches for first."""

import inspect
import pickle
import pydoc

import gymnasium
import pytest
import torch

import toolkit
from tests.helpers import small_config
from tests.tiny_envs import Counter
from toolkit.recipes import dqn, ppo, sac


def test_a_result_has_its_policy_and_needs_no_code_named_again(tmp_path, curves):
    own = {
        "env": lambda size: Counter(size),
        "env_kwargs": {"size": 4},
        "encoder": lambda _: torch.nn.Linear(1, 3),
    }
    result = ppo.train(small_config(**own, frames=32, out=tmp_path / "<b>"))
    assert result.policy is result.policy
    assert result.policy.act([0]) in (0, 1)
    assert [
        toolkit.evaluate(result, **more)["return_mean"] for more in ({}, {"env_kwargs": {"size": 2}})
    ] == [4, 2]
    assert toolkit.export(result, tmp_path / "policy.pt2").checked
    assert toolkit.compare(result).groups[0]["scores"] == [4]
    assert pickle.loads(pickle.dumps(result)) == result
    assert "&lt;b&gt;</pre><img" in result._repr_html_()


def test_a_configs_signature_and_help_show_its_settings():
    parameters = inspect.signature(ppo.Config).parameters
    assert (next(iter(parameters)), parameters["clip"].default, "given" in parameters) == ("env", 0.2, False)
    assert "tau = 0.005: How fast the target critics follow." in pydoc.render_doc(
        sac.Config, renderer=pydoc.plaintext
    )


@pytest.mark.parametrize(
    ("recipe", "theirs", "ours"),
    [
        (ppo, "learning_rate", "lr"),
        (ppo, "n_steps", "steps"),
        (dqn, "n_steps", "n_step"),
        (sac, "ent_coef", "temperature"),
    ],
)
def test_sb3s_names_point_to_ours(recipe, theirs, ours):
    with pytest.raises(toolkit.InputError, match=f"Here it is {ours}\\."):
        recipe.Config(**{theirs: 1})


def test_so_do_their_flags(cli):
    assert "Here it is --frames." in cli("train ppo --total-timesteps 5")[2]


@pytest.mark.parametrize(
    ("env", "fix"),
    [(gymnasium.make("CartPole-v1"), "gymnasium.make('CartPole-v1')"), (Counter(), "Counter(...)")],
)
def test_an_env_instance_gets_the_fix(env, fix):
    with pytest.raises(toolkit.InputError) as caught:
        ppo.Config(env=env)
    assert f"env=lambda: {fix}" in str(caught.value)
