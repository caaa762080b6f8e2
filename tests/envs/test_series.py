import numpy as np
import pyarrow
import pytest
from gymnasium.utils.env_checker import check_env
from pyarrow import parquet

from toolkit import InputError
from toolkit.envs import EnvSource

SERIES = "toolkit/Series-v0"
ROWS = np.arange(50.0)[:, None]
TABLE = np.hstack([ROWS, -ROWS])


def episodes(source, count=200):
    """Each episode's rows and rewards, under action 1."""
    env, played = source.make(), []
    for seed in range(count):
        (observation, _), over, steps = env.reset(seed=seed), False, []
        while not over:
            row = observation[0]
            observation, reward, over, *_ = env.step(1)
            steps.append((row, reward))
        played.append(steps)
    return np.array(played)


@pytest.mark.parametrize("form", ["arrays", "function", "npy", "npz", "folder"])
def test_windows_are_consecutive_and_evaluation_rows_are_unseen(tmp_path, form):
    np.save(tmp_path / "rows.npy", ROWS)
    np.save(tmp_path / "table.npy", TABLE)
    (tmp_path / "days").mkdir()
    for name in ("a", "b"):
        np.savez(tmp_path / f"days/{name}.npz", features=ROWS, rewards=TABLE)
    kwargs = {
        "arrays": {"data": ROWS, "rewards": TABLE},
        "function": {
            "data": ROWS,
            "reward": lambda rows, step, action: -action * rows[step, 0],
            "actions": 2,
        },
        "npy": {"data": tmp_path / "rows.npy", "rewards": str(tmp_path / "table.npy")},
        "npz": {"data": tmp_path / "days/a.npz"},
        "folder": {"data": tmp_path / "days"},
    }[form]
    source = EnvSource(SERIES, kwargs | {"window": 4})
    for played, expected in (
        (episodes(source), range(40)),
        (episodes(source.for_evaluation()), range(40, 50)),
    ):
        assert played.shape == (200, 4, 2)
        assert (np.diff(played[..., 0]) == 1).all()
        assert (played[..., 1] == -played[..., 0]).all()
        assert set(played[..., 0].flat) == set(expected)


def test_the_default_data_pays_for_the_cue_of_three_rows_ago():
    env = EnvSource(SERIES).make()
    check_env(env.unwrapped)
    patterns = np.random.default_rng(0).standard_normal((3, 65), dtype=np.float32)
    seen, rewards = [env.reset(seed=0)[0]], []
    for step in range(33):
        observation, reward, over, _, info = env.step(
            np.square(patterns - seen[max(0, step - 3)]).sum(1).argmin()
        )
        seen.append(observation)
        rewards.append(reward)
    assert (seen[0].shape, over, info, rewards[3:]) == ((65,), True, {"hindsight_return": 33}, [1] * 30)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"data": ROWS}, "has no rewards"),
        ({"data": ROWS, "rewards": TABLE[:9]}, "50 rows, but its rewards have 9"),
        ({"data": ROWS, "rewards": TABLE}, "too few for windows of 33"),
        ({"data": np.where(ROWS == 7, np.nan, ROWS), "rewards": TABLE}, "row 7"),
        ({"data": "missing.npy"}, "Cannot read missing.npy"),
        ({"data": "objects.npy"}, "Cannot read objects.npy"),
        ({"reward": "os:system", "actions": 2}, "must be a Python function"),
    ],
)
def test_bad_data_is_refused(tmp_path, monkeypatch, kwargs, message):
    monkeypatch.chdir(tmp_path)
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match=message):
        EnvSource(SERIES, kwargs)


CLEAN = [["date", "Price", "size", "reward_0", "reward_1"]]
CLEAN += [[f"2024-01-{n + 1:02d}", f"{n}.5", f"{n}", "1.25", f"-{n}.0"] for n in range(20)]


