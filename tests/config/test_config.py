import dataclasses
import importlib
from pathlib import Path
from typing import Literal

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from toolkit import InputError
from toolkit.cli.recipes import recipe_sources
from toolkit.config import Env, setting
from toolkit.config.base import stored_settings
from toolkit.config.flags import parse_flags
from toolkit.config.presets import presets_of
from toolkit.recipes.ppo import Config


def from_flags(line):
    return parse_flags(Config, line.split(), "ppo")


def test_flags_beat_the_file_which_beats_the_preset_which_beats_defaults(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("gamma = 0.5\nlr = 0.25")
    config = from_flags(f"--config {file} --lr 0.125")
    assert (config.lr, config.gamma, config.epochs, config.value_weight) == (0.125, 0.5, 20, 0.5)
    assert config.preset == "cartpole"


def test_a_value_equal_to_the_default_still_beats_the_preset():
    assert Config(preset="none").gamma == 0.99 != Config().gamma
    assert from_flags("--gamma 0.99").gamma == Config(gamma=0.99).gamma == 0.99


def test_python_and_flags_give_the_same_config():
    flags = "--env Pendulum-v1 --hidden 8 4 --no-normalize --env-kwargs g=9.5 name=a=b on=true --stop-at -200"
    kwargs = {"g": 9.5, "name": "a=b", "on": True}
    assert from_flags(flags) == Config(
        env="Pendulum-v1", hidden=[8, 4], normalize=False, env_kwargs=kwargs, stop_at=-200
    )


def test_replace_keeps_the_presets_values():
    assert dataclasses.replace(Config(), seed=5) == Config(seed=5)


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1M", "1000k", "1000000"])
def test_counts_as_people_type_them(text):
    assert from_flags(f"--frames {text}").frames == 1_000_000


def test_files_as_people_save_them(tmp_path):
    file = tmp_path / "c.toml"
    file.write_bytes(b"\xef\xbb\xbfframes = 1e6\r\nlr = 1\r\ngae-lambda = 0.5\r\n")
    assert Config.from_file(file) == Config(frames=1_000_000, lr=1.0, gae_lambda=0.5)


def test_a_stored_config_repeats_the_run_without_its_preset(tmp_path):
    config = Config(env_kwargs={"a": None, "b": [1, 2]}, target_kl=None, out="somewhere")
    (tmp_path / "c.toml").write_text(tomli_w.dumps(stored_settings(config)))
    assert Config.from_file(tmp_path / "c.toml") == dataclasses.replace(config, preset="none", out=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"gamma": 1.5}, "--gamma must be at most 1"),
        ({"lr": "fast"}, "--lr must be a number"),
        ({"lr": float("nan")}, "finite"),
        ({"frames": 10.5}, "whole number"),
        ({"envs": True}, "whole number"),
        ({"steps": 0}, "--steps must be at least 1"),
        ({"hidden": [64, 0]}, "--hidden must be at least 1"),
        ({"optimizer": "lion"}, "one of adam"),
        ({"normalize": "no"}, "true or false"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
        ({"preset": "cartpol"}, "Did you mean cartpole"),
        ({"workers": 9, "envs": 8}, "needs as many envs"),
        ({"resume": True}, "needs --out"),
    ],
)
def test_bad_values_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        Config(**settings)


@pytest.mark.parametrize(("recipe", "preset"), [(r, p) for r in recipe_sources() for p in presets_of(r)])
def test_every_preset_is_a_valid_config(recipe, preset):
    config = importlib.import_module(f"toolkit.recipes.{recipe}").Config(preset=preset)
    assert (config.preset, config.env) == (preset, presets_of(recipe)[preset].get("env", config.env))


def test_env_kwargs_add_to_the_files_unless_given_empty(tmp_path):
    (tmp_path / "c.toml").write_text("env_kwargs = {a = 1, b = 2}")
    assert from_flags(f"--config {tmp_path}/c.toml --env-kwargs b=3").env_kwargs == {"a": 1, "b": 3}
    assert from_flags(f"--config {tmp_path}/c.toml --env-kwargs").env_kwargs == {}


words = st.text(st.characters(codec="utf-8"), max_size=8).filter(lambda text: not text.startswith("-"))
some_settings = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.floats(0, 1e9),
        "seed": st.integers(0, 2**63 - 1),
        "stop_at": st.none() | st.floats(-1e30, 1e30),
        "hidden": st.lists(st.integers(1, 999), max_size=3),
        "normalize": st.booleans(),
        "optimizer": st.sampled_from(["adam", "sgd"]),
        "env": words,
        "ignore_keys": st.lists(words, max_size=2),
        "env_kwargs": st.dictionaries(st.sampled_from("abc"), st.none() | st.booleans() | st.integers(-9, 9)),
    },
)


@given(some_settings)
def test_any_config_survives_toml_and_flags(tmp_path_factory, settings):
    config, file = Config(preset="none", **settings), tmp_path_factory.getbasetemp() / "any.toml"
    file.write_text(tomli_w.dumps(stored_settings(config)), encoding="utf-8")
    flags = ["--preset", "none"]
    for name, value in settings.items():
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
        flags += [f"--{'no_' * (value is False)}{name}".replace("_", "-"), *map(str, values)]
    assert Config.from_file(file) == parse_flags(Config, flags, "ppo") == config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(Config):
    env: Env = setting("CartPole-v1", "Its own help.", changeable=True)
    data: Path | None = setting(None, "A folder.")
    sizes: list[int] = setting([1], "Some sizes.", least=1)
    order: Literal[1, 2] = 1
    tags: set[str] | None = None


def test_a_path_a_list_and_a_choice_of_numbers_are_settings(tmp_path):
    config = parse_flags(
        Own, ["--data", "a/b", "--sizes", "2", "1k", "--order", "2", "--preset", "none"], "own"
    )
    assert (config.data, config.sizes, config.order) == (Path("a/b"), [2, 1000], 2)
    (tmp_path / "c.toml").write_text(tomli_w.dumps(stored_settings(config)))
    assert Own.from_file(tmp_path / "c.toml") == config
    with pytest.raises(InputError, match="--sizes must be at least 1"):
        Own(sizes=[0])
    with pytest.raises(InputError, match=r"tags has the type set.*Use int, float"):
        Own(tags={"a"})


def test_a_setting_that_is_declared_again_still_names_code(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.toml").write_text('env = "some.module:make"')
    with pytest.raises(InputError, match="--trust-code"):
        Own(out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("recipe", "env"),
    [
        ("ppo", "toolkit/Navigation-v0"),
        ("ppo", "PongNoFrameskip-v4"),
        ("mappo", "mpe2.simple_spread_v3:parallel_env"),
    ],
)
def test_auto_passes_over_presets_that_are_by_name_only(recipe, env):
    assert importlib.import_module(f"toolkit.recipes.{recipe}").Config(env=env).preset == "none"
