"""Navigation to any target: the task, its batched form, and the encoder that matches pictures."""

import shutil

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import ExifTags, Image

import toolkit
from tests.envs.test_navigation import corridor
from tests.helpers import rows
from toolkit import InputError
from toolkit.envs import EnvSource, PicturePolicy, generate_scenes
from toolkit.envs.scores import TASK_REWARD
from toolkit.envs.tasks.navigation.glimpses import disguised, glimpse, random_hues
from toolkit.envs.tasks.navigation.picture_policy import _pixels
from toolkit.models.networks.matching import Matching, _one_plus_squared_distances
from toolkit.recipes import a3c, ppo

ROOMS = "toolkit/Rooms-v0"


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    generate_scenes(folder, count=3, size=4, features=1, hold_out=1)
    return folder


def episodes(env, count):
    for seed in range(count):
        env.reset(seed=seed)
        yield env.unwrapped._walks.episodes[0]


def from_state_0(source):
    env = source.make()
    next(episode for episode in episodes(env, 99) if episode.start == 0)
    return env


def test_getting_nearer_is_paid_in_training_and_is_never_scored(tmp_path):
    source = EnvSource(ROOMS, {"scenes": corridor(tmp_path), "targets": ["hall:2"], "nearer": 0.5})
    actions, task = (0, 3, 1, 0, 0), [-0.01, -0.01, -0.1, -0.01, 10]
    for own, paid in ((source, [0.49, -0.51, -0.1, 0.49, 10.5]), (source.for_evaluation(), task)):
        env = from_state_0(own)
        steps = [env.step(action) for action in actions]
        assert [step[1] for step in steps] == pytest.approx(paid)
        assert [step[4][TASK_REWARD] for step in steps] == task
        assert [(step[0]["last_action"], step[2]) for step in steps] == [
            (a, i == 4) for i, a in enumerate(actions)
        ]
    assert steps[-1][4]["spl"] == steps[-1][4]["spl/named targets, near"] == 2 / 5