def text(separator=",", rows=CLEAN, end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def read(tmp_path, content, name="a.csv", **options):
    if content is not None:
        (tmp_path / name).write_text(content, "utf-8", newline="")
    env = EnvSource(SERIES, {"data": tmp_path / name, "window": 2} | options).make().unwrapped
    return [part.tolist() for part in env._recordings[0]]


EXPECTED = [[[n + 0.5, n] for n in range(20)], [[1.25, -n] for n in range(20)]]


@pytest.mark.parametrize(
    "content",
    [
        text(),
        "\ufeff" + text(end="\r\n"),
        text("\t"),
        text(", "),
        text(";").replace(".", ","),
        "Prices, by day\n\n" + text(end="\n\n") + ",,,,\n",
        "Report 2024;;;;\nsep=;\n" + text(";"),
        text().upper(),
        text(rows=[[f'"{cell}"' for cell in row] for row in CLEAN]),
        text(rows=[[str(n - 1) * bool(n), *row] for n, row in enumerate(CLEAN)]),
        text().replace("2024-01-", "1/Jan/20"),
        text().replace("2024-01-", "Jan "),
        text().replace("2024-01-", "453"),
        text(rows=[CLEAN[0], *CLEAN[:0:-1]]),
        text(";", [CLEAN[0], *([".".join(row[0].split("-")[::-1]), *row[1:]] for row in CLEAN[:0:-1])]),
        text(rows=[CLEAN[0], *([row[0], *(f"{float(x):.18e}" for x in row[1:])] for row in CLEAN[1:])]),
        text().replace("1.25", "1250.0e-03").replace("Price,size", "1d_return,5d_return"),
        "# " + text(),
        "# made by a logger, in version 2\n" + text(),
        text(rows=[[*row, '"two\nlines"' if n else "note"] for n, row in enumerate(CLEAN)]),
    ],
    ids=range(20),
)
def test_a_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_parquet_and_columns_by_name(tmp_path):
    table = {
        name: [cell if name == "date" else float(cell) for cell in cells]
        for name, *cells in zip(*CLEAN, strict=True)
    }
    parquet.write_table(pyarrow.table(table), tmp_path / "a.PARQUET")
    assert read(tmp_path, None, "a.PARQUET") == EXPECTED
    chosen = read(tmp_path, text(), feature_columns="SIZE, price", reward_columns=["Reward 1", "size"])
    assert [part[3] for part in chosen] == [[3, 3.5], [-3, 3]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text().replace("3.5", "n/a"), {}, "line 5: the column 'Price' holds 'n/a'"),
        (text().replace(",3.5", ","), {}, "line 5: the column 'Price' is empty"),
        (text(";").replace(";3;", ";1,500;"), {}, "line 5: the column 'size' holds '1,500'"),
        (text(rows=CLEAN[1:]), {}, "has no header"),
        (text(), {"feature_columns": "Prices"}, "no column 'Prices'. Did you mean price"),
        (text().replace("size", "PRICE"), {}, "two columns named 'price'"),
        (text().replace("reward_", "pay_"), {}, "reward_columns"),
        (text(), {"reward_columns": "size"}, "nothing to learn"),
        (text() + "Total,1,2,3,4\n", {}, "line 22: 'Total' sums up other rows"),
        (
            text(rows=[CLEAN[0], ["-", "USD", "-", "-", "-"], *CLEAN[1:]]),
            {},
            "line 2: the column 'reward_0' holds '-'",
        ),
        ("", {}, "no rows of numbers"),
        (text(rows=[row[1:] for row in CLEAN]).replace("\n3.5", "\n#N/A"), {}, "line 5: .*'#N/A'"),
        (text().replace("2024-01-04", '"2024-01-04'), {}, "line 5: a quote does not close"),
        (text().replace("2024-01-04", '"a').replace("2024-01-06", 'b"'), {}, "line 5: a quote"),
        (text(";").replace(".", ",").replace(";3;", ";1.250;"), {"feature_columns": "size"}, "'1.250'"),
        ("x;reward_a;reward_b\n" + "950;1;0\n1.250;1;0\n" * 9, {}, "line 3: the column 'x' holds '1.250'"),
        ("x,y,reward_a,reward_b\n" + "1,,1,0\n" * 300 + "1,2,1,0\n", {}, "line 2: the column 'y' is empty"),
        (text().replace(",3.5", ",inf"), {}, "line 5: the column 'Price' is NaN or infinite"),
        (text(rows=CLEAN + CLEAN[1:]), {}, "not in order of time: line 21"),
    ],
    ids=range(19),
)
def test_a_csv_that_cannot_be_read_for_sure_is_refused_with_the_cause(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **options)


