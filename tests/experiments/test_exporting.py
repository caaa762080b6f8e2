import json
import os

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import toolkit
from tests.helpers import contents, small_config
from tests.tiny_envs import Counter, Everything
from toolkit.experiments import exporting
from toolkit.recipes import ppo

FORMATS = ["pt2", "onnx"]


def load(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda arrays: {
            name: out.numpy(force=True)
            for name, out in module({key: torch.tensor(a) for key, a in arrays.items()}).items()
        }
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return lambda arrays: dict(zip(names, session.run(None, arrays), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_recipe_exports_and_its_run_is_unchanged(cli, run_of_each_recipe, suffix):
    before = contents(run_of_each_recipe)
    status, output, errors = cli("export", run_of_each_recipe, "--to", f"é policy.{suffix}")
    assert status == 0, errors
    assert int(output.split("policy on ")[1].split()[0]) > 100
    assert contents(run_of_each_recipe) == before


@pytest.mark.parametrize(("suffix", "core"), [("pt2", "gru"), ("onnx", "lstm")])
def test_a_masked_recurrent_policy_plays_as_the_loaded_one_does(tmp_path, suffix, core):
    keys = {"ignore_keys": ["note"], "critic_keys": ["secret"], "normalize_images": core == "lstm"}
    ppo.train(small_config(env=Everything, core=core, sequence=4, lr=0.03, out=tmp_path / "run", **keys))
    exported = toolkit.export(tmp_path / "run", tmp_path / f"policy.{suffix}")
    assert list(exported.inputs) == ["observation/image", "observation/state/vector", "action_mask", "state"]
    step, policy, env = load(exported.path), toolkit.load_policy(tmp_path / "run"), Everything()
    state = np.zeros((1, *exported.inputs["state"][0]), np.float32)
    for seed in range(6):
        observation, mask = env.reset(seed=seed)[0], np.roll([True, False, seed > 2], seed)
        inputs = {
            "observation/image": observation["image"],
            "observation/state/vector": observation["state"]["vector"],
        }
        got = step(
            {key: value[None] for key, value in (inputs | {"action_mask": mask}).items()} | {"state": state}
        )
        expected, state = policy.act(observation, mask), got["next_state"]
        assert got["action/pick"][0] == expected["pick"]
        assert mask[got["action/pick"][0]]
        assert got["action/push"][0] == pytest.approx(expected["push"], abs=1e-5)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_every_kind_of_action_is_legal_far_outside_the_training_data(tmp_path, suffix):
    boxes = Tuple([Box(-0.01, 0.02, (2, 2)), Box(1, 3, (1,), np.int32), Box(0.5, 0.6, (), np.float64)])
    actions = Dict(a=Discrete(3, start=-5), b=MultiDiscrete([2, 3], start=[4, 4]), c=MultiBinary(2), d=boxes)
    ppo.train(small_config(env=lambda: Counter(actions=actions), lr=0.1, out=tmp_path / "run"))
    step = load(toolkit.export(tmp_path / "run", tmp_path / f"policy.{suffix}").path)
    got = step({"observation": np.linspace(-1e6, 1e6, 100, dtype=np.float32)[:, None]})
    for row in range(100):
        action = {key: got[f"action/{key}"][row] for key in "abc"}
        assert actions.contains(action | {"d": tuple(got[f"action/d/{i}"][row, ...] for i in range(3))})


def test_a_file_that_disagrees_is_not_kept(tmp_path, monkeypatch):
    ppo.train(small_config(env="Pendulum-v1", frames=32, out=tmp_path / "run"))
    (tmp_path / "policy.pt2").write_text("an earlier export")
    write = exporting._write_program

    def write_without_the_normaliser(program, *arguments):
        program.state_dict["agent.normalizer.moments.observation.scale"] = torch.ones(3)
        return write(program, *arguments)

    monkeypatch.setattr(exporting, "_write_program", write_without_the_normaliser)
    with pytest.raises(RuntimeError, match="differs from the policy"):
        toolkit.export(tmp_path / "run", tmp_path / "policy.pt2")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["policy.pt2", "run"]
    assert (tmp_path / "policy.pt2").read_text() == "an earlier export"


def test_a_network_that_branches_is_refused(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, values):
            return values if values.sum() > 0 else -values

    ppo.train(small_config(encoder=lambda _: Branching(), frames=32, out=tmp_path / "run"))
    with pytest.raises(toolkit.InputError, match="cannot be exported"):
        toolkit.export(tmp_path / "run", tmp_path / "policy.pt2", encoder=lambda _: Branching())


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_a_file_holds_none_of_the_users_paths_and_telemetry_is_off(tmp_path, monkeypatch, suffix):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    ppo.train(small_config(frames=32, out=tmp_path / "run"))
    content = toolkit.export(tmp_path / "run", tmp_path / f"policy.{suffix}").path.read_bytes()
    assert b"site-packages" not in content
    assert os.path.dirname(toolkit.__file__).encode() not in content
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_the_file_says_what_env_it_is_for(tmp_path, suffix):
    (tmp_path / "world.py").write_text(
        "import gymnasium\ndef make(key, push):\n    return gymnasium.make('CartPole-v1')"
    )
    settings = {"env": f"{tmp_path}/world.py:make", "env_kwargs": {"key": "hunter2", "push": 2.5}}
    settings |= {"wrappers": ["ClipReward(max_reward=1)"], "frame_stack": 2, "frames": 32}
    run = ppo.train(small_config(**settings, out=tmp_path / "run")).path
    file = toolkit.export(run, tmp_path / f"policy{suffix}").path
    if suffix == ".onnx":
        facts = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
        assert facts["opset"] == "20"
    else:
        facts = dict.fromkeys(["env", "env_kwargs", "wrappers", "observation_space", "action_space"], "")
        torch.export.load(file, extra_files=facts)
    assert (facts["env"], json.loads(facts["env_kwargs"])) == ("world.py:make", {"push": 2.5})
    assert json.loads(facts["wrappers"]) == ["ClipReward(max_reward=1)", "--frame-stack 2"]
    seen, actions = (json.loads(facts[f"{side}_space"]) for side in ("observation", "action"))
    assert (seen["shape"], seen["high"][0][1], actions["n"]) == ([2, 4], "inf", 2)
