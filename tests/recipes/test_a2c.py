import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE

import toolkit
from tests.helpers import last_checkpoint, make_model, rows, small_config, summary
from tests.parallel.on_ranks import on_ranks
from tests.tiny_envs import Counter, Match, Recall
from toolkit.collect import episode_collector, make_collector
from toolkit.learn import add_values
from toolkit.models.moments import RunningMoments
from toolkit.parallel import Ranks
from toolkit.recipes import a2c, ppo, reinforce, threaded_ac

NETWORK = {"hidden": (8,), "core_size": 8, "preset": "none", "device": "cpu", "eval_episodes": 2}


def config(**settings):
    return a2c.Config(**NETWORK | {"ranks": 1, "envs": 16, "steps": 4, "log_every": 0} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"collector": "async", "core": "lstm", "core_layers": 2},
        {"returns": "monte-carlo", "standardize_returns": True, "value_loss": "smooth-l1"},
        pytest.param({"ranks": 2, "collector": "async"}, marks=pytest.mark.slow),
        pytest.param({"device": "cuda", "ranks": min(2, torch.cuda.device_count())}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_it_learns_to_remember(tmp_path, settings):
    a2c.train(config(env=Recall, frames=4000, lr=0.02, out=tmp_path, **settings))
    assert toolkit.evaluate(tmp_path, env=Recall, episodes=20)["success"] == 1


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (ppo, {"collector": "inline", "steps": 16, "epochs": 2}),
        (threaded_ac, {"steps": 4}),
        (reinforce, {"ranks": 1}),
    ],
)
def test_the_other_recipes_remember_too(tmp_path, recipe, settings):
    recipe.train(
        recipe.Config(env=Recall, core="gru", frames=2500, lr=0.02, out=tmp_path, **NETWORK, **settings)
    )
    assert toolkit.evaluate(tmp_path, env=Recall, episodes=20)["success"] == 1


@pytest.mark.parametrize("returns", ["gae", "monte-carlo"])
def test_two_ranks_make_the_update_of_one_rank_on_their_joined_data(returns):
    def update(ranks):
        options = {"returns": returns, "standardize_returns": returns != "gae", "optimizer": "sgd", "lr": 0.1}
        settings = config(env="CartPole-v1", envs=4 // ranks.size, steps=20, **options)
        source, model = make_model(settings)
        learner = a2c.make_learner(model, settings, ranks)
        collector = (make_collector if returns == "gae" else episode_collector)(
            source, model, settings, ranks
        )
        collector.start(0)
        batch = collector.collect().batch
        model.observe(batch, ranks.sum)
        batch, gae = add_values(model, batch), GAE(gamma=0.9, lmbda=0.9, value_network=None)
        learner.step(gae(batch) if returns == "gae" else a2c.add_monte_carlo(batch, settings, ranks))
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    alone = update(Ranks())
    assert alone["network.critic.0.bias"].abs() > 1e-4
    for together in on_ranks(2, update):
        torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-5)


def test_ranks_hold_one_normaliser():
    def moments(ranks):
        moments = RunningMoments(1)
        moments.add(ranks.sum(moments.sums(torch.full((2, 1), 10.0 * ranks.rank))))
        return moments.mean.item(), moments.variance.item(), moments.count.item()

    assert on_ranks(2, moments) == [(5, 25, 4)] * 2


def test_ppo_resumes_with_other_ranks_and_counts_each_frame_once(tmp_path):
    for ranks, frames in ((2, 128), (1, 160), (2, 224)):
        ppo.train(small_config(env=Counter, ranks=ranks, frames=frames, out=tmp_path, resume=True))
        assert last_checkpoint(tmp_path)["model_state_dict"]["normalizer.moments.observation.count"] == frames
    assert [row["frames"] for row in rows(tmp_path)] == [64, 128, 160, 224]


def test_monte_carlo_returns_by_hand():
    after = {
        "reward": torch.tensor([[1.0, 2], [4, 0]])[..., None],
        "done": torch.tensor([[0, 1], [1, 0]]).bool()[..., None],
    }
    played = torch.tensor([[True, True], [True, False]])
    batch = TensorDict(
        {"next": after, "state_value": torch.ones(2, 2, 1), ("collector", "mask"): played}, [2, 2]
    )
    plain = a2c.add_monte_carlo(batch.clone(), config(returns="monte-carlo", gamma=0.5), Ranks())
    assert plain["advantage"][played].flatten().tolist() == pytest.approx([1, 1, 3])
    standard = a2c.add_monte_carlo(
        batch, config(returns="monte-carlo", gamma=0.5, standardize_returns=True), Ranks()
    )
    assert standard["value_target"][played].flatten().tolist() == pytest.approx(
        [-(0.5**0.5), -(0.5**0.5), 2**0.5], abs=1e-5
    )


def test_one_step_episodes_stay_finite_and_the_value_loss_is_the_one_asked_for(tmp_path):
    a2c.train(
        config(
            env=Match, envs=1, frames=1, returns="monte-carlo", standardize_returns=True, out=tmp_path / "a"
        )
    )
    assert 0 <= rows(tmp_path / "a")[0]["loss_value"] < 10
    for name in ("l2", "smooth-l1"):  # every target is 100, and every value is 0
        env = {"env": Counter, "env_kwargs": {"length": 1}, "normalize": False, "reward_scale": 100}
        a2c.train(config(frames=1, value_loss=name, value_weight=1, out=tmp_path / name, **env))
    assert [rows(tmp_path / name)[0]["loss_value"] for name in ("l2", "smooth-l1")] == [10_000, 99.5]


def test_the_series_network():
    model = make_model(a2c.Config())[1].network
    assert [
        (type(layer).__name__, getattr(layer, "out_features", None))
        for layer in [*model.trunk, *model.after_core]
    ] == [
        *[
            ("Linear", 128),
            ("Sigmoid", None),
            ("Linear", 256),
            ("Tanh", None),
            ("Linear", 128),
            ("ReLU", None),
        ]
    ]
    assert (model.encoder.width, str(model.core.rnn)) == (65, "GRU(256, 256, num_layers=5)")


@pytest.mark.slow
def test_the_script_runs_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    flags = f"--local-addr 127.0.0.1 {a2c.__file__} --frames 1056 --core-layers 1 --device cpu --out"
    done = subprocess.run(
        [sys.executable, *launch.split(), *flags.split(), tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Score") == 1
    assert (summary(tmp_path)["frames"], summary(tmp_path)["epochs"]) == (1056, 2)
