import pytest
import torch

import toolkit
from tests.helpers import collect, small_config
from tests.simulators import LIMIT, IsaacLab, RslRl
from toolkit import InputError
from toolkit.envs import EnvSource
from toolkit.recipes import ppo, reinforce, sac

FORMS = pytest.mark.parametrize("form", [RslRl, IsaacLab])
POLICY = "observation/policy"


@FORMS
@pytest.mark.parametrize("gives_final", [False, True])
@pytest.mark.parametrize("collector", ["inline", "device"])
def test_a_time_out_is_bootstrapped_from_its_own_episode(form, gives_final, collector):
    settings = {"env": form, "env_kwargs": {"gives_final": gives_final}, "collector": collector}
    config = small_config(**settings, steps=60, log_std=0)  # with enough noise to fall
    [collected] = collect(config)[1]
    batch, after = collected.batch, collected.batch["next"]
    fell, is_cut = after["terminated"][..., 0], (after["truncated"] & ~after["terminated"])[..., 0]
    assert torch.equal(fell, batch["action"][..., 0] > 2)
    assert torch.equal(is_cut, (batch[POLICY][..., 1] == LIMIT - 1) & ~fell)
    assert fell.any()
    assert torch.equal(after[POLICY][..., 0], batch[POLICY][..., 0])  # the cue is never the next episode's
    assert after[POLICY][is_cut][:, 1].unique().tolist() == [LIMIT if gives_final else LIMIT - 1]
    assert torch.equal(batch["is_init"][..., 0], batch[POLICY][..., 1] == 0)
    assert set(collected.episodes[0]) == {"return", "length", "level", "mean.steps"}
    assert {episode["level"] for episode in collected.episodes} == {3}
    lengths, logged = ([own[name] for own in collected.episodes] for name in ("length", "mean.steps"))
    assert sum(logged) == pytest.approx(sum(lengths))


@FORMS
@pytest.mark.parametrize("collector", ["inline", "device"])
def test_it_learns_and_the_policy_needs_only_its_own_group(tmp_path, form, collector):
    settings = {"envs": 32, "steps": 10, "frames": 9_600, "minibatch": 160, "lr": 0.01, "gamma": 0.5}
    config = small_config(env=form, collector=collector, eval_every=4_800, out=tmp_path, **settings)
    assert ppo.train(config).evaluation["return_mean"] > -0.3
    assert toolkit.load_policy(tmp_path).act({"policy": [0.5, 0]})[0] == pytest.approx(0.5, abs=0.25)


def test_a_simulator_with_no_reset_can_still_begin_a_new_episode():
    env = EnvSource(RslRl).make()
    env.reset(seed=0)
    assert env.step([0.0])[0]["policy"][1] == 1
    assert env.reset()[0]["policy"][1] == 0


@FORMS
def test_check_takes_it(form):
    report = toolkit.check_env(form)
    assert (report.errors, report.warnings) == ([], [])


def test_a_recipe_that_cannot_keep_the_critics_group_from_its_policy_says_what_to_add(tmp_path):
    class Bounded(RslRl):
        clip_actions = 1.0

    settings = {"env": Bounded, "frames": 40, "eval_episodes": 1, "device": "cpu"}
    for recipe, more in ((sac, {"hidden": (8,), "warm_up": 20}), (reinforce, {"ranks": 1})):
        with pytest.raises(InputError, match="--ignore-keys critic"):
            recipe.train(recipe.Config(**settings, **more, out=tmp_path / "refused"))
        config = recipe.Config(**settings, **more, ignore_keys=["critic"], out=tmp_path / recipe.__name__)
        assert recipe.train(config).status == "finished"


def test_an_older_form_is_named():
    class Older(RslRl):
        def get_observations(self):
            return self.shown["policy"], {}

    with pytest.raises(InputError, match="as rsl_rl 3 and later do"):
        ppo.train(small_config(env=Older))
