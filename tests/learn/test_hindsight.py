"""Relabelled steps pay and end as the env would."""

import numpy as np
import pytest

from tests.learn.test_replay import filled
from tests.tiny_envs import Line
from toolkit import InputError

REWARD, ENDED = ("next", "reward"), ("next", "terminated")


class Unsaid(Line):
    compute_terminated = None


class Endless(Unsaid):
    def step(self, action):
        shown, reward, _, *rest = super().step(action)
        return shown, reward, False, *rest


class Dense(Unsaid):
    def step(self, action):
        shown = super().step(action)[0]
        distance = abs(self.place - self.goal)
        return shown, -float(distance), distance <= 1, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]


class Bumpy(Line):
    steps = 0

    def step(self, action):
        shown, reward, *rest = super().step(action)
        self.steps += 1
        return shown, reward - 3 * (self.steps == 20), *rest


class Tolerant(Line):
    tolerance = 1.5

    def step(self, action):
        shown = super().step(action)[0]
        return shown, float(self.compute_reward(*shown.values(), {})), False, False, {}

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.abs(achieved - desired)[..., 0] < self.tolerance)


def gaps(samples):
    return (samples["next", "observation", "achieved_goal"] - samples["observation", "desired_goal"]).abs()


@pytest.mark.parametrize(("env", "goal_ends"), [(Unsaid, True), (Endless, False)])
def test_with_no_rule_for_ends_they_follow_the_goal_if_played_ones_did(env, goal_ends):
    memory, _, make_another = filled(15, env=env, hindsight=0.8, max_episode_steps=8)
    (resumed := make_another()).load_state_dict(memory.state_dict())
    samples = resumed.sample(500)
    assert (samples[REWARD] == 0).sum() > 100
    assert samples[ENDED].equal((gaps(samples) == 0) & goal_ends)


@pytest.mark.parametrize(
    ("env", "message"), [(Dense, "give it compute_terminated"), (Bumpy, "A step paid -")]
)
def test_what_cannot_be_relabelled_is_refused_whenever_it_shows(env, message):
    with pytest.raises(InputError, match=message):
        filled(15, env=env, hindsight=0.8, max_episode_steps=8)


def test_every_sample_pays_by_the_envs_present_settings():
    memory, batches, _ = filled(8, env=Tolerant, hindsight=0.5, max_episode_steps=8)
    memory._hindsight._env.changes |= {"tolerance": 0.5}
    memory.extend(batches[0])  # as from a worker that has yet to hear of it
    samples = memory.sample(500)
    assert (gaps(samples) == 1).any()
    assert samples[REWARD].equal((gaps(samples) == 0).float())
