import importlib.util
import re
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import toolkit
from toolkit import InputError
from toolkit.envs import PicturePolicy, generate_scenes, scenes_from_plans, scenes_from_views
from toolkit.envs.tasks.navigation.grid import distances, moves
from toolkit.recipes import a3c

NAVIGATION = "toolkit/Navigation-v0"
# An L of three points, and one that stands apart.
PLAN = np.array([(-1.0, 2.25), (-0.75, 2.25), (-1.0, 2.0), (0.5, 2.0)])
PLACES = [(0, 0), (0, 0.5), (0.5, 0.5)]


def datasets(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


def assert_same(first, second, but=()):
    first, second = datasets(first), datasets(second)
    assert first.keys() == second.keys()
    for name in first.keys() - set(but):
        np.testing.assert_allclose(first[name], second[name], atol=1e-6, err_msg=name)


def from_plan(folder, points, **options):
    folder.mkdir()
    np.save(folder / "flat.npy", points)
    return scenes_from_plans(folder, folder / "out", **options)[0]


def test_a_plan_by_hand(tmp_path, capsys):
    scene = datasets(path := from_plan(tmp_path / "a", PLAN))
    assert path.name == "flat.h5"
    assert "flat is in 2 pieces" in capsys.readouterr().err
    assert scene["location"][::4].tolist() == [[-1, 2], [-1, 2.25], [-0.75, 2.25], [0.5, 2]]
    assert scene["graph"][[0, 2, 5]].tolist() == [[4, 1, 3, -1], [-1, 3, 1, 6], [9, 6, 4, -1]]
    assert scene["shortest_path_distance"][0].tolist() == [0, 1, 2, 1, 1, 2, 3, 2, 4, 3, 4, 3, *[-1] * 4]
    ceiling = (scene["observation"][:, 0, 32] == 191).all(-1)
    assert not ceiling[2]  # a wall right ahead fills the view


def test_start_and_goal_lie_in_one_piece(tmp_path):
    folder = from_plan(tmp_path / "a", PLAN).parent
    for target, piece in ((9, set(range(12))), (13, set(range(12, 16)))):
        env = gymnasium.make(NAVIGATION, scenes=folder, targets=[f"flat:{target}"]).unwrapped
        starts = set()
        for seed in range(150):
            env.reset(seed=seed)
            starts.add(env._trail[0])
        assert starts == piece - {target}


def test_distances_obey_the_moves():
    cells = np.argwhere(np.random.default_rng(0).random((9, 7)) < 0.6)
    graph = moves(cells)
    found = distances(graph, np.arange(len(graph))).astype(float)
    assert (found < 0).any()
    found[found < 0] = np.inf
    nearest = np.where(graph[..., None] < 0, np.inf, found[graph]).min(1)
    assert (np.where(np.eye(len(graph)), 0, nearest + 1) == found).all()


@pytest.mark.parametrize(
    "points",
    [
        PLAN[::-1],
        np.tile(PLAN, (2, 1)),
        PLAN.astype(">f4"),
        np.insert(PLAN, 1, 0.9, 1),
        PLAN + 1e-9 * np.eye(4, 2),
    ],
)
def test_a_plan_in_another_form_is_the_same_scene(tmp_path, points):
    assert_same(from_plan(tmp_path / "a", PLAN), from_plan(tmp_path / "b", points))


def test_a_plan_as_a_table(tmp_path):
    rows = "\n".join(f"{z};{x}".replace(".", ",") for x, z in PLAN)
    (tmp_path / "flat.CSV").write_text(f"My flat\n\nZ;X\n{rows}\n")
    assert_same(from_plan(tmp_path / "a", PLAN), scenes_from_plans(tmp_path, tmp_path / "out")[0])


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([*PLAN, (-0.5, 2.25), (-0.25, 2.25), (1.1, 2)], r"row 6: x=1.1, z=2 is 0.1 off the grid"),
        ([*PLAN, (np.nan, 0)], "row 4: the point is NaN"),
        ([*PLAN, (900, 2)], "row 4: a scene spans at most 1,000 cells"),
        (PLAN.T, r"shape \(2, 4\)"),
        (np.ones((5, 2), bool), "holds bool"),
        (np.zeros((0, 2)), r"shape \(0, 2\)"),
        (np.array([{"x": 1}]), "is not an array of numbers"),
        (np.argwhere(np.ones((50, 50))), "2,500 points, and the most is 2,000"),
    ],
)
def test_a_bad_plan_is_named_and_nothing_is_written(tmp_path, points, message):
    np.save(tmp_path / "a-good.npy", PLAN)
    np.save(tmp_path / "bad.npy", points)
    with pytest.raises(InputError, match=f"bad.npy.*{message}"):
        scenes_from_plans(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def picture(state):
    return np.random.default_rng(state).integers(0, 256, (6, 8, 3), np.uint8).repeat(10, 0).repeat(10, 1)


def drive(folder, change=lambda text: text, places=PLACES):
    """Line 2 + n of the table has picture n, which belongs to state n."""
    folder.mkdir(parents=True)
    rows = [
        f"{4 * i + turn:03}.png,{x},{z},{90 * turn}" for i, (x, z) in enumerate(places) for turn in range(4)
    ]
    for state in range(len(rows)):
        Image.fromarray(picture(state)).save(folder / f"{state:03}.png")
    (folder / "poses.csv").write_text(change("\n".join(["file,x,z,heading", *rows]) + "\n"))
    return folder


def test_each_state_has_its_own_picture(cli, tmp_path):
    drive(tmp_path / "lab", lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]))
    assert cli("scenes --views lab --out scenes --features 16")[:2] == (0, "scenes/lab.h5\n")
    scene = datasets("scenes/lab.h5")
    assert np.array_equal(scene["observation"], [picture(state) for state in range(12)])
    assert scene["resnet_feature"].shape == (12, 1, 16)
    assert scene["graph"][[0, 5]].tolist() == [[4, 1, 3, -1], [9, 6, 4, -1]]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: re.sub(r"(\d)\.5", r"\1,5", text.replace(",", ";")),
        lambda text: "\ufeffDrive of 3 May\r\n\r\n" + text.upper().replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", "\t").replace("\t270", "\t-90").replace("\t0\n", "\t360\n"),
        lambda text: re.sub(r"(\d)\n", r"\1°\n", text).replace(",", ", "),
        lambda text: re.sub(r"(?m)^0", r".\\0", text),
    ],
)
def test_poses_as_people_save_them(tmp_path, change):
    [clean] = scenes_from_views(drive(tmp_path / "a"), tmp_path / "out")
    assert_same(clean, scenes_from_views(drive(tmp_path / "b", change), tmp_path / "out")[0])


