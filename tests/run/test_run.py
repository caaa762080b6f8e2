import itertools
import os
import signal

import numpy as np
import pytest
import torch

import toolkit
from tests.helpers import (
    contents,
    is_gone,
    last_checkpoint,
    rows,
    small_config,
    start_training,
    summary,
    wait_until,
)
from tests.tiny_envs import Counter, Faulty, Match
from toolkit import InputError
from toolkit.envs import EnvSource
from toolkit.learn import Learner
from toolkit.models import ActorCritic
from toolkit.recipes import ppo
from toolkit.run import Run, evaluation


def train(out, **settings):
    return ppo.train(small_config(out=out, **settings))


def at_update(monkeypatch, number, action):
    """Calls `action(learner)` after the learner's `number`th step. There is one to a batch."""
    step, count = Learner.step, itertools.count(1)

    def patched(self, *arguments, **options):
        metrics = step(self, *arguments, **options)
        if next(count) == number:
            action(self)
        return metrics

    monkeypatch.setattr(Learner, "step", patched)


def test_the_folder_holds_what_the_docs_say(tmp_path, curves):
    result = train(tmp_path, env="Pendulum-v1", frames=192, save_every=32, eval_every=64, max_episode_steps=8)
    names = sorted(str(path.relative_to(tmp_path)) for path in contents(tmp_path))
    checkpoints = [f"checkpoints/000000000{frames}.pt" for frames in (128, 160, 192)]
    assert names == ["best.pt", *checkpoints, "config.toml", "curves.png", "metrics.jsonl", "summary.json"]
    log = rows(tmp_path)
    assert [row["frames"] for row in log] == [32, 64, 96, 128, 160, 192]
    wanted = (
        "wall_s episode_return loss_policy loss_value entropy policy_std kl explained_variance policy_lag"
    )
    assert {*wanted.split(), "collect_s", "learn_s", "fps"} <= log[0].keys()
    scores = {row["frames"]: row["eval_return"] for row in log if "eval_return" in row}
    assert list(scores) == [64, 128, 192]
    assert torch.load(tmp_path / "best.pt", weights_only=True)["frames"] == max(scores, key=scores.get)
    assert (summary(tmp_path)["status"], summary(tmp_path)["evaluation"]) == ("finished", result.evaluation)
    assert toolkit.evaluate(tmp_path, episodes=2, seed=1) == result.evaluation
    checkpoint = last_checkpoint(tmp_path)
    assert (checkpoint["format_version"], checkpoint["epochs"]) == (2, 6)
    assert checkpoint["optimizer_state_dict"]["state"][0]["step"] == 6 * 2 * 2


@pytest.mark.parametrize("collector", ["inline", "async"])
def test_the_stored_config_repeats_the_run(tmp_path, collector):
    train(tmp_path / "a", collector=collector)
    ppo.train(ppo.Config.from_file(tmp_path / "a/config.toml", out=tmp_path / "b"))
    first, second = (last_checkpoint(tmp_path / name)["model_state_dict"] for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_after_the_update_and_the_schedule_goes_on(tmp_path, monkeypatch, number, stop):
    settings = {"frames": 1000, "steps": 25, "lr": 3e-4, "lr_schedule": "linear", "resume": True}
    at_update(monkeypatch, 5, lambda _: signal.raise_signal(number))
    with pytest.raises(stop):
        train(tmp_path, **settings)
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path)["frames"]) == ("interrupted", 500)
    train(tmp_path, **settings)
    assert [row["frames"] for row in rows(tmp_path)] == list(range(100, 1001, 100))
    assert rows(tmp_path)[5]["lr"] == pytest.approx(1.5e-4)
    assert last_checkpoint(tmp_path)["optimizer_state_dict"]["state"][0]["step"] == 10 * 2 * 7