def test_a_folders_columns_are_matched_by_name_or_refused(tmp_path):
    (tmp_path / "a.csv").write_text(text())
    (tmp_path / "b.csv").write_text(text(rows=[row[::-1] for row in CLEAN]))
    with pytest.raises(InputError, match="another order"):
        read(tmp_path, None, "")
    names = {
        "data": tmp_path,
        "window": 2,
        "feature_columns": "price,size",
        "reward_columns": "reward_0,reward_1",
    }
    assert [part.tolist() for part in EnvSource(SERIES, names).make().unwrapped._recordings[1]] == EXPECTED


def test_a_folders_files_are_read_or_named(tmp_path, capsys):
    for name, count in (("a", 50), ("b", 50), ("short", 9)):
        np.savez(tmp_path / f"{name}.npz", features=ROWS[:count], rewards=TABLE[:count])
    (tmp_path / "b.npz").rename(tmp_path / "b.NPZ")
    (tmp_path / "c.xlsx").touch()
    source = EnvSource(SERIES, {"data": tmp_path, "window": 4})
    assert len(source.make().unwrapped._recordings) == 3
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("are not read: c.xlsx.")
    assert second.endswith(f"too short to evaluate on windows of 4: {tmp_path}/short.npz.")


def test_a_partitioned_dataset_is_read_without_the_index_that_pandas_named(tmp_path):
    index = {b"pandas": b'{"index_columns": ["id"]}'}
    for year in (2023, 2024):
        (folder := tmp_path / f"year={year}").mkdir()
        table = {"x": [year] * 20, "reward_a": [1] * 20, "reward_b": [0] * 20, "id": range(20)}
        parquet.write_table(pyarrow.table(table, metadata=index), folder / "part.parquet")
    recordings = EnvSource(SERIES, {"data": tmp_path, "window": 2}).make().unwrapped._recordings
    assert [rows[0].tolist() for rows, _ in recordings] == [[2023], [2024]]


def test_rows_are_not_turned_round_beside_rewards_with_no_dates(tmp_path):
    with pytest.raises(InputError, match="oldest first in both"):
        read(tmp_path, text(rows=[CLEAN[0], *CLEAN[:0:-1]]), rewards=TABLE[:20])


@pytest.mark.parametrize(
    ("names", "stamp"),
    [
        (",trade_date", lambda n: f"{19 - n},2024-01-{n + 1:02}"),
        ("symbol,when", lambda n: f"ABC,{n + 1}/01/2024"),
        ("Date,Time", lambda n: f"2024-01-05,{n:02}:30"),
        ("open_time", lambda n: 1704067200000 + 60000 * n),
        ("Year", lambda n: 2000 + n),
        ("Date", lambda n: f"{2000 + n // 4}Q{n % 4 + 1}"),
        ("Date", lambda n: f"2024年1月{n + 1}日"),
    ],
)
def test_a_table_with_the_newest_first_is_played_from_the_oldest(tmp_path, names, stamp):
    lines = [f"{names},x,reward_a,reward_b", *(f"{stamp(n)},{n},1,0" for n in reversed(range(20)))]
    assert read(tmp_path, "\n".join(lines), feature_columns="x")[0] == [[n] for n in range(20)]


def test_a_duration_that_counts_down_is_no_date(tmp_path):
    lines = ["time,time_left,reward_a,reward_b", *(f"{n},{n},1,0" for n in reversed(range(20)))]
    assert read(tmp_path, "\n".join(lines))[0][0] == [19]


def test_a_row_of_empty_cells_among_the_others_is_named(tmp_path, capsys):
    assert read(tmp_path, text(rows=[*CLEAN[:4], [""] * 5, *CLEAN[4:]]), "gap.csv") == EXPECTED
    assert "rows of empty cells, as on line 5" in capsys.readouterr().err
