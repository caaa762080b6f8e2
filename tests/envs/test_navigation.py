import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import toolkit
from tests.helpers import make_model
from toolkit import InputError
from toolkit.envs import EnvSource, generate_scenes
from toolkit.envs.tasks.navigation.features import random_features
from toolkit.recipes import a3c

NAVIGATION = "toolkit/Navigation-v0"


def corridor(folder, name="hall", width=5, dtype="f8", compression=None, **changes):
    """States 0, 1 and 2 in a line, where turning collides, and 3 walled off. Features equal the state."""
    datasets = {
        "graph": np.float32([[1, -1, -1, -1], [2, -1, -1, 0], [-1, -1, -1, 1], [-1] * 4]),
        "shortest_path_distance": [[0, 1, 2, -1], [1, 0, 1, -1], [2, 1, 0, -1], [-1, -1, -1, 0]],
        "location": [[0, 0], [0, 0.5], [0, 1], [2, 2]],
        "rotation": [0] * 4,
        "resnet_feature": (np.arange(4)[:, None, None] + np.zeros((4, 2, width)) + [[0], [9]]).astype(dtype),
        "observation": np.zeros((4, 3, 7, 3), np.uint8),
    }
    with h5py.File(folder / f"{name}.h5", "w") as file:
        for key, array in (datasets | changes).items():
            if array is not None:
                file.create_dataset(key, data=array, compression=compression)
    return folder


def from_state_0(folder, limit=50):
    env = EnvSource(NAVIGATION, {"scenes": folder, "targets": ["hall:2"]}, limit).for_evaluation().make()
    return next((env, first) for seed in range(99) if not (first := env.reset(seed=seed)[0])["history"].any())


@pytest.mark.parametrize(("dtype", "compression"), [("f8", None), (">f2", None), ("u1", "gzip")])
def test_an_episode_by_hand(tmp_path, dtype, compression):
    env, first = from_state_0(corridor(tmp_path, dtype=dtype, compression=compression))
    assert isinstance(env.unwrapped._scene.features, np.memmap)
    assert first["goal"].tolist() == [[2] * 4] * 5
    steps = [env.step(action) for action in (0, 1, 0)]
    assert [step[1:3] for step in steps] == [(-0.01, False), (-0.1, False), (10, True)]
    assert steps[-1][0]["history"].flatten().tolist() == [0, 1, 1, 2] * 5  # feature * 4 + time
    info = steps[-1][4]
    assert [info[name] for name in ("success", "spl", "path_length", "collisions", "spl/hall:2")] == [
        1,
        2 / 3,
        3,
        1,
        2 / 3,
    ]


def test_a_cut_episode_is_a_failure_and_the_random_walk_is_exact(tmp_path):
    env, _ = from_state_0(corridor(tmp_path), limit=3)
    *_, terminated, truncated, info = [env.step(1) for _ in range(3)][-1]
    assert (terminated, truncated, info["success"], info["spl"]) == (False, True, 0, 0)
    in_two, in_three = 1 / 16, (3 + 2) / 64
    assert info["random_success"] == pytest.approx(in_two + in_three)
    assert info["random_spl"] == pytest.approx(in_two + in_three * 2 / 3)
    assert info["random_path_length"] == pytest.approx(3 - in_two)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"graph": None}, "hall:2", r"hall\.h5: the dataset 'graph' is missing"),
        ({"rotation": [0] * 3}, "hall:2", r"hall\.h5: rotation has shape \(3,\).*\(4\)"),
        ({"graph": np.full((4, 4), 7)}, "hall:2", r"hall\.h5: graph names states outside"),
        ({}, "hall:4", r"hall\.h5: target 4 is out of range"),
        ({}, "hall:3", r"hall\.h5: target 3 is unreachable"),
        ({}, "hal:2", "Did you mean hall"),
        ({}, "hall", "entries like"),
    ],
)
def test_a_bad_scene_is_named_with_its_cause(tmp_path, changes, target, message):
    with pytest.raises(InputError, match=message):
        EnvSource(NAVIGATION, {"scenes": corridor(tmp_path, **changes), "targets": [target]})


def test_generated_rooms_are_whole_and_their_features_come_from_the_views_alone():
    env = gymnasium.make(NAVIGATION).unwrapped
    check_env(env, skip_render_check=True)
    assert len(env._pairs) == 6
    for scene in {scene for scene, _ in env._pairs}:
        assert 100 <= len(scene.graph) < 4 * 36
        with h5py.File(scene.path) as file:
            views = file["observation"][:]
        np.testing.assert_allclose(random_features(views, 128), scene.features, atol=1e-5)
        # A block looks the same from each side, and then the features must not tell the places apart.
        assert len(np.unique(scene.features, axis=0)) == len(np.unique(views, axis=0)) > 0.9 * len(views)
        nearest = np.where(scene.graph[..., None] < 0, 999, scene.distance[scene.graph]).min(1)
        assert (np.where(np.eye(len(nearest)), 0, nearest + 1) == scene.distance).all()


def test_each_scene_has_its_own_head(tmp_path):
    generate_scenes(tmp_path, count=3, size=2, features=4)
    source, model = make_model(a3c.Config(scenes=tmp_path, targets=["room_02:1"]))
    observation = source.make().reset(seed=0)[0]
    outputs, value = model({f"observation/{key}": torch.tensor(x)[None] for key, x in observation.items()})
    (outputs.sum() + value).backward()
    assert [bool(head.weight.grad.any()) for head in model.network.heads] == [False, True, False]


def test_the_ports_checkpoint_imports_and_acts_as_its_layers_say(cli, tmp_path):
    sizes = {"h_s_flat": (8192, 512), "h_t_flat": (8192, 512), "h_fc2": (1024, 512), "h_fc3": (512, 512)}
    sizes |= {"actor": (512, 4), "critic": (512, 1)}
    port = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()})
    torch.save(port.state_dict(), "checkpoint.pth.tar")
    assert cli("import checkpoint.pth.tar --out run")[0] == 0
    history, goal = torch.randn(2, 2048, 4)
    both = torch.cat([port.h_s_flat(history.flatten()), port.h_s_flat(goal.flatten())]).relu()
    features = port.h_fc3(port.h_fc2(both).relu()).relu()
    policy, observation = (
        toolkit.load_policy("run"),
        {"history": history.numpy(), "goal": goal.numpy(), "scene": 0},
    )
    assert policy.value(observation) == pytest.approx(port.critic(features).item(), abs=1e-5)
    assert policy.act(observation) == port.actor(features).argmax()
    assert "Check --env" in cli("eval run")[2]  # the default rooms' features are narrower
    corridor(corridor(tmp_path, width=2048), "other", width=2048)
    assert cli("eval run --scenes . --targets other:2 --episodes 1 --max-episode-steps 3")[0] == 0
    assert (
        cli("resume run --scenes . --frames 1 --workers 1 --eval-episodes 1 --eval-max-episode-steps 3")[0]
        == 0
    )
