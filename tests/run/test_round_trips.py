"""What we store comes back the same."""

import collections
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from tests.config.test_config import some_settings
from tests.helpers import small_config
from tests.tiny_envs import Counter
from toolkit.config.base import stored_settings
from toolkit.config.toml import from_stored
from toolkit.errors import InputError
from toolkit.recipes import ppo
from toolkit.spaces import Spaces
from toolkit.store.checkpoint import read_checkpoint, write_checkpoint
from toolkit.store.folder import RunFolder
from toolkit.store.storable import storable

REQUIRED = dict.fromkeys(
    ["recipe", "config", "model", "model_state_dict", "optimizer_state_dict", "frames", "epochs"]
)
texts = st.text(st.characters(), max_size=5) | st.sampled_from(
    ["<none>", "<tuple>", "none", "10", "caf\udce9"]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
keys = scalars | st.tuples(st.integers(), texts)
options = st.recursive(
    scalars | st.just(Path("a/b")),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=8,
)


def through_a_checkpoint(folder, value):
    write_checkpoint(folder / "a.pt", REQUIRED | {"value": value})
    return read_checkpoint(folder / "a.pt")["value"]


@settings(max_examples=150)
@given(some_settings, st.dictionaries(texts, options, max_size=3))
def test_any_config_and_env_options_come_back_from_a_run_folder(tmp_path_factory, chosen, env_kwargs):
    config = ppo.Config(**chosen | {"preset": "none", "env_kwargs": env_kwargs})
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.write_config(stored_settings(config))
    from_checkpoint = ppo.Config(**from_stored(through_a_checkpoint(folder.path, stored_settings(config))))
    for again in (ppo.Config.from_file(folder.config), from_checkpoint):
        assert again == config
        assert {k: type(v) for k, v in again.env_kwargs.items()} == {
            k: type(v) for k, v in env_kwargs.items()
        }


@st.composite
def boxes(draw):
    shape, dtype = (
        draw(st.lists(st.integers(1, 12), max_size=3)),
        draw(st.sampled_from(["float32", "float64", "int16", "uint8"])),
    )
    varies = [size if draw(st.booleans()) else 1 for size in shape]
    low = np.broadcast_to(
        np.random.default_rng(draw(st.integers(0, 9))).uniform(0, 50, varies), shape
    ).astype(dtype)
    high = (
        np.full(shape, np.inf, dtype)
        if "float" in dtype and draw(st.booleans())
        else np.asarray(low + 7, dtype)
    )
    return spaces.Box(low, high, dtype=dtype)


counts = st.integers(1, 5)
leaves = boxes() | st.builds(spaces.Discrete, counts, start=st.integers(-3, 3))
leaves |= st.builds(spaces.MultiDiscrete, st.lists(counts, min_size=1, max_size=3))
leaves |= st.builds(spaces.MultiBinary, counts | st.lists(counts, min_size=1, max_size=2))
names = st.sampled_from(["a", "b", "é", np.str_("c")])
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=2))
        | st.builds(spaces.Dict, st.dictionaries(names, inner, min_size=1, max_size=2))
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(any_space, any_space)
def test_any_spaces_come_back(tmp_path_factory, observations, actions):
    before = Spaces(observations, actions)
    after = Spaces.from_description(through_a_checkpoint(tmp_path_factory.getbasetemp(), before.describe()))
    assert (after.observation_space, after.action_space, after.keys) == (observations, actions, before.keys)


class Level(enum.IntEnum):
    LOW = 1


odd = [
    np.float64(1),
    np.str_("a"),
    Level.LOW,
    b"",
    b"a",
    2**3000,
    1j,
    object(),
    torch.Size([1]),
    torch.int8,
    {1},
]
odd += [
    collections.deque(),
    np.array(["a"]),
    np.ones(2, np.uint16),
    torch.nn.Parameter(torch.ones(1)),
    Path(),
]
odd += [np.datetime64("2020"), frozenset(), range(2), torch.device("cpu"), np.ones(3)[::-1], 2**70]
states = st.recursive(
    scalars | st.sampled_from(odd),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(keys, inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=3,
)


@settings(max_examples=300)
@given(states)
def test_any_checkpoint_that_we_write_we_read(tmp_path_factory, state):
    try:
        expected = storable(state, "x")
    except InputError:
        return
    assert repr(through_a_checkpoint(tmp_path_factory.getbasetemp(), state)) == repr(expected)


@pytest.mark.parametrize("varies", [(1, 1, 4), (480, 640, 4)])
def test_a_large_box_with_its_own_bounds_opens_at_once(tmp_path, varies):
    high = np.broadcast_to(np.random.default_rng(0).uniform(1, 9, varies), (480, 640, 4)).astype(np.float32)
    space = spaces.Box(np.zeros_like(high), high)
    description = through_a_checkpoint(tmp_path, Spaces(space, spaces.Discrete(2)).describe())
    assert Spaces.from_description(description).observation_space == space
    assert (tmp_path / "a.pt").stat().st_size < 2 * high.nbytes


class Maze(Counter):
    def __init__(self, goal, bonus):
        super().__init__(length=bonus[10] if goal == (3, 3) else 1)


def test_evaluation_gets_the_env_that_was_trained_on_or_asks_for_it(tmp_path):
    ppo.train(small_config(env=Maze, env_kwargs={"goal": (3, 3), "bonus": {10: 5}}, out=tmp_path / "a"))
    assert toolkit.evaluate(tmp_path / "a", env=Maze)["return_mean"] == 5
    ppo.train(
        small_config(env=Maze, env_kwargs={"goal": (3, 3), "bonus": {10: 5, 0: print}}, out=tmp_path / "b")
    )
    with pytest.raises(InputError, match="bonus was a Python object"):
        toolkit.evaluate(tmp_path / "b", env=Maze)