def test_training_never_aims_at_what_is_held_out_and_evaluation_names_it(rooms):
    source = EnvSource(ROOMS, {"scenes": rooms, "held_out_targets": 0.25})
    trained = {(scene.path.stem, target) for scene, _, target in episodes(source.make(), 1_500)}
    # Each room has 14 places, of which 3 are held out with all four headings.
    assert len(trained) == 2 * 11 * 4
    assert len({(name, target // 4) for name, target in trained}) == 2 * 11
    env, kinds = source.for_evaluation().make(), {}
    for scene, _, target in episodes(env, 200):
        [kind] = [name[4:] for name in env.step(1)[4] if name.startswith("spl/") and "," not in name]
        kinds.setdefault(kind, set()).add((scene.path.stem, target))
    assert kinds["other targets"] <= trained
    assert not kinds["held-out targets"] & trained
    assert {name for name, _ in kinds["held-out rooms"]} == {"room_02"} - {name for name, _ in trained}


def test_a_room_on_both_sides_is_refused(rooms, tmp_path):
    shutil.copytree(rooms / "held-out", tmp_path / "Held Out")
    shutil.copy(rooms / "held-out/room_02.h5", tmp_path)
    with pytest.raises(InputError, match=r"room_02\.h5 is held out, but"):
        EnvSource(ROOMS, {"scenes": tmp_path})
    with pytest.raises(InputError, match="leaves none of the 2 scenes"):
        generate_scenes(tmp_path / "new", hold_out=2)


def test_the_batched_form_plays_what_the_single_one_does(rooms):
    single, many = (
        gymnasium.make(ROOMS, 7, scenes=rooms),
        gymnasium.make_vec(ROOMS, 1, scenes=rooms, max_episode_steps=7),
    )
    check_env(single.unwrapped, skip_render_check=True)
    seen, shown, ends = single.reset(seed=3)[0], many.reset(seed=3)[0], set()
    for action in np.random.default_rng(0).integers(4, size=600):
        np.testing.assert_equal(seen, {key: own[0] for key, own in shown.items()})
        seen, *signals, info = single.step(action)
        shown, *columns, infos = many.step([action])
        assert signals == [column[0] for column in columns]
        if any(signals[1:]):
            np.testing.assert_equal(seen, {key: own[0] for key, own in infos["final_obs"].items()})
            assert info == {
                k: v[0] for k, v in (infos["final_info"] | {TASK_REWARD: infos[TASK_REWARD]}).items()
            }
            seen, ends = single.reset()[0], ends | {signals[1]}
    assert ends == {True, False}


def test_rows_of_the_batched_form_keep_to_their_own_episodes(rooms):
    many, generator, arrivals = gymnasium.make_vec(ROOMS, 16, scenes=rooms), np.random.default_rng(0), 0
    shown = many.reset(seed=0)[0]
    for _ in range(300):
        goals = shown["goal"]
        shown, _, arrived, cut, info = many.step(generator.integers(4, size=16))
        assert (shown["goal"] == goals)[~(arrived | cut)].all()
        assert (shown["last_action"] == 4).tolist() == (arrived | cut).tolist()
        if arrived.any():
            assert (info["final_obs"]["view"] == goals)[arrived].all()
            arrivals += arrived.sum()
    assert arrivals > 20


def test_a_disguise_changes_hues_and_sides_and_a_right_turn_still_looks_like_one(rooms):
    picture = np.uint8([[[[90, 90, 90], [150, 100, 110]]]])
    [[[colour, grey]]] = disguised(picture, random_hues(np.random.default_rng(0))[None], np.array([True]))
    assert (grey.tolist(), int(colour.sum())) == ([90] * 3, pytest.approx(360, abs=1))
    assert colour.std() == pytest.approx(picture[0, 0, 1].std(), abs=1)
    assert np.abs(colour.astype(int) - [150, 100, 110]).max() > 10
    env, turns = gymnasium.make(ROOMS, scenes=rooms).unwrapped, set()
    for _, start, _ in episodes(env, 20):
        env.step(1)
        turns.add((bool(env._walks._is_mirrored[0]), (env._walks.state(0) - start) % 4))
    assert turns == {(False, 1), (True, 3)}


def test_matching_finds_a_shifted_picture_whatever_its_brightness():
    first, second = torch.randn(2, 3, 5, 4)
    torch.testing.assert_close(
        _one_plus_squared_distances(first, second), 1 + torch.cdist(first, second) ** 2
    )
    encoder = Matching(gymnasium.make(ROOMS).observation_space)
    view = torch.tensor([200, 200, 200], dtype=torch.uint8).repeat(1, 8, 32, 1)
    goal = torch.tensor([20, 90, 200], dtype=torch.uint8).repeat(1, 8, 32, 1)
    view[:, :, 7], goal[:, :, 20] = torch.tensor([240, 120, 160]), torch.tensor([180, 90, 120])
    seen = encoder({"view": view, "goal": goal, "last_action": torch.tensor([4])})[0, 64:96]
    assert (seen > 0.4).nonzero().tolist() == [[7]]
    assert seen.sort().values[-2] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [ppo, a3c])
def test_it_finds_targets_in_a_room_that_it_never_saw_also_from_pictures(recipe, rooms, tmp_path):
    settings = {"scenes": str(rooms), "frames": 150_000, "eval_episodes": 1, "log_every": 10_000}
    run = recipe.train(recipe.Config(preset="rooms", **settings, out=tmp_path / "run"))
    assert max(row.get("episode_return") or 0 for row in rows(tmp_path / "run")) <= 10
    scores = toolkit.evaluate(run, scenes=rooms / "held-out", episodes=100, sample=True)
    assert scores["spl"] > 2 * scores["random_spl"]

    robot, found = PicturePolicy(toolkit.load_policy(run)), []
    policy, env = toolkit.load_policy(run), EnvSource(ROOMS, {"scenes": rooms}).for_evaluation().make()
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        scene, _, target = env.unwrapped._walks.episodes[0]
        robot.reset(scene.view(target))
        policy.reset()
        for _ in range(8):
            found.append((robot.act(env.unwrapped.render(), sample=False), policy.act(observation)))
            observation = env.step(found[-1][1])[0]
    assert all(from_pictures == own for from_pictures, own in found)
    assert len(set(found)) > 1


def test_a_glimpse_is_the_mean_of_its_pixels(rooms):
    with h5py.File(rooms / "room_01.h5") as file:
        view = file["observation"][5]
    assert glimpse(view) == pytest.approx(view.reshape(8, 6, 32, 2, 3).mean((1, 3)), abs=1.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scenes missing", "There is no folder missing in "),
        ("--scenes outer/inner/hall.h5", "is a file"),
        ("--scenes outer", "give --scenes outer/inner"),
        ("--scenes plans", "toolkit scenes --plans"),
        ("--scenes views", "toolkit scenes --views"),
        ("--scenes outer/inner --targets lab:1", "which --targets names"),
        ("--scenes outer/inner --env-kwargs nearer=-1", "In --env-kwargs, nearer must be at least 0"),
        ("--scenes outer/inner --preset none", "Add --preset rooms"),
    ],
)
def test_a_refusal_names_the_mistake(cli, tmp_path, flags, message):
    for file in ("outer/inner/notes.txt", "plans/one.npy", "views/lab/poses.csv"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    corridor(tmp_path / "outer/inner")
    status, _, errors = cli(f"train ppo --preset rooms {flags}")
    assert (status, message in errors) == (2, True), errors


def test_a_turned_photograph_is_the_same_as_a_file_and_as_an_image(tmp_path):
    upright, exif = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(file := tmp_path / "phone.png", exif=exif)
    with Image.open(file) as image:
        assert _pixels(image).tolist() == _pixels(file).tolist() == upright.tolist()
