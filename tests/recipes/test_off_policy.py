"""The off-policy recipes as whole runs."""

import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import toolkit
from tests.helpers import last_checkpoint, rows, start_training, summary
from tests.tiny_envs import Counter, Everything, Forbidden, Line, Match
from toolkit.learn.replay import memory
from toolkit.recipes import csac, dqn, sac, td3
from toolkit.store.pages import Pages

slow = pytest.mark.slow
SMALL = {"preset": "none", "hidden": (16,), "envs": 2, "steps": 8, "minibatch": 32, "replay_ratio": 16}
SMALL |= {"warm_up": 32, "replay_size": 200, "eval_episodes": 1, "log_every": 0, "device": "cpu"}
SMALL |= {"lr_schedule": "constant"}
CUDA = {"device": "cuda", "compile": "on", "cuda_graphs": True}


def train(recipe, out, **settings):
    return recipe.train(recipe.Config(**SMALL | settings, out=out))


def named(value):
    return getattr(value, "__name__", str(value)).rpartition(".")[2]


class Thermostat(gymnasium.Env):
    """One step, with bounds far from [-1, 1]. The best action is 28."""

    observation_space, action_space = Dict(now=Box(0, 1, (1,))), Box(5, 35, (1,))

    def reset(self, *, seed=None, options=None):
        return {"now": np.float32([0])}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"now": np.float32([0])}, -float(abs(action[0] - 28)) / 10, True, False, {}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (sac, {"temperature": 0.1}),
        (td3, {"noise": 0.3, "compile": "on"}),
        (csac, {"compile": "on"}),
        pytest.param(csac, {"ranks": 2, "frames": 1600}, marks=slow),
        pytest.param(csac, CUDA, marks=pytest.mark.cuda),
        (sac, {"temperature": 0.1, "quantiles": 5, "noise_steps": 3, "priority": 0.5, "compile": "on"}),
        pytest.param(sac, {"temperature": 0.1, "collector": "async", "compile": "on"}, marks=slow),
        pytest.param(td3, {"noise": 0.3, "ranks": 2, "frames": 1600}, marks=slow),
        pytest.param(sac, CUDA | {"temperature": 0.1}, marks=pytest.mark.cuda),
        pytest.param(td3, CUDA | {"noise": 0.3}, marks=pytest.mark.cuda),
    ],
    ids=named,
)
def test_it_learns_an_action_in_its_own_bounds(tmp_path, recipe, settings):
    options = {"env": Thermostat, "frames": 800, "lr": 0.005, "warm_up": 160, "replay_size": 4000}
    train(recipe, tmp_path, **options | {"replay_ratio": 32} | settings)
    assert toolkit.load_policy(tmp_path).act({"now": [0]})[0] == pytest.approx(28, abs=2)
    assert summary(tmp_path)["compiled"] == ("compile" in settings)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [(sac, {}), (csac, {}), (dqn, {}), pytest.param(dqn, CUDA, marks=pytest.mark.cuda)],
    ids=named,
)
def test_it_learns_from_images_and_never_takes_a_masked_action(tmp_path, recipe, settings):
    options = {"env": Forbidden, "frames": 480, "lr": 0.003, "eval_episodes": 8, "compile": "on"}
    assert train(recipe, tmp_path, **options | settings).evaluation["return_mean"] == -1
    assert summary(tmp_path)["compiled"]


def test_observations_near_1000_are_standardised_alike_for_acting_and_learning(tmp_path):
    train(dqn, tmp_path, env=Match, env_kwargs={"offset": 1000}, normalize=True, frames=320, lr=0.01)
    policy = toolkit.load_policy(tmp_path)
    assert [policy.act([999]), policy.act([1001])] == [-1, 0]
    assert policy.value([1001]) == pytest.approx(1, abs=0.2)


