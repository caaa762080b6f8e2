"""The off-policy replay memory, against hand-computed values and against the batches that it was given."""

import collections
import contextlib
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny_envs import Counter, Line
from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.envs import EnvSource
from toolkit.learn import Replay
from toolkit.learn.replay import memory as replay_module
from toolkit.learn.replay.priorities import Priorities
from toolkit.recipes import dqn
from toolkit.run.building import make_agent


class Numbered(gymnasium.Env):
    """No two observations are alike, and episodes take 1 to 6 steps and end either way."""

    observation_space = Dict(id=Box(0, np.inf, (1,)), image=Box(0, 255, (3, 3, 1), np.uint8))
    action_space = gymnasium.spaces.Discrete(3)
    ids = itertools.count()

    def show(self):
        self.id = next(self.ids)
        return {"id": np.float32([self.id]), "image": np.full((3, 3, 1), self.id % 256, np.uint8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 7)
        return self.show(), {"action_mask": [1, self.id % 2, 0]}

    def step(self, action):
        self.left -= 1
        shown, over = self.show(), self.left == 0
        ends = (over and self.id % 2 == 0, over and self.id % 2 == 1)
        return shown, float(self.id % 7), *ends, {"action_mask": [1, self.id % 2, 0]}


def filled(batches=1, **settings):
    """A memory that has been given that many batches, the batches, and a function that makes a new memory."""
    base = {"preset": "none", "env": Counter, "envs": 1, "steps": 6, "replay_size": 100, "warm_up": 0}
    config = dqn.Config(**base | {"normalize": False, "normalize_rewards": False, "n_step": 1} | settings)
    source = EnvSource.from_settings(vars(config))
    agent = make_agent(
        config, source.spaces, dqn.make_policy, {"hidden": (), "layer_norm": False, "duelling": False}
    )
    memory, given = Replay(agent, config, source), []
    with contextlib.closing(make_collector(source, agent, config, random_frames=10**6)) as collector:
        collector.start(0)
        for _ in range(batches):
            given.append(collector.collect().batch)
            memory.extend(given[-1])
    return memory, given, lambda: Replay(agent, config, source)


def distinct(samples, *keys):
    return sorted({tuple(row) for row in torch.cat([samples[key].float() for key in keys], 1).tolist()})


STEP = (
    "observation",
    ("next", "reward"),
    ("next", "observation"),
    "steps_to_next_obs",
    ("next", "terminated"),
)


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_n_steps_stop_at_an_episodes_end_and_only_a_time_limit_bootstraps(end):
    memory = filled(2, env_kwargs={"length": 4, "end": end}, steps=2, n_step=3, gamma=0.5)[0]
    over = end != "truncated"
    expected = [(0, 1.75, 3, 3, False), (1, 1.75, 4, 3, over), (2, 1.5, 4, 2, over), (3, 1, 4, 1, over)]
    assert distinct(memory.sample(200), *STEP) == expected


def test_the_newest_steps_take_fewer_rewards_until_more_have_come():
    memory = filled(env_kwargs={"length": 9}, steps=2, n_step=3, gamma=1)[0]
    assert distinct(memory.sample(100), *STEP) == [(0, 2, 2, 2, False), (1, 1, 2, 1, False)]


@given(
    envs=st.integers(1, 3),
    steps=st.integers(1, 4),
    frame_stack=st.integers(1, 3),
    n_step=st.integers(1, 4),
    spare=st.integers(0, 40),
    priority=st.sampled_from([0, 0.5]),
)
def test_every_sample_is_what_the_batches_held(spare, **settings):
    size = settings["envs"] * settings["steps"] * (1 + settings["frame_stack"]) + spare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_module, "_PAGE_BYTES", 200)  # so that the rows wrap round
        memory, batches, new = filled(15, env=Numbered, replay_size=size, gamma=0.5, **settings)
        (restored := new()).load_state_dict(memory.state_dict())
    whole, samples = torch.cat(batches, 1), memory.sample(40 * memory.frames)
    ids, known = (
        samples["observation", "id"].flatten(1)[:, -1],
        whole["observation", "id"].flatten(2)[..., -1],
    )
    assert len(ids.unique()) == memory.frames == restored.frames
    for index in np.unique(ids, return_index=True)[1].tolist():
        [[env, first]], sample = (known == ids[index]).nonzero().tolist(), samples[index]
        window = whole[env, first : first + settings["n_step"]]
        window = window[: [*window["next", "done"].flatten().tolist()[:-1], True].index(True) + 1]
        reward = sum(0.5**age * reward for age, reward in enumerate(window["next", "reward"]))
        expected = window[0].set("next", window[-1]["next"].set("reward", reward))
        for key, value in sample.exclude("steps_to_next_obs", "priority_weight").items(True, True):
            torch.testing.assert_close(value, expected[key], msg=str(key))
    restored.sample(1)
    assert (restored.sample(50) == memory.sample(50)).all()


def test_a_stack_of_images_is_kept_as_single_uint8_frames():
    memory = filled(env=Numbered, frame_stack=4)[0]
    column = memory._log.columns["observation", "image"]
    assert (column.dtype, column.shape[1:]) == (np.uint8, (3, 3, 1))
    assert sum(own.ndim == 4 for own in memory._log.columns.values()) == 1


