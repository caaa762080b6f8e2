import threading
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

import toolkit
from tests.helpers import last_checkpoint, make_model, rows, summary, wait_until
from tests.tiny_envs import Counter, Faulty, Match
from toolkit.collect import replay_collector
from toolkit.errors import WorkerFailed
from toolkit.learn import Learner, ReplayMemory
from toolkit.recipes import threaded_ac


def config(**settings):
    small = {"envs": 4, "steps": 4, "frames": 64, "minibatch": 16, "hidden": (8,), "eval_episodes": 2}
    return threaded_ac.Config(**small | {"preset": "none", "device": "cpu", "log_every": 0} | settings)


def test_vtrace_against_a_hand_computed_case():
    def column(*values):
        return torch.tensor(values).reshape(1, 2, 1)

    after = {"state_value": column(2.0, 4.0), "reward": column(1.0, 1.0)}
    after |= {"done": column(False, False), "terminated": column(False, False)}
    log_probs = {
        "current_log_prob": torch.tensor([[0.25, 0.8]]).log(),
        "action_log_prob": torch.full((1, 2), 0.5).log(),
    }
    batch = threaded_ac.add_vtrace(
        TensorDict({"state_value": column(1.0, 2.0), "next": after, **log_probs}, [1, 2]), 0.5
    )
    # The weights are 0.5, and 1.6 cut to 1. Both TD errors are 1.
    assert batch["value_target"].flatten().tolist() == pytest.approx([1 + 0.5 + 0.5 * 0.5 * 1, 3])
    assert batch["advantage"].flatten().tolist() == pytest.approx([0.5 * (1 + 0.5 * 3 - 1), 1])


def test_the_actors_advantages_lose_their_weighted_mean():
    ratio, errors = torch.tensor([0.5, 1.5, 100]), torch.tensor([2.0, -4, 3])
    mean = (0.5 * 2 - 1.5 * 4 + 20 * 3) / 22
    expected = [0.5 * (2 - mean), 1.5 * (-4 - mean), 20 * (3 - mean)]
    assert threaded_ac.without_drift(ratio.clamp(max=1) * errors, ratio).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("collector", ["thread", "inline"])
def test_it_learns_a_known_answer(tmp_path, collector, device):
    threaded_ac.train(
        config(env=Match, collector=collector, device=device, frames=600, lr=0.01, out=tmp_path)
    )
    assert toolkit.evaluate(tmp_path, env=Match)["success"] == 1


def test_the_thread_explores_on_whole_versions_and_stays_one_batch_ahead():
    settings, stored = config(env=Counter, steps=50), []
    source, model = make_model(settings)
    collector = replay_collector(source, model, settings, stored.append, threaded=True)
    versions = [{name: tensor.clone() for name, tensor in model.state_dict().items()}]
    collector.start(0)
    with set_exploration_type(ExplorationType.DETERMINISTIC):  # as every loss does while it runs
        for taken in range(1, 5):
            collector.collect()
            with torch.no_grad():  # an update, while the thread is acting
                for parameter in model.parameters():
                    parameter += 0.02 * torch.randn_like(parameter)
                    time.sleep(0.005)
            versions.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
            collector.update_weights()
            wait_until(lambda taken=taken: len(stored) > taken)
            time.sleep(0.05)
            assert len(stored) == taken + 1
    collector.close()
    for batch in stored:
        model.load_state_dict(versions[batch["policy_version"][0, 0]])
        torch.testing.assert_close(
            model.actor.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"]
        )
        assert 0.3 < (batch["action"] == model(batch)[0].argmax(-1, keepdim=True)).float().mean() < 0.75


@pytest.mark.parametrize(("ratio", "updates"), [(0.5, 2), (3, 12)])
def test_the_replay_ratio_sets_the_number_of_updates(tmp_path, ratio, updates):
    threaded_ac.train(config(env=Counter, replay_ratio=ratio, out=tmp_path))
    assert last_checkpoint(tmp_path)["optimizer_state_dict"]["state"][0]["step"] == updates


