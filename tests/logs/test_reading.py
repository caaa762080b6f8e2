"""Every kind of log gives the same transitions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import small_config
from tests.tiny_envs import Counter
from toolkit import InputError
from toolkit.logs.files import read_arrays
from toolkit.logs.log import read_log, split_episodes
from toolkit.logs.tables import layout_of
from toolkit.models import Spaces
from toolkit.recipes import ppo

SPACES = Spaces(Box(-99, 99, (1,)), Discrete(2))
# Two episodes: one that ends after two steps, and one that is cut after two, at 12.
ARRAYS = {"observations": [0, 1, 10, 11], "actions": [0, 1, 1, 0], "rewards": [0.5, 1, 2, 3]}
ARRAYS |= {"next_observations": [1, 1, 11, 12], "terminated": [0, 1, 0, 0], "truncated": [0, 0, 0, 1]}
STEPS = [(0, 0, 0.5, 1, 0, 0), (1, 1, 1, 1, 1, 0), (10, 1, 2, 11, 0, 0), (11, 0, 3, 12, 0, 1)]
TABLE = (
    "x,action,reward,next_x,terminated,truncated\n0,0,0.5,1,0,0\n1,1,1,1,1,0\n10,1,2,11,0,0\n11,0,3,12,0,1\n"
)


def steps(file, **columns):
    log = read_log(str(file), columns, SPACES)
    keys = [
        "observation",
        "action",
        *(("next", k) for k in ("reward", "observation", "terminated", "truncated")),
    ]
    return list(zip(*(log[key].flatten().tolist() for key in keys), strict=True))


def npz(folder, without=(), **changes):
    np.savez(folder / "log.npz", **{k: v for k, v in (ARRAYS | changes).items() if k not in without})
    return folder / "log.npz"


def table(folder, text):
    (folder / "log.csv").write_text(text, "utf-8")
    return folder / "log.csv"


def test_usual_and_d4rls_names(tmp_path):
    assert steps(npz(tmp_path)) == STEPS
    assert (
        steps(npz(tmp_path, ("terminated", "truncated"), terminals=[0, 1, 0, 0], timeouts=[0, 0, 0, 1]))
        == STEPS
    )
    assert (
        steps(npz(tmp_path, ("terminated", "truncated"), dones=[0, 1, 0, 1], timeouts=[0, 0, 0, 1])) == STEPS
    )


def test_no_step_leads_into_another_episode(tmp_path):
    cut = npz(tmp_path, ["next_observations"], terminated=[0, 0, 0, 0], truncated=[0, 1, 0, 0])
    assert steps(cut) == [(0, 0, 0.5, 1, 0, 1), (10, 1, 2, 11, 0, 1)]
    unmarked = npz(tmp_path, terminated=[0] * 4, truncated=[0] * 4)
    assert [step[-1] for step in steps(unmarked)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (TABLE, {}),
        (
            "\ufeffMy log\r\n\r\n" + TABLE.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
            {},
        ),
        (TABLE.replace("action", "Move").replace("reward", "profit"), {"action": "move", "Reward": "Profit"}),
        (
            "episode,step,x,next x,action,reward,terminated,note\nb,1,1,1,Up,1,TRUE,a\n"
            "a,1,11,12,down,3,FALSE,b\na,0,10,11,up,2,FALSE,c\nb,0,0,1,Down,0.5,FALSE,d\n",
            {},
        ),
        (
            "date,episode,x,next_x,action,reward,terminated\n2024-01-02,7,1,1,1,1,1\n2024-01-01,7,0,1,0,0.5,0\n"
            "2024-01-02,3,11,12,0,3,0\n2024-01-01,3,10,11,1,2,0\n",
            {},
        ),
    ],
)
def test_a_table_as_it_is_saved(tmp_path, text, columns):
    assert steps(table(tmp_path, text), **columns) == STEPS


def test_parquet(tmp_path):
    from pyarrow import csv, parquet

    parquet.write_table(csv.read_csv(table(tmp_path, TABLE)), tmp_path / "log.parquet")
    assert steps(tmp_path / "log.parquet") == STEPS


def test_each_row_may_be_an_episode_but_that_is_not_guessed(tmp_path):
    file = table(tmp_path, "x,action,reward\n3,1,2\n4,0,5\n")
    assert steps(file, episode="row") == [(3, 1, 2, 3, 1, 0), (4, 0, 5, 4, 1, 0)]
    with pytest.raises(InputError, match="--columns episode=row"):
        steps(file)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (TABLE.replace("action", "move"), {}, "--columns action=NAME"),
        (TABLE, {"rewrd": "x"}, "Did you mean rewards?"),
        (TABLE, {"reward": "profit"}, "no column 'profit'"),
        (TABLE.replace("10,1,2", "10,1,"), {}, "line 4: the column 'reward' is empty"),
        (TABLE.replace("10,1,2", "10,1,nan"), {}, "line 4: the column 'reward' is NaN"),
        (TABLE.replace("reward", "gain"), {"observations": "x"}, "--columns reward=NAME"),
        ("episode,x,action,reward\na,1,0,1\n,2,1,1", {}, "line 3 names no episode"),
        (TABLE.replace("10,1,2", "10,5,2"), {}, "row 2 of actions is not an action"),
    ],
)
def test_refusals(tmp_path, text, columns, message):
    with pytest.raises(InputError, match=message):
        steps(table(tmp_path, text), **columns)


def test_whole_episodes_are_held_out(tmp_path):
    parts = split_episodes(read_log(str(npz(tmp_path)), {}, SPACES), 0.1)
    assert [part["observation"].flatten().tolist() for part in parts] == [[0, 1], [10, 11]]


def test_a_recording_has_the_final_observations(tmp_path):
    run = ppo.train(small_config(env=lambda: Counter(actions=Discrete(1)), frames=32, out=tmp_path / "run"))
    toolkit.evaluate(run, episodes=2, max_episode_steps=2, record=tmp_path / "log.npz")
    assert [(s[0], s[3], s[4], s[5]) for s in steps(tmp_path / "log.npz")] == [(0, 1, 0, 0), (1, 2, 0, 1)] * 2


def days(folder, dates, **columns):
    lines = [f"a,{date},{x},0,1" for x, date in enumerate(dates)]
    return [
        step[0]
        for step in steps(table(folder, "\n".join(["episode,Datum,x,action,reward", *lines])), **columns)
    ]


def test_an_episodes_rows_are_sorted_by_their_dates(tmp_path):
    assert days(tmp_path, ["13.01.2023", "01.02.2023", "02.01.2023"]) == [2, 0, 1]
    assert days(tmp_path, ["1/13/2023", "2/1/2023", "1/2/2023"], step="datum") == [2, 0, 1]
    assert days(tmp_path, ["2023-1-13", "2023-10-1", "2023-2-1"]) == [0, 2, 1]
    assert days(tmp_path, ["03.01.2023", "02.02.2023", "01.03.2023"], step="datum") == [0, 1, 2]
    with pytest.raises(InputError, match="the day or the month first"):
        days(tmp_path, ["02.02.2023", "03.01.2023", "01.03.2023"])


def test_words_are_seen_and_a_running_id_is_not(tmp_path):
    lines = [f"{9_000 + row},{('Heavy', 'light')[row % 2]},{row % 3},0,1" for row in range(60)]
    file = table(tmp_path, "\n".join(["receipt,load,x,action,reward", *lines]))
    layout = layout_of(str(file), {"episode": "row"})
    assert layout["observations"] == ["load=heavy", "load=light", "x"]
    assert read_arrays(str(file), layout)["observations"][:2].tolist() == [[1, 0, 0], [0, 1, 1]]
    with pytest.raises(
        InputError, match="line 2 has the load 'none', and the policy knows only heavy, light"
    ):
        read_arrays(str(table(tmp_path, "load,x,action,reward\nnone,1,0,1")), layout)


@pytest.mark.parametrize(
    "dates",
    [
        ("2024-01-31 11:00 AM", "2024-01-31 01:00 PM"),
        ("2024-Jan-31", "2024-Feb-01"),
        ("2023-Q4", "2024-Q1"),
    ],
)
def test_dates_with_the_year_first_keep_their_true_order(tmp_path, dates):
    file = table(tmp_path, f"episode,date,x,action\na,{dates[0]},1,0\na,{dates[1]},2,1\n")
    assert read_arrays(str(file), {})["observations"].ravel().tolist() == [1, 2]


def test_naming_the_dates_still_turns_a_table_that_has_the_newest_first(tmp_path):
    file = table(tmp_path, "date,x,action,done\n2024-01-03,3,0,1\n2024-01-02,2,1,0\n2024-01-01,1,0,0\n")
    assert read_arrays(str(file), {"step": "date"})["observations"].ravel().tolist() == [1, 2, 3]


def test_a_column_that_may_not_be_an_action_is_asked_about(tmp_path):
    file = table(tmp_path, "x,action,action_prob\n1,0,0.5\n2,1,0.5\n")
    with pytest.raises(InputError, match="action and action_prob may all be actions"):
        read_arrays(str(file), {})
    assert read_arrays(str(file), {"action": "action"})["actions"].ravel().tolist() == [0, 1]


def test_average_may_be_a_category(tmp_path):
    file = table(tmp_path, "load,x,action\nlow,1,0\naverage,2,1\nhigh,3,0\naverage,4,0\n")
    assert len(read_arrays(str(file), {})["actions"]) == 4
