"""`--frame-size`."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import toolkit
from tests.helpers import small_config
from toolkit.envs import EnvSource
from toolkit.recipes import ppo


class Halves(gymnasium.Env):
    """A picture that is 200 on its left and 100 on its right, beside a vector."""

    action_space = Discrete(2)

    def __init__(self, shape=(240, 320, 3), across=1):
        self.observation_space = Dict(view=Dict(camera=Box(0, 255, shape, np.uint8)), speed=Box(0, 1, (1,)))
        self.picture = np.full(shape, 100, np.uint8)
        np.moveaxis(self.picture, across, 0)[: shape[across] // 2] = 200

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"view": {"camera": self.picture.copy()}, "speed": np.float32([1])}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


@pytest.mark.parametrize(
    ("shape", "across", "expected"),
    [
        ((240, 320, 3), 1, (32, 32, 3)),
        ((3, 64, 64), 2, (3, 32, 32)),
        ((20, 64), 1, (20, 32)),
        ((2, 64, 64, 3), 2, (2, 32, 32, 3)),
    ],
)
def test_any_image_shrinks_and_keeps_its_layout(shape, across, expected):
    env = EnvSource(Halves, {"shape": shape, "across": across}, frame_size=32).make()
    observation, _ = env.reset(seed=0)
    picture = np.moveaxis(observation["view"]["camera"], across, 0)
    assert observation["view"]["camera"].shape == expected
    assert env.observation_space.contains(observation)
    assert (np.unique(picture[:15]).tolist(), np.unique(picture[17:]).tolist()) == ([200], [100])


def test_a_run_trains_and_evaluates_on_the_small_frames(tmp_path):
    result = ppo.train(small_config(env=Halves, frame_size=16, frame_stack=2, frames=32, out=tmp_path))
    assert result.policy.observation_space["view"]["camera"].shape == (2, 16, 16, 3)
    assert toolkit.evaluate(result, episodes=1)["return_mean"] == 1


def test_check_objects_to_a_wide_layer_until_the_frames_are_shrunk():
    wide, small = (str(toolkit.check_env(Halves, frame_size=size)) for size in (None, 84))
    assert "A layer has 59,905 inputs" in wide
    assert "--frame-size 84" in wide
    assert "A layer has" not in small


def test_a_dot_on_a_grid_of_zeros_and_ones_survives():
    def grid():
        dot = np.zeros((64, 64), np.uint8)
        dot[31, 31] = 1
        return gymnasium.wrappers.TransformObservation(Halves(), lambda _: dot, Box(0, 1, (64, 64), np.uint8))

    picture, _ = EnvSource(grid, frame_size=16).make().reset(seed=0)
    assert picture.sum() == pytest.approx(255 / 16, abs=2)


def test_frames_too_large_for_a_batch_are_pointed_to_the_flag():
    with pytest.raises(toolkit.InputError, match="--frame-size"):
        ppo.train(small_config(env=Halves, envs=1000, steps=10_000))
