import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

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
