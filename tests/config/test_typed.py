"""What the user typed is what runs, and what is too large is refused at once."""

import os

import pytest
from gymnasium.spaces import Box, Discrete

from tests.helpers import small_config
from tests.tiny_envs import Counter
from toolkit import InputError
from toolkit.cli.arguments import checked_flags
from toolkit.cli.studies import _SWEEP, _values_by_name
from toolkit.config.flags import parse_flags
from toolkit.envs import EnvSource
from toolkit.recipes import ppo


def typed(*words):
    return parse_flags(ppo.Config, words, "ppo")


def test_a_repeated_list_of_names_adds_up_and_one_of_widths_does_not():
    line = (
        "--env-kwargs a=1 --wrappers A --hidden 3 --env-kwargs b=2 --wrappers B --hidden 4 --LR 1 --Core GRU"
    )
    config = typed(*line.split())
    assert (config.env_kwargs, config.wrappers) == ({"a": 1, "b": 2}, ("A", "B"))
    assert (config.hidden, config.lr, config.core) == ((4,), 1, "gru")


def test_repeated_seeds_add_up():
    assert checked_flags(_SWEEP, ["--seeds", "1", "2", "--seeds", "3"], "sweep") == {"seeds": (1, 2, 3)}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (".5", 0.5),
        ("5.", 5.0),
        ("-1E-3", -0.001),
        ("(3,4)", (3, 4)),
        ("[1, 'a', None]", [1, "a", None]),
        ('{"x":1, "y":true}', {"x": 1, "y": True}),
        ("{10: 5.0}", {10: 5.0}),
        ("{x = 1}", {"x": 1}),
        ("FALSE", False),
        (" True", True),
        ("None", None),
        ("none", "none"),
        ("4x4", "4x4"),
        ("007", "007"),
        ("2024-01-02", "2024-01-02"),
        ("'1'", "1"),
        ("1j", "1j"),
        ("__import__('os').getpid()", "__import__('os').getpid()"),
    ],
)
def test_an_envs_argument_in_each_spelling(text, value, capsys):
    assert repr(typed("--env-kwargs", f"x={text}").env_kwargs) == repr({"x": value})
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "advice"), [("0,5", "decimal point"), ("[a,b]", "quotes"), ("(3,", "whole")]
)
def test_text_that_was_probably_meant_as_something_else_is_named(text, advice, capsys):
    assert typed("--env-kwargs", f"x={text}").env_kwargs == {"x": text}
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, .5,", [0.001, 0.5]),
        ("1;2", [1, 2]),
        ("(1,2),(3,4)", [(1, 2), (3, 4)]),
        ("[8,8],[4]", [[8, 8], [4]]),
        ("0,1", [0, 1]),
    ],
)
def test_a_grid_in_each_spelling(text, values):
    assert _values_by_name("grid", [f"x = {text}"]) == {"x": values}


@pytest.mark.parametrize("text", ["0,001", "0,001;0,003", "10,000,20,000"])
def test_a_grid_with_a_decimal_comma_is_refused(text):
    with pytest.raises(InputError, match="decimal comma"):
        _values_by_name("grid", [f"lr={text}"])


@pytest.mark.parametrize(
    "targets",
    [
        ["room_01:3,4", "room_02:5"],
        ["ROOM_01.h5: 3, 4", "room_02:5,"],
    ],
)
def test_targets_in_each_spelling(targets):
    pairs = EnvSource("toolkit/Navigation-v0", {"targets": targets}).make().unwrapped._pairs
    assert [(scene.path.stem, target) for scene, target in pairs] == [
        ("room_01", 3),
        ("room_01", 4),
        ("room_02", 5),
    ]


def test_a_config_file_in_another_case_and_one_that_is_not_toml(tmp_path):
    (tmp_path / "a.toml").write_text('\n\nLR = "0.5"\nCore = "LSTM"\nnormalize = "True"\n')
    assert ppo.Config.from_file(tmp_path / "a.toml") == ppo.Config(lr=0.5, core="lstm", normalize=True)
    for line in ("My settings", "lr: 0.5", "lr = 0,5", "normalize = False"):
        (tmp_path / "a.toml").write_text(f"seed = 1\n{line}\n")
        with pytest.raises(InputError, match=f"line 2.*{line}"):
            ppo.Config.from_file(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ppo --hidden 1e6 1e6", "--hidden must be at most 65,536, not 1,000,000"),
        ("train ppo --hidden 60000 60000", "weights, and 1,000,000,000 is the most. Lower --hidden"),
        ("train sac --hidden 60000 60000", "Lower --hidden"),
        ("train ppo --core lstm --core-size 60000", "--core-size"),
        ("train ppo --envs 1e9", "--envs must be at most"),
        ("train ppo --ranks 1e6", "--ranks must be at most"),
        ("train ppo --envs 10000 --steps 1 --workers 10000 --ranks 1000", "processes would need about"),
        ("train ppo --frame-stack 1e9", "--frame-stack must be at most"),
        ("train ppo --eval-episodes 1e12", "--eval-episodes must be at most"),
        ("train ppo --frames 100.000", "whole number"),
        ("train sac --minibatch 1e11", "Lower --minibatch"),
        ("train sac --replay-size 1e12", "Lower --replay-size"),
        ("scenes --out s --features 1e9", "--features must be at most"),
        ("sweep ppo --out s --search lr=0.1:1.0 --trials 1e9", "--trials must be at most"),
        (
            "sweep ppo --out s --grid " + " ".join(f"env_kwargs.{n}=1,2,3,4" for n in "abcdefghij"),
            "100,000 is the most",
        ),
    ],
)
def test_a_size_past_its_limit_is_refused(cli, line, message):
    status, _, errors = cli(line)
    assert (status, message in errors, os.listdir()) == (2, True, []), errors


@pytest.mark.parametrize("name", ["observation", "action"])
def test_a_space_past_its_limit_is_refused(name):
    class Huge(Counter):
        def __init__(self):
            self.observation_space, self.action_space = Box(0, 1, (1,)), Discrete(2)
            setattr(self, f"{name}_space", Discrete(10**9))

    with pytest.raises(InputError, match=f"{name} space takes 1,000,000,000 numbers"):
        ppo.train(small_config(env=Huge))


def test_compare_names_what_it_cannot_read_and_draws_any_name(cli, tmp_path, curves):
    latin, japanese = os.fsdecode(b"caf\xe9"), "迷路"
    for seed, name in enumerate([latin, "b", "broken"]):
        ppo.train(
            small_config(
                env=type(japanese, (Counter,), {}), seed=seed, frames=32, out=tmp_path / "runs" / name
            )
        )
    for name in ("metrics.jsonl", "summary.json"):
        (tmp_path / "runs/broken" / name).unlink()
    status, output, errors = cli("compare runs")
    assert (status, "broken is skipped" in output, errors.count("font lacks"), "Glyph" in errors) == (
        0,
        True,
        1,
        False,
    )
    assert r"caf\udce9" in (tmp_path / "comparison/runs.csv").read_text()


@pytest.mark.parametrize("targets", [["room_01:3,", "4"], ["room_01:3;4"], ["room_01:3,room_02:5"]])
def test_targets_outside_the_grammar_are_refused_with_it(targets):
    with pytest.raises(InputError, match="like room:26,37, with spaces only between"):
        EnvSource("toolkit/Navigation-v0", {"targets": targets})