def test_a_step_that_does_not_follow_the_last_is_not_joined_to_it():
    _, batches, new = filled(3, env_kwargs={"length": 9}, steps=1, n_step=2, gamma=1)
    memory = new()
    memory.extend(batches[0])
    memory.extend(batches[2])
    assert distinct(memory.sample(50), *STEP) == [(0, 1, 1, 1, False), (2, 1, 3, 1, False)]


def test_steps_that_a_vector_env_spends_on_resetting_stay_out():
    def make(num_envs):
        return gymnasium.vector.SyncVectorEnv([Counter] * num_envs)

    samples = filled(4, env=make, envs=2, steps=3)[0].sample(200)
    assert distinct(samples, "observation", ("next", "observation")) == [(0, 1), (1, 2), (2, 3)]


def test_the_ratio_holds_after_the_warm_up():
    memory = filled(5, warm_up=12, replay_ratio=2.5)[0]
    assert [len(samples) for samples in memory.samples(20)] == [40]  # of 3 * 6 * 2.5
    assert [len(samples) for samples in memory.samples(5)] == [5]


def test_priorities_set_the_chances_and_the_weights():
    memory = filled(steps=3, priority=0.5, replay_ratio=100, frames=6)[0]
    for samples in memory.samples(300):
        assert samples["priority_weight"].unique().tolist() == [1]
        samples["td_error"] = torch.tensor([1.0, 4, 25])[samples["observation"].long()]
    samples = memory.sample(8000)
    counts = collections.Counter(samples["observation"].flatten().tolist())
    assert [counts[shown] / 8000 for shown in range(3)] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.02)
    weights = samples["priority_weight"].unique().flip(0)
    # Half of the frames have been played, so the correction is halfway from 0.4 to 1.
    assert (weights / weights[0]).tolist() == pytest.approx([1, 2**-0.7, 5**-0.7], rel=1e-4)


def test_a_new_step_gets_the_highest_priority_and_an_empty_place_none():
    priorities = Priorities(1000, 1)
    priorities.learn(np.array([3, 999]), np.array([-3.0, 1]))
    priorities.set(np.array([500]), priorities.highest)
    counts = collections.Counter(priorities.draw(np.random.default_rng(0), 7000).tolist())
    assert counts == pytest.approx({3: 3000, 500: 3000, 999: 1000}, rel=0.08)


def test_priorities_need_the_errors():
    with pytest.raises(RuntimeError, match="must set td_error"):
        list(filled(priority=0.5)[0].samples(4))


class Rightward(Line):
    """Goes 0, 1, 2, 3 whatever it is told, and is cut there, short of its goal."""

    def reset(self, **options):
        self.place, self.goal = 0, 9
        return self.show(), {}

    def step(self, action):
        shown, reward, *_ = super().step(1)
        return shown, reward, False, self.place == 3, {}


class OneAtATime(Rightward):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0.5)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


GOAL = (("observation", "achieved_goal"), ("observation", "desired_goal"), ("next", "reward"))
GOAL += (
    ("next", "terminated"),
    ("next", "observation", "achieved_goal"),
    ("next", "observation", "desired_goal"),
)


@pytest.mark.parametrize("env", [Rightward, OneAtATime])
def test_hindsight_aims_at_what_followed_and_pays_and_ends_by_the_new_goal(env):
    samples = filled(2, env=env, steps=3, hindsight=1, n_step=2, gamma=0.5)[0].sample(400)
    assert distinct(samples, *GOAL) == [
        (0, 1, 0, True, 1, 1),
        (0, 2, -1, True, 2, 2),
        (0, 3, -1.5, False, 2, 3),
        (1, 2, 0, True, 2, 2),
        (1, 3, -1, True, 3, 3),
        (2, 3, 0, True, 3, 3),
    ]


def test_hindsight_leaves_the_other_samples_their_goal():
    goals = filled(env=Rightward, hindsight=0.75)[0].sample(2000)["observation", "desired_goal"]
    assert (goals == 9).float().mean() == pytest.approx(0.25, abs=0.03)


def test_hindsight_names_what_an_env_lacks():
    class NeedsInfo(Rightward):
        def compute_reward(self, achieved, desired, info):
            return info["distance"]

    with pytest.raises(InputError, match="needs a goal env"):
        filled(hindsight=0.5)
    with pytest.raises(InputError, match=r"compute_reward failed.*empty info"):
        filled(env=NeedsInfo, hindsight=0.5)
    with pytest.raises(InputError, match=r"A step paid -0\.1, but the env's compute_reward gives -1"):
        filled(env=Rightward, hindsight=0.5, wrappers=["ClipReward(min_reward=-0.1)"])


def test_on_disk_it_gives_the_same_and_leaves_no_file(tmp_path):
    plain, mapped = (filled(30, n_step=2, replay_dir=folder)[0] for folder in (None, tmp_path))
    assert (plain.sample(100) == mapped.sample(100)).all()
    assert isinstance(mapped._log.columns["observation"].base, np.memmap)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay_size": 10**12}, r"need about .* GiB, and this machine has .*--replay-dir"),
        ({"replay_size": 10**15, "replay_dir": "."}, r"need about .* GiB free"),
        ({"replay_dir": "nowhere"}, "Name a folder that exists"),
        ({"replay_size": 11}, "at least 12"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        filled(**settings)
