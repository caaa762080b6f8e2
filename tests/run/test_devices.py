"""Every recipe and collector on a pretend GPU, and the choice that `--device auto` makes."""

import contextlib
import functools
import importlib
import json
import re
from collections import Counter

import pytest
import torch

from tests.helpers import last_checkpoint, random_decisions, small_config
from tests.pretend_gpu import WrongDevice, on_pretend_gpu, pretend_gpu, traffic
from tests.tiny_envs import Costly
from tests.tiny_games import Nim, Trio
from tests.tiny_teams import Relay
from toolkit.parallel.processes import Children
from toolkit.recipes import a2c, dqn, ppo, sac, td3
from toolkit.run import Run

SMALL = {"preset": "none", "device": "cuda", "pin_memory": True, "hidden": (4,)}
SMALL |= {"env": "Pendulum-v1", "envs": 2, "max_episode_steps": 5, "frames": 16, "eval_episodes": 1}
PPO = {"steps": 8, "minibatch": 8, "epochs": 1, "collector": "inline"}
SAC = {"steps": 4, "minibatch": 4, "replay_ratio": 1, "warm_up": 8, "replay_size": 32}
ROOMS = {"env": "toolkit/Navigation-v0", "network": "siamese", "hidden": (2, 2, 2), "normalize": False}
CASES = {
    **{f"ppo {name}": PPO | {"collector": name} for name in ("inline", "sync", "async", "server", "torchrl")},
    "ppo device": PPO | ROOMS | {"collector": "device"},
    "ppo image": PPO | {"env": "toolkit/Catch-v0"},
    "ppo_lagrangian": PPO | {"wrappers": [Costly], "cost_limit": 1},
    "ppo masked": PPO | {"env": "Taxi-v4"},
    "ppo lstm": PPO | {"core": "lstm", "sequence": 4},
    **{f"sac {name}": SAC | {"collector": name} for name in ("inline", "async", "server")},
    "sac quantiles": SAC | {"quantiles": 3, "noise_steps": 2, "n_step": 2, "priority": 0.5},
    "sac masked": SAC | {"env": "Taxi-v4"},
    "csac": SAC | {"noise_steps": 2, "priority": 0.5},
    "csac masked": SAC | {"env": "Taxi-v4"},
    "td3": SAC | {"noise_steps": 2, "priority": 0.5},
    "dqn": SAC | {"env": "Taxi-v4", "target_every": 8},
    "sac gru": SAC
    | {"core": "gru", "sequence": 2, "n_step": 2, "normalize": True, "normalize_rewards": True},
    "dqn lstm": SAC | {"env": "Taxi-v4", "core": "lstm", "sequence": 2, "n_step": 1, "priority": 0.5},
    "sac logged": SAC,
    "iql": {"steps": 4, "minibatch": 4},
    "bc": {"steps": 4, "minibatch": 4},
    "a2c gae": {"steps": 4},
    "a2c monte-carlo": {"returns": "monte-carlo"},
    "reinforce": {"env": "CartPole-v1", "ranks": 1},
    "threaded_ac": {"steps": 4, "replay_size": 32, "minibatch": 8},
    "mappo": PPO | {"env": Relay, "core": "gru", "sequence": 4},
    "mappo async": PPO | {"env": "mpe2.simple_tag_v3:parallel_env", "collector": "async"},
    "selfplay": PPO | {"env": Trio, "core": "gru", "sequence": 4},
    "selfplay async": PPO | {"env": Nim, "collector": "async"},
    "a3c": ROOMS | {"steps": 4, "workers": 1},
}


@pytest.fixture(autouse=True)
def no_pretence_beside_a_real_card(request):
    if torch.cuda.is_available() and not request.node.get_closest_marker("cuda"):
        pytest.skip("the real card is tested instead")