def test_replay_is_bounded_uint8_and_resumed(tmp_path):
    threaded_ac.train(config(replay_size=48, out=tmp_path))
    images = last_checkpoint(tmp_path)["tracked"]["replay"]["rows"]["observation"]
    assert (images.dtype, images.shape) == (torch.uint8, (12, 4, 3, 32, 32))
    threaded_ac.train(threaded_ac.Config(out=tmp_path, resume=True, frames=80))
    assert rows(tmp_path)[-1]["replay_frames"] == 48
    with pytest.raises(toolkit.InputError, match=r"GiB.*--replay-size"):
        threaded_ac.train(config(replay_size=10**12, out=tmp_path / "new"))
    assert not (tmp_path / "new").exists()


def test_a_restored_memory_forgets_its_oldest_rows_first():
    model = make_model(config(env=Counter))[1]
    first, second = ReplayMemory(model, frames=3, steps=1), ReplayMemory(model, frames=3, steps=1)
    for memory, numbers in ((first, [0, 1]), (first, [2, 3]), (second, [4])):
        if memory is second:
            second.load_state_dict(first.state_dict())
        memory.extend(TensorDict({"env": torch.tensor(numbers)[:, None]}, [len(numbers), 1]))
    assert second.state_dict()["rows"]["env"].flatten().tolist() == [3, 4, 2]


def test_an_error_in_either_thread_ends_the_run(tmp_path, monkeypatch):
    with pytest.raises(KeyError, match="the simulator broke") as caught:
        threaded_ac.train(config(env=Faulty, env_kwargs={"fault": "raise", "after": 9}, out=tmp_path / "a"))
    assert caught.traceback[-1].path.name == "tiny_envs.py"
    assert (summary(tmp_path / "a")["status"], summary(tmp_path / "a")["frames"]) == ("failed", 32)
    monkeypatch.setattr(Learner, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        threaded_ac.train(config(env=Counter, out=tmp_path / "b"))
    wait_until(lambda: "collector" not in [thread.name for thread in threading.enumerate()])


def test_a_hung_env_ends_the_run(tmp_path):
    release = threading.Event()
    env = type("Hanging", (Counter,), {"step": lambda self, action: release.wait()})
    with pytest.raises(WorkerFailed, match="collector thread has hung"):
        threaded_ac.train(config(env=env, env_timeout=0.5, out=tmp_path))
    release.set()


def test_every_ball_can_be_caught_from_the_pixels():
    env = gymnasium.make("toolkit/Catch-v0")
    check_env(env.unwrapped)
    for seed in range(50):
        (picture, _), over = env.reset(seed=seed), False
        while not over:
            ball, paddle = (np.nonzero(picture[channel] == 255)[1].mean() for channel in (0, 2))
            picture, reward, over, _, info = env.step(1 + int(np.sign(ball - paddle)))
        assert (reward, info["success"]) == (1, True)


def test_images_are_scaled_once_with_channels_first_or_last():
    def transposed():
        space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("toolkit/Catch-v0"), np.transpose, space
        )

    first, last = (
        make_model(config(env=env, normalize=True))[1].network.encoder
        for env in ("toolkit/Catch-v0", transposed)
    )
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    expected = first.convolutions[0].layers(images / 255).flatten(1)
    torch.testing.assert_close(first({"observation": images}), expected)
    torch.testing.assert_close(last({"observation": images.permute(0, 2, 3, 1)}), expected)


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["thread", "sync"])
def test_with_ranks_it_learns_and_the_checkpoint_has_every_ranks_frames(tmp_path, collector):
    threaded_ac.train(config(env=Match, collector=collector, ranks=2, frames=1216, lr=0.01, out=tmp_path))
    assert toolkit.evaluate(tmp_path, env=Match)["success"] == 1
    envs = last_checkpoint(tmp_path)["tracked"]["replay"]["rows"]["env"]
    assert (envs.numel(), envs.unique().tolist()) == (1216, list(range(8)))
