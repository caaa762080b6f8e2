import os

import gymnasium
import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, make_model, rows, summary
from tests.parallel.on_ranks import on_ranks
from tests.tiny_envs import Counter, Faulty, Match
from toolkit.collect import episode_collector
from toolkit.errors import WorkerFailed
from toolkit.parallel import Ranks
from toolkit.recipes import reinforce


def config(**settings):
    return reinforce.Config(**{"preset": "none", "ranks": 1, "device": "cpu", "eval_episodes": 2} | settings)


def test_the_baseline_is_the_other_episodes_mean_with_ended_ones_as_zero():
    rewards = torch.tensor([[1.0, 1, 1], [1, 0, 0], [2, 2, 0]]).unsqueeze(-1)
    # Returns-to-go at gamma 0.5: [1.75, 1.5, 1], [1, 0, 0] and [3, 2, 0].
    expected = torch.tensor([[-0.25, 0.5, 1], [-1.375, -1.75, -0.5], [1.625, 1.25, -0.5]])
    torch.testing.assert_close(reinforce.advantages(rewards, 0.5, Ranks()).squeeze(-1), expected)


def play(settings, ranks, batches=1):
    source, model = make_model(settings)
    collector = episode_collector(source, model, settings, ranks)
    collector.start(0)
    return model, [collector.collect().batch for _ in range(batches)]


def test_the_averaged_gradient_equals_a_plain_loops_on_all_episodes():
    def gradient(ranks):
        model, [batch] = play(config(env="CartPole-v1", envs=2), ranks)
        return reinforce.mean_gradient(model, reinforce.make_learner(model, config()), batch, 0.99, ranks)[0]

    model, [batch] = play(config(env="CartPole-v1", envs=6), Ranks())
    lengths, loss = batch["collector", "mask"].sum(1).tolist(), 0
    assert len(set(lengths)) > 2
    log_probs = model(batch)[0].log_softmax(-1).gather(-1, batch["action"])
    for episode, length in enumerate(lengths):
        for step in range(length):
            returns = [sum(0.99**k for k in range(other - step)) for other in lengths]
            baseline = (sum(returns) - returns[episode]) / 5
            loss -= log_probs[episode, step, 0] * (returns[episode] - baseline) / 6
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
    for averaged in on_ranks(3, gradient):
        torch.testing.assert_close(averaged, expected, atol=1e-4, rtol=1e-4)


def test_noise_differs_between_ranks_and_between_updates():
    def actions(ranks):
        _, batches = play(config(env=Counter, env_kwargs={"length": 40}, envs=2), ranks, 2)
        return [tuple(row.flatten().tolist()) for batch in batches for row in batch["action"]]

    assert len({row for rank in on_ranks(2, actions) for row in rank}) == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_learns_and_resumes_with_other_ranks(tmp_path, device):
    reinforce.train(config(env=Match, ranks=2, frames=400, lr=0.05, out=tmp_path))
    assert [row["frames"] for row in rows(tmp_path)] == list(range(20, 401, 20))
    reinforce.train(
        reinforce.Config(env=Match, ranks=1, frames=500, device=device, out=tmp_path, resume=True)
    )
    assert last_checkpoint(tmp_path)["epochs"] == 30
    assert toolkit.evaluate(tmp_path, env=Match)["success"] == 1
    with pytest.raises(toolkit.InputError, match="no critic"):
        toolkit.load_policy(tmp_path).value([1])


def test_ranks_stop_together_when_the_running_return_passes_the_threshold(tmp_path):
    gymnasium.register("Twenty-v0", Counter, reward_threshold=11.3, kwargs={"length": 20})
    reinforce.train(config(env="Twenty-v0", ranks=2, envs=1, out=tmp_path))
    assert [row["running_return"] for row in rows(tmp_path)] == pytest.approx([10.5, 10.975, 11.42625])
    assert summary(tmp_path)["status"] == "solved"


@pytest.mark.parametrize("goal", [5, 10])
def test_a_goal_below_the_running_returns_start_must_still_be_reached(goal, tmp_path):
    reinforce.train(config(env=lambda: Counter(length=3), envs=1, frames=9, stop_at=goal, out=tmp_path))
    assert [row["running_return"] for row in rows(tmp_path)] == pytest.approx([3, 3, 3])
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "(?s)Rank 1 failed.*simulator broke"), ("exit", "Rank 1 died")]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_failing_rank_ends_the_run_and_is_named(tmp_path, fault, message, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    main = os.getpid()
    with pytest.raises(WorkerFailed, match=message):
        reinforce.train(
            config(
                env=lambda: Counter() if os.getpid() == main else Faulty(fault, 7),
                ranks=2,
                device=device,
                out=tmp_path,
            )
        )
    assert (summary(tmp_path)["status"], summary(tmp_path)["epochs"]) == ("failed", 2)
