import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import toolkit
from tests.helpers import collect, small_config
from toolkit.envs import EnvSource
from toolkit.recipes import ppo

PONG = {"env": "ALE/Pong-v5", "atari": True}
BATCHED = PONG | {"vectorized": True, "frame_stack": 4, "envs": 2}


def source_of(**settings):
    return EnvSource.from_settings(vars(small_config(**settings)))


@pytest.mark.parametrize(("settings", "side"), [({}, 84), ({"frame_size": 42}, 42)])
def test_frames_are_skipped_shrunk_and_grey(settings, side):
    env = source_of(**PONG | settings).make()
    _, before = env.reset(seed=0)
    observation, *_, after = env.step(0)
    assert observation.shape == (side, side)
    assert after["episode_frame_number"] - before["episode_frame_number"] == 4


@pytest.mark.parametrize(("frame_size", "frame_stack"), [(84, 4), (42, 1)])
def test_the_vector_env_shows_and_pays_what_the_wrapped_env_does(frame_size, frame_stack):
    sizes = {"frame_size": frame_size, "frame_stack": frame_stack}
    source = source_of(**BATCHED | sizes, env_kwargs={"repeat_action_probability": 0.0})
    vector, env = source.make_vector(1), source.make()
    start = vector.reset(seed=3)[1]["episode_frame_number"][0]
    while env.reset()[1]["episode_frame_number"] != start:  # until it draws as many no-ops
        pass
    total = 0
    for step, action in enumerate(np.random.default_rng(0).integers(6, size=200)):
        (seen,), (reward,), *_ = vector.step(np.array([action]))
        expected, expected_reward, *_ = env.step(action)
        assert reward == expected_reward
        assert step < frame_stack or np.abs(seen.astype(int) - expected).max() <= 1
        total += reward
    assert total < 0


def test_a_cut_episode_keeps_its_last_frames_and_the_next_begins_with_copies_of_its_first():
    [collected] = collect(small_config(**BATCHED, steps=64, max_episode_steps=40))[1]
    before, after = collected.batch["observation"], collected.batch["next", "observation"]
    assert [episode["length"] for episode in collected.episodes] == [40, 40]
    assert collected.batch["next", "truncated"].nonzero()[:, 1].tolist() == [39, 39]
    assert torch.equal(after[:, :, :-1], before[:, :, 1:])
    assert (before[:, 40] == before[:, 40, :1]).all()
    assert not torch.equal(before[:, 40], after[:, 39])


@pytest.mark.slow
def test_training_has_the_games_scores_and_the_video_its_screen(tmp_path):
    settings = BATCHED | {"env": "ALE/Asterix-v5", "frame_size": 42, "reward_clip": 1}
    [collected] = collect(small_config(**settings, steps=500))[1]
    returns = [episode["return"] for episode in collected.episodes]
    assert max(returns) >= 50
    assert {score % 50 for score in returns} == {0}
    ppo.train(small_config(**settings, out=tmp_path, eval_episodes=1, max_episode_steps=20))
    with Image.open(toolkit.record_video(tmp_path, tmp_path / "a.gif")) as picture:
        assert picture.size == (2 * 160, 2 * 210)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "needs an Atari env"),
        ({"env_kwargs": {"mode": 1}}, "cannot take mode=1"),
        ({"wrappers": ["FlattenObservation"]}, "takes no --wrappers"),
        ({"collector": "torchrl"}, "Leave out --vectorized"),
        ({"env_backend": "envpool"}, "For Atari, --vectorized"),
    ],
)
def test_what_the_vector_env_cannot_do_is_refused(settings, message):
    with pytest.raises(toolkit.InputError, match=message):
        source_of(**BATCHED | settings)


@pytest.mark.slow
def test_minatar_trains_by_id_in_workers_and_has_a_video(tmp_path):
    result = ppo.train(small_config(env="MinAtar/Breakout-v1", collector="sync", out=tmp_path))
    assert result.policy.act(gymnasium.make("MinAtar/Breakout-v1").reset()[0]) in range(3)
    with Image.open(toolkit.record_video(tmp_path, tmp_path / "a.gif")) as picture:
        assert np.asarray(picture.convert("RGB")).max() > 128