def test_td3_takes_images_too(tmp_path):
    class Steered(Forbidden):
        action_space = Box(-1, 1, (1,))

        def step(self, action):
            return super().step(int(action[0] > 0))

    train(td3, tmp_path, env=Steered, frames=64)
    assert np.isfinite(rows(tmp_path)[-1]["loss_actor"])


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
def test_a_time_limit_bootstraps_and_an_end_does_not(tmp_path, end, value):
    """Each step pays 1, so with gamma 0.5 an endless task is worth 2."""

    class Still(Counter):
        def step(self, action):
            shown, *rest = super().step(action)
            return shown * 0, *rest

    options = {"gamma": 0.5, "target_every": 16, "lr": 0.02, "frames": 400, "replay_ratio": 32, "lr_end": 0}
    train(dqn, tmp_path, env=lambda: Still(1, end), compile="on", **options)
    assert toolkit.load_policy(tmp_path).value([0]) == pytest.approx(value, abs=0.05)


def test_with_hindsight_it_finds_goals(tmp_path):
    options = {"frames": 2400, "lr": 0.01, "target_every": 48, "gamma": 0.9, "replay_size": 4000}
    result = train(dqn, tmp_path, env=Line, max_episode_steps=6, hindsight=0.8, eval_episodes=8, **options)
    assert result.evaluation["length_mean"] <= 3


def stored_rows(folder):
    [(*_, page)] = last_checkpoint(folder)["tracked"]["replay"]["pages"]
    return {key: column[page["is_step"]] for key, column in page.items()}


def test_the_warm_up_is_uniform_and_the_replay_ratio_holds(tmp_path):
    train(td3, tmp_path, env=Thermostat, frames=400, warm_up=320, replay_size=800, replay_ratio=5)
    assert stored_rows(tmp_path)["action"][:320].histc(4, 5, 35).tolist() == pytest.approx([80] * 4, abs=25)
    actor, *_, critic = last_checkpoint(tmp_path)["optimizer_state_dict"]["state"].values()
    assert (actor["step"], critic["step"]) == (80 * 5 // 64, 12)


@pytest.mark.parametrize(("steps", "kept"), [(1, 0), (5, 0.8)])
def test_noise_lasts_and_is_scaled_to_the_bounds(tmp_path, steps, kept):
    class Endless(Thermostat):
        def step(self, action):
            return super().step(action)[0], 0.0, False, False, {}

    options = {
        "envs": 1,
        "steps": 500,
        "frames": 3000,
        "replay_size": 4000,
        "warm_up": 0,
        "replay_ratio": 1e-9,
    }
    train(td3, tmp_path, env=Endless, noise_steps=steps, eval_max_episode_steps=1, **options)
    noise = stored_rows(tmp_path)["action"].flatten().numpy() - toolkit.load_policy(tmp_path).act(
        {"now": [0]}
    )
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.1 * 15), abs=0.25)
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(kept, abs=0.05)


def test_epsilon_falls_and_that_share_of_actions_is_random(tmp_path):
    options = {"steps": 250, "frames": 3000, "replay_size": 7000, "warm_up": 0, "replay_ratio": 1e-9}
    train(
        dqn,
        tmp_path,
        env=lambda: Counter(1, actions=Discrete(4)),
        epsilon=0.4,
        epsilon_frames=1000,
        **options,
    )
    assert [row["epsilon"] for row in rows(tmp_path)[:3]] == pytest.approx([0.7, 0.4, 0.4])
    is_greedy = stored_rows(tmp_path)["action"][1000:] == toolkit.load_policy(tmp_path).act([0])
    assert is_greedy.float().mean() == pytest.approx(0.6 + 0.4 / 4, abs=0.04)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (dqn, {"env": "Pendulum-v1"}, "one discrete choice.*Use sac, td3 or ppo"),
        (dqn, {"env": lambda: Counter(actions=MultiDiscrete([2, 2]))}, "Use ppo"),
        (td3, {"env": "CartPole-v1"}, "finite bounds.*Use dqn, sac or ppo"),
        (sac, {"env": lambda: Counter(actions=Box(-np.inf, 1, (1,)))}, "finite bounds.*Use ppo"),
        (sac, {"env": Everything, "ignore_keys": ["note"]}, "Use ppo"),
        (sac, {"env": "CartPole-v1", "quantiles": 5}, "needs continuous actions"),
        (csac, {"env": Everything, "ignore_keys": ["note"]}, "Use ppo"),
        (sac, {"quantiles": 2}, "--drop 2 leaves none"),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused_before_training(tmp_path, recipe, settings, message):
    with pytest.raises(toolkit.InputError, match=message):
        train(recipe, tmp_path / "a", **settings)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("recipe", "settings", "suffix"),
    [
        (sac, {"noise_steps": 4, "normalize": True}, "pt2"),
        (dqn, {"env": "Taxi-v4"}, "pt2"),
        (csac, {}, "pt2"),
        pytest.param(sac, {"env": "Taxi-v4"}, "onnx", marks=slow),
        pytest.param(sac, {}, "onnx", marks=slow),
        pytest.param(td3, {"noise_steps": 4, "normalize": True}, "onnx", marks=slow),
        pytest.param(dqn, {}, "onnx", marks=slow),
    ],
    ids=named,
)
def test_its_run_opens_and_exports_with_no_code_named(cli, tmp_path, recipe, settings, suffix, curves):
    train(recipe, tmp_path / "run", frames=64, max_episode_steps=10, **settings)
    assert cli("resume run --frames 96")[0] == cli("eval run --sample --episodes 1")[0] == 0
    status, output, errors = cli(f"export run --to policy.{suffix}")
    assert (status, "agrees with the policy" in output, "next_state" in output) == (0, True, False), errors