@pytest.mark.parametrize("card", ["pretend", pytest.param("real", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", CASES)
def test_a_run_and_its_resume_are_captured_with_no_tensor_on_the_wrong_device(
    case, card, tmp_path, monkeypatch, capfd
):
    recipe, start = importlib.import_module(f"toolkit.recipes.{case.split()[0]}"), Children.start
    if card == "pretend":
        monkeypatch.setattr(
            Children,
            "start",
            lambda own, target, jobs: start(own, functools.partial(on_pretend_gpu, target), jobs),
        )
    data = (
        {"data": random_decisions(SMALL, tmp_path / "data.npz")}
        if case in ("bc", "iql", "sac logged")
        else {}
    )
    with pretend_gpu() if card == "pretend" else contextlib.nullcontext():
        for more in ({}, {"frames": 64, "resume": True, "compile": "on", "cuda_graphs": True}):
            result = recipe.train(recipe.Config(**SMALL | CASES[case] | data | more, out=tmp_path))
    assert result.frames >= 64
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["hardware"]["device"] == "cuda:0"
    assert re.findall("The (?:update|policy) runs .*", capfd.readouterr().err) == []
    assert summary["compiled"]


def traffic_of_a_batch(recipe, folder, monkeypatch, **settings):
    monkeypatch.setattr("toolkit.graphs.graph.Graph.is_due", lambda _: False)  # a check waits, but is rare
    monkeypatch.setattr("toolkit.run.saver._SECONDS_BETWEEN_COPIES", 10**6)  # likewise
    seen, fast = [], {"frames": 96, "compile": "on", "cuda_graphs": True, "log_every": 10**6}
    with pretend_gpu():
        config = recipe.Config(**SMALL | fast | settings, out=folder)
        recipe.train(config, lambda _: seen.append(Counter(traffic)))
    return dict(seen[-2] - seen[-3])


OFF_POLICY = SAC | {"hidden": (256, 256), "minibatch": 256, "replay_ratio": 128, "replay_size": 1000}


@pytest.mark.parametrize(("recipe", "updates"), [(sac, 4), (td3, 2), (dqn, 4)])
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_copies_and_waits_of_an_off_policy_batch(recipe, updates, device, tmp_path, monkeypatch):
    env = "CartPole-v1" if recipe is dqn else "Pendulum-v1"
    found = traffic_of_a_batch(recipe, tmp_path, monkeypatch, **OFF_POLICY, device=device, env=env)
    # A step on the card takes one copy each way. On the CPU none does, and the weights come once.
    steps, weights = (4, 0) if device == "cuda" else (0, 1)
    # New rows, their statistics and a draw's places go up. The metrics of all its updates come back together.
    reads = steps + weights + 1 + 2 * (recipe is dqn)  # it logs epsilon and a value
    assert found == {"uploads": steps + 3, "reads": reads, "waits": reads + 1, "replays": steps + updates}


@pytest.mark.parametrize("recipe", [ppo, a2c])
def test_on_policy_traffic_is_one_copy_each_way_for_a_step_and_none_for_an_update(
    recipe, tmp_path, monkeypatch
):
    epochs = [
        {"minibatch": 4, "epochs": count, "collector": "inline"} if recipe is ppo else {} for count in (1, 3)
    ]
    short = traffic_of_a_batch(recipe, tmp_path / "short", monkeypatch, steps=4, **epochs[0])
    long = traffic_of_a_batch(recipe, tmp_path / "long", monkeypatch, steps=8, **epochs[1])
    assert [long[kind] - short[kind] for kind in ("uploads", "reads", "waits")] == [4, 4, 4]
    assert (short["uploads"], short["waits"]) == (4 + 2, 4 + (7 if recipe is ppo else 4))


@pytest.mark.parametrize("more", [{}, {"frame_stack": 2, "n_step": 3, "priority": 0.5, "normalize": True}])
def test_the_place_of_the_replay_memory_and_of_acting_changes_no_result(more, tmp_path):
    def train(name, free_bytes, **settings):
        with pretend_gpu(free_bytes):
            config = sac.Config(
                **SMALL | OFF_POLICY | {"replay_size": 24, "compile": "off"} | more | settings,
                out=tmp_path / name,
            )
            sac.train(config)
        return last_checkpoint(tmp_path / name)["model_state_dict"]

    on_host = train("host", 0, frames=96)
    torch.testing.assert_close(train("card", 2**30, frames=96, device="auto"), on_host, atol=0, rtol=0)
    train("parts", 2**30, frames=48)
    if not more:  # priorities follow the budget
        torch.testing.assert_close(train("parts", 2**30, frames=96, resume=True), on_host, atol=0, rtol=0)


def test_a_cards_generator_is_saved_and_restored(tmp_path, monkeypatch):
    state, restored = torch.arange(16, dtype=torch.uint8), []
    with pretend_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_rng_state", lambda device: state)
        patch.setattr(torch.cuda, "set_rng_state", lambda own, device: restored.append(own.tolist()))
        for frames in (16, 24):
            restored.clear()
            sac.train(
                sac.Config(**SMALL | SAC | {"frames": frames}, compile="off", resume=True, out=tmp_path)
            )
    assert restored[0] == last_checkpoint(tmp_path)["card_generator"].tolist() == state.tolist()


def test_a_tensor_that_is_left_behind_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.run.run.upload", lambda batch, *_: batch)
    with pretend_gpu(), pytest.raises(WrongDevice):
        ppo.train(ppo.Config(**SMALL | PPO, out=tmp_path))


@pytest.mark.parametrize(
    ("config", "chosen"),
    [
        (lambda: ppo.Config(env="LunarLander-v3"), "cpu"),
        (lambda: sac.Config(), "cpu"),
        (lambda: sac.Config(preset="none"), "cuda"),
        (lambda: ppo.Config(device="cuda"), "cuda"),
        (lambda: ppo.Config(hidden=(512, 512)), "cuda"),
        (lambda: small_config(env="toolkit/Catch-v0", device="auto"), "cuda"),
        (lambda: small_config(encoder=torch.nn.Identity, device="auto"), "cuda"),
    ],
)
def test_auto_takes_the_gpu_unless_the_work_is_small(config, chosen, capsys):
    with pretend_gpu():
        assert Run(config()).device.type == chosen
    assert ("--device cuda overrides" in capsys.readouterr().err) == (chosen == "cpu")