@pytest.mark.parametrize(
    ("recipe", "number"),
    [
        ("ppo --workers 2", signal.SIGINT),
        pytest.param("ppo --workers 2", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("ppo --workers 2 --collector server", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("reinforce --ranks 2 --stop-at 999", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("reinforce --ranks 2 --stop-at 999", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("a3c --env CartPole-v1 --log-every 500", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(
            "a2c --env CartPole-v1 --ranks 2 --collector async", signal.SIGKILL, marks=pytest.mark.slow
        ),
        pytest.param("threaded_ac --log-every 0", signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_no_process(tmp_path, recipe, number):
    process, children = start_training(f"{recipe} --frames 1e8 --compile off", tmp_path)
    os.kill(process.pid, number) if number == signal.SIGKILL else os.killpg(process.pid, number)
    errors = process.communicate(timeout=60)[1]
    assert len(children) >= 3 or "threaded" in recipe
    wait_until(lambda: all(map(is_gone, children)), 20)
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "Traceback" not in errors
        assert last_checkpoint(tmp_path)["frames"] == summary(tmp_path)["frames"] > 0


@pytest.mark.parametrize("fault", ["raise", "observation"])
def test_a_failing_env_saves_the_batches_before_it(tmp_path, fault):
    with pytest.raises((KeyError, FloatingPointError)):
        train(tmp_path, env=Faulty, env_kwargs={"fault": fault, "after": 20})
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path)["frames"]) == ("failed", 64)


def test_a_bad_state_never_replaces_a_good_one(tmp_path, monkeypatch):
    at_update(monkeypatch, 3, lambda learner: learner.optimizer.tensors["weights"].fill_(np.nan))
    with pytest.raises(FloatingPointError):
        train(tmp_path, save_every=32)
    checkpoint = last_checkpoint(tmp_path)
    assert checkpoint["frames"] == summary(tmp_path)["frames"] == 64
    assert all(tensor.isfinite().all() for tensor in checkpoint["model_state_dict"].values())


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_checkpoint_is_passed_over_and_no_row_repeats(tmp_path, capsys, damage):
    train(tmp_path, save_every=32)
    newest = max((tmp_path / "checkpoints").iterdir())
    data = bytearray(newest.read_bytes())
    data[
        data.index(last_checkpoint(tmp_path)["model_state_dict"]["network.actor.0.weight"].numpy().tobytes())
    ] ^= 1
    newest.write_bytes(data if damage == "flip" else data[:2000])
    with open(tmp_path / "metrics.jsonl", "a") as log:
        log.write('{"frames": 16')
    train(tmp_path, resume=True, frames=160)
    errors = capsys.readouterr().err
    assert "is damaged" in errors
    assert "Resuming at 96" in errors
    assert [row["frames"] for row in rows(tmp_path)] == [32, 64, 96, 128, 160]


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    train(tmp_path)
    before = contents(tmp_path / "checkpoints")

    def fill_up(_, file):
        file.write(b"half a checkpoint")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, resume=True, frames=256)
    assert contents(tmp_path / "checkpoints") == before


def test_a_pickled_object_is_refused_and_does_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "model": Maker()}, tmp_path / "file.pt")
    with pytest.raises(InputError, match="refused"):
        toolkit.load_policy(tmp_path / "file.pt")
    assert not (tmp_path / "ran").exists()


def test_a_running_or_finished_run_is_not_overwritten(tmp_path):
    with Run(small_config(out=tmp_path)), pytest.raises(InputError, match="still going"):
        train(tmp_path, resume=True)
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="--resume"):
        train(tmp_path)
    with pytest.raises(InputError, match=r"--gamma 0\.99, which cannot change"):
        train(tmp_path, resume=True, gamma=0.5)
    with pytest.raises(InputError, match="was trained on"):
        train(tmp_path, resume=True, env="Acrobot-v1")
    assert contents(tmp_path) == before


def test_a_loaded_policy_has_its_normaliser_and_needs_no_env(tmp_path):
    train(tmp_path, env=lambda: Match(offset=1000), frames=1500, lr=0.01)
    policy = toolkit.load_policy(tmp_path)
    assert [policy.act([999]), policy.act([1001])] == [-1, 0]
    assert policy.value([999]) == pytest.approx(1, abs=0.2)
    with pytest.raises(InputError, match="Python object"):
        toolkit.evaluate(tmp_path)


def score(env, episodes):
    source = EnvSource(env)
    model = ActorCritic.from_config(source.spaces, small_config())
    scores = evaluation.play_episodes(model, source, episodes, seed=0, sample=False)
    assert model.normalizer.moments.observation.count == 0
    return scores


def test_evaluation_does_not_favour_short_episodes():
    lengths = itertools.cycle([1, 100])
    scores = score(lambda: Counter(next(lengths)), 20)
    assert (scores["return_mean"], scores["length_mean"], scores["depth"]) == (50.5, 50.5, 7)


def test_an_endless_evaluation_episode_is_cut(monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "STEP_LIMIT", 50)
    assert score(lambda: Counter(-1), 2)["returns"] == [50, 50]
    assert "cut at 50 steps" in capsys.readouterr().err


def test_stop_at_ends_the_run_as_solved(tmp_path):
    result = train(tmp_path, env=Counter, stop_at=2.5)
    assert (result.status, result.frames) == ("solved", 64)  # the first batch has under 20 episodes