@slow
@pytest.mark.parametrize("collector", ["sync", "async", "server", "torchrl"])
@pytest.mark.parametrize(
    ("recipe", "settings"), [(td3, {"noise_steps": 4, "normalize": True}), (dqn, {})], ids=named
)
def test_every_collector_fills_the_memory_at_the_same_ratio(tmp_path, recipe, settings, collector):
    train(recipe, tmp_path, frames=96, collector=collector, workers=2, max_episode_steps=8, **settings)
    assert len(stored_rows(tmp_path)["action"]) == 96
    assert [*last_checkpoint(tmp_path)["optimizer_state_dict"]["state"].values()][-1]["step"] == 64 * 16 / 32


def assert_same_state(first, second, **tolerance):
    states = []
    for saved in map(last_checkpoint, (first, second)):
        loss = {name: own for name, own in saved["tracked"]["loss"].items() if torch.is_tensor(own)}
        states.append([saved["model_state_dict"], saved["optimizer_state_dict"], loss])
    torch.testing.assert_close(*states, **{"atol": 0, "rtol": 0} | tolerance)


EVERYTHING = {"n_step": 2, "priority": 0.5, "layer_norm": True, "normalize": True, "max_episode_steps": 7}
VARIANTS = [
    (sac, {"noise_steps": 3, "quantiles": 4, "frame_stack": 2}),
    (sac, {"env": "tests.tiny_envs:Forbidden"}),
    (csac, {"critic_hidden": (8,)}),
    (csac, {"env": "tests.tiny_envs:Forbidden", "critic_hidden": (8,)}),
    (
        td3,
        {
            "env": "tests.tiny_envs:Line",
            "env_kwargs": {"continuous": True},
            "hindsight": 0.5,
            "policy_delay": 3,
        },
    ),
    (dqn, {"env": "Taxi-v4", "target_every": 32, "epsilon_frames": 80}),
]


@pytest.mark.parametrize(("recipe", "settings"), VARIANTS, ids=named)
def test_compiled_equals_eager(tmp_path, recipe, settings):
    for mode in ("on", "off"):
        options = EVERYTHING | {"frames": 112, "replay_ratio": 6, "priority": 1e-9}  # rounding moves no draw
        train(recipe, tmp_path / mode, compile=mode, **options | settings)
        assert summary(tmp_path / mode)["compiled"] == (mode == "on")
    for saved in map(last_checkpoint, (tmp_path / "on", tmp_path / "off")):
        assert saved["optimizer_state_dict"]["state"][0]["step"] >= 5
    assert_same_state(tmp_path / "on", tmp_path / "off", atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("tau", "is_copied"), [(1, True), (0.5, False)])
