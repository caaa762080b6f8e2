import sys

import av
import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.helpers import contents, small_config
from toolkit.recipes import ppo


def frames_of(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def test_every_recipe_records_each_step_with_no_display(cli, run_of_each_recipe, monkeypatch, tmp_path):
    monkeypatch.delenv("DISPLAY", raising=False)
    before = contents(run_of_each_recipe)
    status, _, errors = cli("video", run_of_each_recipe, "--episodes", 2, "--sample", "--to", "é: a.mp4")
    assert status == 0, errors
    frames = frames_of(tmp_path / "é: a.mp4")
    assert len(frames) == 2 + sum(int(line.split()[-2]) for line in errors.splitlines() if "Episode" in line)
    assert min(frames[0].shape[:2]) >= 256
    assert not np.array_equal(frames[0], frames[-1])
    assert contents(run_of_each_recipe) == before


def test_a_gif_shows_the_episode_that_eval_plays(tmp_path):
    ppo.train(small_config(env="toolkit/Catch-v0", frames=32, out=tmp_path / "run"))
    for seed in range(3):
        with Image.open(toolkit.record_video(tmp_path / "run", tmp_path / "a.gif", seed=seed, fps=5)) as gif:
            assert (gif.n_frames, gif.size, gif.info["duration"]) == (16, (256, 256), 200)
            gif.seek(15)
            floor = np.array(gif.convert("RGB"))[-1, 8::16]
        is_caught = (floor[:, 2] > 200).sum() == 2  # the ball covers one of the paddle's three cells
        assert toolkit.evaluate(tmp_path / "run", episodes=1, seed=seed)["returns"] == [
            1 if is_caught else -1
        ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("video run --to a.avi", "must end in .mp4 or .gif"),
        ("video . --to a.gif", "holds no last checkpoint"),
        ("export . --to a.pt2", "holds no last checkpoint"),
        ("export run", "--to"),
    ],
)
def test_bad_input_writes_nothing(cli, tmp_path, command, message):
    status, _, errors = cli(command)
    assert (status, message in errors, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("video run", "av", "video"),
        ("export run --to a.onnx", "onnxscript", "export"),
        ("sweep ppo --search lr=0.1:0.2 --out s", "optuna", "search"),
        *(
            (f"train ppo --collector inline --logger {name}", name, name)
            for name in ("tensorboard", "wandb", "mlflow")
        ),
    ],
)
def test_a_missing_extra_names_its_install_command(cli, tmp_path, monkeypatch, command, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, errors = cli(command)
    assert (status, f'pip install ".[{extra}]"' in errors, list(tmp_path.iterdir())) == (2, True, [])
