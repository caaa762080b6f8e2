import json

import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, make_model, rows, summary, wait_until
from tests.tiny_envs import Counter, Faulty, Match, Recall
from toolkit.errors import WorkerFailed
from toolkit.learn.optimizer import FlatOptimizer
from toolkit.recipes import a3c
from toolkit.run import Hogwild


def config(**settings):
    small = {"preset": "none", "envs": 8, "workers": 2, "steps": 4, "hidden": (8,), "core_size": 8}
    return a3c.Config(**small | {"log_every": 200, "eval_episodes": 2} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Match},
        {"env": Match, "shared_optimizer": False},
        {"env": Recall, "core": "gru"},
        pytest.param({"env": Match, "compile": "on"}, marks=pytest.mark.slow),
        pytest.param({"env": Match, "device": "cuda"}, marks=pytest.mark.cuda),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_it_learns_a_known_answer(tmp_path, settings):
    a3c.train(config(frames=3000, lr=0.01, out=tmp_path, **settings))
    assert toolkit.evaluate(tmp_path, env=settings["env"], episodes=20)["success"] == 1


def test_frames_are_counted_exactly_across_a_resume(tmp_path):
    for frames in (800, 1600):
        a3c.train(config(env=Counter, env_kwargs={"length": 1}, frames=frames, out=tmp_path, resume=True))
        checkpoint, last = last_checkpoint(tmp_path), rows(tmp_path)[-1]
        assert frames <= checkpoint["frames"] < frames + 32
        seen = checkpoint["model_state_dict"]["normalizer.moments.observation.count"]
        assert checkpoint["frames"] == last["episodes"] == 16 * checkpoint["epochs"] == seen
    assert last["lr"] < 0.2 * 7e-4


@pytest.mark.parametrize("shared", [True, False])
def test_workers_go_on_while_the_snapshot_stands_still(shared):
    settings = config(env=Counter, frames=10**9)
    source, model = make_model(settings)
    learner, _ = a3c.make_learner(model, settings)
    workers = Hogwild(source, model, learner, settings, a3c.work, shared)
    try:
        workers.start(0)
        wait_until(lambda: (workers._counts[:, 1] > 20).all())
        updates = workers.collect().batches
        first_workers_updates = int(workers._counts[0, 1])
        workers.update_weights()
        snapshot = learner.optimizer.tensors["weights"].clone()
        steps = learner.state_dict()["state"][0]["step"]
        assert first_workers_updates < steps <= updates if shared else steps == first_workers_updates
        wait_until(lambda: workers._counts[:, 1].sum() > updates + 5)
        assert not torch.equal(workers._shared["weights"], snapshot)
        assert torch.equal(learner.optimizer.tensors["weights"], snapshot)
    finally:
        workers.close()


def test_the_papers_rmsprop_and_reward_clipping_by_hand():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = FlatOptimizer(
        [weight], [], config(optimizer="rmsprop-tf", optimizer_eps=0.1, lr=1, max_grad_norm=0)
    )
    weight.grad = torch.tensor([2.0])
    optimizer.step()
    assert weight.item() == pytest.approx(-2 / (0.99 + 0.01 * 4 + 0.1) ** 0.5)
    model = make_model(config(env=Counter, reward_clip=1, normalize=False))[1]
    assert model.scale_rewards(torch.tensor([10, -0.5])).tolist() == [1, -0.5]


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "simulator broke"), ("exit", "died"), ("hang", "hung")]
)
def test_a_failing_worker_ends_the_run(tmp_path, fault, message):
    timeout = 2 if fault == "hang" else 300
    with pytest.raises(WorkerFailed, match=message):
        a3c.train(config(env=Faulty, env_kwargs={"fault": fault}, env_timeout=timeout, out=tmp_path))
    assert summary(tmp_path)["status"] == "failed"


def test_navigation_trains_every_pair_and_reports_each(cli, tmp_path):
    assert cli("scenes --out rooms --size 2 --features 8")[0] == 0
    assert cli("scenes --out rooms")[0] == 2
    line = (
        "train a3c --scenes rooms --targets room_01:0,5 room_02:3 --workers 1 --envs 1 --frames 600 --out run"
    )
    assert cli(f"{line} --hidden 8 8 8 --max-episode-steps 20 --eval-episodes 20")[0] == 0
    states = last_checkpoint(tmp_path / "run")["optimizer_state_dict"]["state"].values()
    assert all(state["square_avg"].sum() > 0 for state in states)  # both scenes' heads had gradients
    assert (tmp_path / "run/paths.png").stat().st_size > 5000
    scores = json.loads(cli("eval run --sample --episodes 30 --json")[1])
    figures = ("success", "spl", "path_length", "collisions", "shortest_path", "random_success", "random_spl")
    assert {
        f + task for f in figures for task in ("", "/room_01:0", "/room_01:5", "/room_02:3")
    } <= scores.keys()
    table = cli("eval run --targets room_02:3")[1].splitlines()
    assert [line.split()[0] for line in table[2:]] == ["all", "room_02:3"]