def test_the_target_is_a_copy_of_the_weights_at_its_last_update(tmp_path, tau, is_copied):
    for frames in (80, 112):  # the batch that passes 96 frames copies before it trains
        train(dqn, tmp_path / str(frames), frames=frames, target_every=96, tau=tau, compile="on")
    then, now = (last_checkpoint(tmp_path / name)["tracked"]["loss"] for name in ("80", "112"))
    name = next(key for key in then if key.startswith("value_network_params") and key.endswith("weight"))
    assert torch.equal(now[f"target_{name}"], then[name]) == is_copied
    assert not torch.equal(now[name], then[name])


def test_bfloat16_stays_near_float32(tmp_path):
    for name in ("float32", "bfloat16"):
        train(sac, tmp_path / name, frames=64, hidden=(96, 96), minibatch=96, compile="on", precision=name)
    exact, rounded = (rows(tmp_path / name)[-1]["loss_qvalue"] for name in ("float32", "bfloat16"))
    assert 0 < abs(exact - rounded) < 0.01 * exact


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(memory, "_PAGE_BYTES", 1500)


@pytest.mark.parametrize(("recipe", "settings"), VARIANTS, ids=named)
def test_a_resume_from_pages_is_exact(tmp_path, cli, small_pages, recipe, settings):
    options = EVERYTHING | settings | {"frames": 320, "save_every": 32, "replay_size": 150, "replay_ratio": 6}
    train(recipe, tmp_path / "whole", compile="on", **options)
    earlier = min((tmp_path / "whole").glob("checkpoints/*"))
    assert len(torch.load(earlier)["pages"]) > 1
    status, _, errors = cli(f"resume {earlier} --out parts --trust-code")
    assert (status, "warning" in errors) == (0, False), errors
    assert_same_state(tmp_path / "parts", tmp_path / "whole")


def test_a_page_is_written_once_and_goes_with_the_last_checkpoint_that_needs_it(
    tmp_path, small_pages, monkeypatch
):
    written, put = [], Pages.put
    monkeypatch.setattr(Pages, "put", lambda *given: written.append(put(*given)) or written[-1])
    (tmp_path / "replay").mkdir()
    (tmp_path / "replay/notes.pt").touch()
    for frames in (320, 640):
        train(dqn, tmp_path, frames=frames, save_every=16, replay_ratio=1, resume=True)
    needed = {name for file in tmp_path.glob("checkpoints/*") for name in torch.load(file)["pages"]}
    assert {file.name for file in (tmp_path / "replay").iterdir()} == {*needed, "notes.pt"}
    assert len(needed) < len(written) == len(set(written))


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"PK")])
def test_a_lost_page_costs_only_its_own_frames(tmp_path, small_pages, capsys, harm):
    train(dqn, tmp_path, frames=160, replay_ratio=1)
    first, end, name = last_checkpoint(tmp_path)["tracked"]["replay"]["pages"][1]
    harm(tmp_path / "replay" / name)
    assert train(dqn, tmp_path, frames=176, replay_ratio=1, resume=True).frames == 176
    assert "missing or damaged" in capsys.readouterr().err
    assert 176 - (end - first) - 2 <= rows(tmp_path)[-1]["replay_frames"] < 176


@pytest.mark.parametrize(
    "more",
    [
        "sac",
        pytest.param("td3 --compile on --replay-dir .", marks=slow),
        pytest.param("dqn --ranks 2 --priority 0.5 --n-step 3", marks=slow),
    ],
)
def test_a_killed_run_ends_where_an_unbroken_one_does(cli, tmp_path, more):
    flags = f"{more} --preset none --hidden 8 --frames 1600 --warm-up 32 --replay-size 100 --replay-ratio 3"
    flags += " --minibatch 20 --save-every 32 --log-every 32 --eval-episodes 1 --device cpu"
    process, _ = start_training(flags, tmp_path / "parts")
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert 0 < last_checkpoint(tmp_path / "parts")["frames"] < 1600
    assert cli("resume parts")[0] == cli(f"train {flags} --out whole")[0] == 0
    assert_same_state(tmp_path / "parts", tmp_path / "whole")
    parts, whole = ([row.get("loss_qvalue") for row in rows(tmp_path / name)] for name in ("parts", "whole"))
    assert parts == whole
