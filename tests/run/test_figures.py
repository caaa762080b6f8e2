"""The numbers in an env's `info`, from the step to the comparison."""

import json

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode

import toolkit
from tests.helpers import rows, small_config, summary
from tests.tiny_envs import Shop
from toolkit.recipes import ppo
from toolkit.run import curves

SUMMED = ["costs.holding", "stockout"]


def train(out, **settings):
    return ppo.train(small_config(**{"env": Shop, "frames": 32, "epochs": 1} | settings, out=out))


def own(figures, prefix):
    return {
        name: figures.get(prefix + name) for name in ("costs.holding", "costs.fixed", "stockout", "stock")
    }


def vector(mode):
    return lambda num_envs: gymnasium.vector.SyncVectorEnv([Shop] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    "settings", [{}, {"collector": "async"}, *({"env": vector(mode)} for mode in AutoresetMode)]
)
def test_nested_keys_are_logged_and_the_named_ones_summed(tmp_path, settings):
    result = train(tmp_path, info_sum=SUMMED, **settings)
    expected = {"costs.holding": 6, "costs.fixed": 2, "stockout": 1, "stock": None}
    assert own(rows(tmp_path)[-1], "episode_") == own(rows(tmp_path)[-1], "eval_") == expected
    assert own(summary(tmp_path)["evaluation"], "") == own(toolkit.evaluate(result), "") == expected
    assert "costs.holding 6" in str(result)


def test_a_whole_dict_is_summed_by_its_name_and_eval_can_sum_anew(tmp_path):
    result = train(tmp_path)
    assert own(result.evaluation, "") == {
        "costs.holding": 3,
        "costs.fixed": 2,
        "stockout": None,
        "stock": None,
    }
    assert list(own(toolkit.evaluate(result, info_sum=["costs"]), "").values()) == [6, 6, None, None]


def test_a_key_that_never_comes_is_named_once(tmp_path, capsys):
    train(tmp_path, info_sum=["costs.holdnig"])
    assert capsys.readouterr().err.count("no such number. Did you mean costs.holding?") == 1


def test_check_lists_what_is_logged_and_what_is_not():
    facts = toolkit.check_env(Shop, info_sum=SUMMED).facts
    assert [text for title, text in facts.items() if "ogged" in title] == [
        "costs.holding, stockout",
        "costs.fixed, price",
        "note, stock",
    ]


def test_curves_and_compare_show_them(tmp_path, cli):
    for price in (1, 2):
        train(tmp_path / "runs" / str(price), env_kwargs={"price": price})
    logged = rows(tmp_path / "runs/1")
    assert list(curves._own_panels(logged)) == [
        "costs.holding",
        "costs.fixed",
        "price",
    ]
    curves.draw_curves([row | {"episode_$\\frac": 1} for row in logged], "", tmp_path / "curves.png")
    groups = json.loads(cli("compare runs --json")[1])["groups"]
    assert [group["figures"]["price"] for group in groups] == [1, 2]
    assert "costs.holding" in cli("compare runs --out report")[1]
    assert "costs.holding" in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize(
    ("best_by", "frames"),
    [("return", 96), ("stock", 64), ("min:stock", 32), ("MIN:eval_stock", 32), ("stok", 96)],
)
def test_best_by_picks_best_pt_also_across_a_resume(tmp_path, monkeypatch, capsys, best_by, frames):
    scores = iter([(0.0, 0.0), (1.0, 9.0), (2.0, 5.0)])

    def play(*_):
        mean, stock = next(scores)
        return {"episodes": 1, "return_mean": mean, "return_std": 0.0, "length_mean": 3.0, "stock": stock}

    monkeypatch.setattr("toolkit.run.judging.play_episodes", play)
    for budget in (64, 96):
        train(tmp_path, frames=budget, eval_every=32, best_by=best_by, resume=True)
    assert torch.load(tmp_path / "best.pt")["frames"] == frames
    assert ("has no stok. Did you mean stock?" in capsys.readouterr().err) == (best_by == "stok")


def test_curves_are_drawn_as_the_run_goes_with_the_random_score(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("toolkit.run.writer._SECONDS_BETWEEN_DRAWINGS", 0)
    monkeypatch.setattr("toolkit.run.writer._MOST_SHARE_FOR_DRAWING", float("inf"))
    monkeypatch.setattr(
        "toolkit.run.writer.draw_curves", lambda own, *more: drawn.append((len(own), more[-1]))
    )
    ppo.train(small_config(frames=96, eval_every=64, out=tmp_path))
    random = summary(tmp_path)["random_play"]["return_mean"]
    assert drawn == [(1, None), (2, random), (3, random)]
