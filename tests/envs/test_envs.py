import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from tests.helpers import collect, make_model, small_config
from tests.tiny_envs import Counter, Faulty
from toolkit import InputError
from toolkit.collect.assignment import Assignment
from toolkit.collect.rollout import Rollout
from toolkit.envs import BatchedEnv, EnvSource
from toolkit.parallel import Ranks
from toolkit.parallel.seeds import Stream, derive_seed

ENV_FILE = """
import gymnasium
from tests.tiny_envs import Counter
class Mine(Counter): pass
def make(length=3): return Mine(length)
gymnasium.register("{id}", Mine)
"""


@pytest.mark.parametrize("collector", ["inline", "async"])
@pytest.mark.parametrize(
    "form", ["module:Id", "module:callable", "file:callable", "file:Id", "lambda", "parent"]
)
def test_every_form_of_env_works_here_and_in_workers(tmp_path, monkeypatch, form, collector):
    name = f"env_{form.replace(':', '_')}_{collector}"
    file = tmp_path / f"{name}.py"
    file.write_text(ENV_FILE.format(id=f"{name}-v0"))
    monkeypatch.syspath_prepend(tmp_path)
    gymnasium.register(f"{name}_parent-v0", lambda length: Counter(length))
    env = {
        "module:Id": f"{name}:{name}-v0",
        "module:callable": f"{name}:make",
        "file:callable": f"{file}:make",
        "file:Id": f"{file}:{name}-v0",
        "lambda": lambda length: Counter(length),
        "parent": f"{name}_parent-v0",
    }[form]
    _, [collected] = collect(small_config(env=env, env_kwargs={"length": 2}, collector=collector, workers=1))
    assert collected.episodes == [{"return": 2, "length": 2, "depth": 7}] * 16


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.Autoreset])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_no_transition_joins_two_episodes(wrap, end):
    _, [collected] = collect(small_config(env=lambda: wrap(Counter(end=end)), steps=4))
    row = collected.batch[0]
    pairs = torch.cat([row["observation"], row["next", "observation"]], -1)
    assert pairs.tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]
    assert row["next", end].flatten().tolist() == [False, False, True, False]
    assert row["is_init"].flatten().tolist() == [True, False, False, True]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_the_fast_rollout_equals_torchrls_collector(env):
    config = small_config(env=env, steps=40, max_episode_steps=15)
    source, model = make_model(config)
    assignment = Assignment.for_learner(source, config, Ranks())
    fast = Rollout(assignment.make_envs(), assignment, model).play(0)
    actions = iter([fast["action"][:, 0], *fast["action"].unbind(1)])  # the collector tries its policy once

    def replay(step):
        action = next(actions)
        return step.set("action", action).set("action_log_prob", model.actor.get_dist(step).log_prob(action))

    batched = BatchedEnv(source, assignment.seeds(Stream.ENV))
    plain = next(iter(Collector(batched, replay, frames_per_batch=160, trust_policy=True)))
    assert fast["next", "done"].any()
    for key in set(fast.keys(True, True)) - {"env", "policy_version", "discounted_return"}:
        torch.testing.assert_close(fast[key], plain[key], msg=str(key))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_specs_describe_the_data(env):
    batched = BatchedEnv(EnvSource(env), [1, 2, 3])
    check_env_specs(batched)
    assert batched.rollout(5).shape == (3, 5)


@pytest.mark.parametrize(
    "space",
    [Discrete(3, start=-1), Box(np.float32([-np.inf, 0]), np.float32([np.inf, 1])), Box(0, 3, (2, 2), int)],
)
def test_the_env_gets_only_legal_actions(space):
    _, [collected] = collect(small_config(env=Counter, env_kwargs={"actions": space}, steps=30))
    sent = EnvSource(Counter, {"actions": space}).spaces.env_actions(
        collected.batch["action"].flatten(0, 1).numpy()
    )
    assert all(space.contains(action) for action in sent)
    assert len(np.unique(sent)) >= 3


def test_seeds_give_different_repeatable_streams_apart_from_evaluations():
    def starts(seed):
        return collect(small_config(seed=seed))[1][0].batch["observation"][:, 0].tolist()

    evaluation = [
        gymnasium.make("CartPole-v1").reset(seed=derive_seed(0, Stream.EVALUATION, i))[0] for i in range(4)
    ]
    assert len({tuple(start) for start in [*starts(0), *starts(1), *(o.tolist() for o in evaluation)]}) == 12
    assert starts(0) == starts(0)


@pytest.mark.parametrize("key", ["observation", "reward"])
def test_a_nan_is_named_with_its_env_and_step(key):
    with pytest.raises(FloatingPointError, match=f"Env 0 gave a NaN or infinite {key} at step 2"):
        collect(small_config(env=Faulty, env_kwargs={"fault": key, "after": 4}))


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("no_such_module:Env-v0", {}, "Cannot import no_such_module"),
        ("missing.py:make", {}, "no file missing.py"),
        ("tests.tiny_envs:Conter", {}, "Did you mean Counter"),
        ("CartPole-v1", {"gravity": 1}, "gravity.*--env-kwargs"),
        (dict, {}, "not one env with reset and step"),
    ],
)
def test_a_bad_env_is_refused(env, kwargs, message):
    with pytest.raises(InputError, match=message):
        EnvSource(env, kwargs)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(InputError, match=r'pip install "\.\[box2d\]"'):
        EnvSource("LunarLander-v3")