def test_measured_poses_find_their_cells(tmp_path):
    places, generator = np.argwhere(np.ones((12, 2))) * 0.5 + (3.21, -7.4), np.random.default_rng(0)

    def jittered(text):
        head, *rows = (line.split(",") for line in text.split())
        noise = generator.uniform(-1, 1, (len(rows), 3)) * (0.04, 0.04, 8)
        rows = [[row[0], *map(str, np.float64(row[1:]) + own)] for row, own in zip(rows, noise, strict=True)]
        return "\n".join(map(",".join, [head, *rows]))

    drive(tmp_path / "all" / "exact", places=places)
    drive(tmp_path / "all" / "measured", jittered, places)
    exact, measured = scenes_from_views(tmp_path / "all", tmp_path / "out")
    assert_same(exact, measured, but=["location"])
    np.testing.assert_allclose(datasets(measured)["location"][::4], places, atol=0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("006.png,0,0.5,180\n", "", "line 6: the place x=0, z=0.5 has no view with heading 180"),
        ("006.png,0,0.5,180", "006.png,0,0.5,90", "line 8 has the same place and heading as line 7"),
        ("006.png", "001.png", "line 8 has the same picture as line 3"),
        ("006.png,0,0.5", "006.png,0.2,0.5", "line 8: x=0.2, z=0.5 is 0.2 off the grid"),
        ("006.png,0,0.5,180", "006.png,0,0.5,135", "line 8: the heading 135 is not within"),
        ("006.png,0,0.5,180", "006.png,0,0.5,south", "line 8: the column 'heading' holds 'south'"),
        ("006.png,0,0.5,180", "006.png,0,nan,180", "line 8: the pose is NaN"),
        ("006.png", "006.jpg", "line 8: there is no picture '006.jpg'.*Did you mean 006.png"),
        ("006.png", "", "line 8: there is no picture ''"),
        ("006.png", "poses.csv", "line 8: .*poses.csv cannot be read as a picture"),
        ("x,z", "x,y", "has no column 'z'"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        scenes_from_views(drive(tmp_path / "lab", lambda text: text.replace(old, new)), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_radians_are_not_taken_for_degrees(tmp_path):
    def in_radians(text):
        return re.sub(r"(?m),(\d+)$", lambda found: f",{np.radians(int(found[1]))}", text)

    with pytest.raises(InputError, match="look like radians"):
        scenes_from_views(drive(tmp_path / "lab", in_radians), tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plans . --views .", "--views does not go with --plans"),
        ("--plans . --count 3", "--count does not go with --plans"),
        ("--cell 0.5", "--cell is for --plans or --views"),
        ("--plans nowhere", "no .npy or .csv plan at nowhere"),
        ("--views nowhere", "no poses.csv in nowhere"),
        ("--features vgg", "must be resnet50, or a width"),
        ("--features 0", "must be at least 1"),
    ],
)
def test_the_command_refuses(cli, flags, message):
    status, _, error = cli(f"scenes --out scenes {flags}")
    assert status == 2
    assert message in error


def follows_the_env(tmp_path, features):
    """Given the files, a policy gets the very observations that it was trained on."""
    scenes_from_views(drive(tmp_path / "lab"), tmp_path / "scenes", features=features)
    settings = {"frames": 20, "workers": 1, "envs": 2, "eval_episodes": 1, "eval_max_episode_steps": 2}
    a3c.train(a3c.Config(scenes=tmp_path / "scenes", targets=["lab:9"], out=tmp_path / "run", **settings))
    policy, seen = toolkit.load_policy(tmp_path / "run"), []
    act = policy.act
    policy.act = lambda observation, sample: seen.append(observation) or act(observation, sample=sample)
    robot = PicturePolicy(policy, features)
    env = gymnasium.make(NAVIGATION, scenes=tmp_path / "scenes", targets=["lab:9"]).unwrapped
    for seed in (0, 1):
        observation, _ = env.reset(seed=seed)
        robot.reset(tmp_path / "lab" / "009.png")
        for move in (1, 0, 2, 2, 3):
            assert robot.act(picture(env._trail[-1]), sample=False) == act(observation)
            for key, value in observation.items():
                np.testing.assert_allclose(seen[-1][key], value, atol=1e-4)
            observation = env.step(move)[0]
    return policy, robot


def test_a_policy_takes_raw_pictures(tmp_path):
    policy, robot = follows_the_env(tmp_path, 16)
    with pytest.raises(InputError, match="trained on 16 features"):
        PicturePolicy(policy, 128)
    with pytest.raises(InputError, match=r"Call reset\(goal\)"):
        PicturePolicy(policy, 16).act(picture(0))
    with pytest.raises(InputError, match="not float64"):
        robot.act(picture(0) / 255)


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
def test_resnet_names_its_extra():
    with pytest.raises(InputError, match=r"\.\[resnet\]"):
        generate_scenes("rooms", features="resnet50")
    assert not Path("rooms").exists()


@pytest.mark.slow
def test_resnet_features_are_timms_own(tmp_path, monkeypatch):
    """With random weights, so that nothing is fetched."""
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet50.a1_in1k", num_classes=0).eval()
    monkeypatch.setattr("toolkit.envs.tasks.navigation.features._resnet", lambda: model)
    follows_the_env(tmp_path, "resnet50")
    shape = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    with torch.no_grad():
        wanted = model(timm.data.create_transform(**shape)(Image.fromarray(picture(5)))[None])
    stored = datasets(tmp_path / "scenes" / "lab.h5")["resnet_feature"][5]
    np.testing.assert_allclose(stored, wanted, atol=1e-4)
