"""What `selfplay` learns from, and what it learns."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyspiel
import pytest
import torch

import toolkit
from tests.bench.games import exploitability_of, losses_to_a_perfect_player
from tests.helpers import last_checkpoint, rows
from tests.tiny_games import LongWait, Nim, Pennies, Recall, Script, Trio
from toolkit.collect import Collected, make_collector
from toolkit.collect.settling import Settling
from toolkit.envs import EnvSource
from toolkit.models import Players, Pool
from toolkit.models.games.moves import MOVES, nothing_held, settle
from toolkit.recipes import selfplay
from toolkit.spaces.game import DRAW, SIGNALS

SMALL = {"envs": 16, "steps": 16, "minibatch": 128, "hidden": (32,), "lr": 5e-3, "frames": 12_000}
SMALL |= {"collector": "inline", "device": "cpu", "eval_every": 0, "eval_episodes": 60}


def train(out, each_batch=None, **settings):
    return selfplay.train(selfplay.Config(**SMALL | settings, out=out), each_batch)


def played(change=lambda players: None, batches=1, **settings):
    config = selfplay.Config(**SMALL | settings)
    source = EnvSource.from_settings(vars(config))
    players = Players.from_config(source.spaces, config)
    change(players)
    collector = make_collector(source, players, config)
    collector.start(0)
    found = [collector.collect().batch for _ in range(batches)]
    collector.close()
    return players, *found


def steps(part):
    """Each trained step's observation, reward, next observation, and whether it is an end or a cut."""
    own = part[part["collector", "mask"]]
    keys = ["observation", *(("next", key) for key in ("reward", "observation", "terminated", "truncated"))]
    found = zip(*(own[key][:, 0].tolist() for key in keys), strict=True)
    return [(seen, paid, None if ends else after, cut) for seen, paid, after, ends, cut in found]


@pytest.mark.parametrize("core", ["mlp", "gru"])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 6, 12])
def test_a_step_goes_from_a_seats_turn_to_its_next_in_batches_of_any_length(core, length):
    """Two games, in each of which the two seats that are cut have a closing turn."""
    settings = {"envs": 1, "steps": length, "past_games": 0, "core": core, "sequence": 1}
    players, *batches = played(env=Script, batches=12 // length, **settings)
    found = [step for own in batches for part in players.split(own).values() for step in steps(part)]
    twice = [(1, 1 + 2 + 4, 4), (4, 8, 5), (3, 100 + 200, 6)] * 2
    assert sorted(step[:3] for step in found) == sorted([*twice, (2, 10 + 20, None)])


def test_held_moves_follow_their_env_when_rows_come_in_any_order():
    def trained(batches):
        return [step for own in batches for part in players.split(own).values() for step in steps(part)]

    players, *batches = played(env="open_spiel:leduc_poker", envs=2, steps=3, batches=8, past_games=0)
    first, second = (torch.stack([own[env].exclude(MOVES) for own in batches]) for env in (0, 1))
    arrivals = iter(torch.cat([second[:3], first, second[3:]]).split(4))
    server = SimpleNamespace(start=lambda *_: None, collect=lambda: Collected(next(arrivals), 12, [], {}))
    collector = Settling(server, players.spaces)
    collector.start(0)
    assert Counter(trained(collector.collect().batch for _ in range(4))) == Counter(trained(batches))


def test_a_seats_steps_join_up_until_its_game_is_cut():
    players, batch = played(env=Script, envs=1, steps=8, past_games=0)
    assert [(seen, cut) for seen, *_, cut in steps(players.split(batch)["seat"])] == [
        (1, False),
        (4, True),
        (3, True),
        (2, False),
    ]


def test_a_move_whose_env_started_anew_is_given_no_outcome():
    players, batch = played(env=LongWait, envs=1, steps=4, past_games=0)
    held = settle(batch, nothing_held(batch, players.spaces), players.spaces)[1]
    _, whole_game = played(env=LongWait, envs=1, steps=32, past_games=0)
    moves = settle(whole_game, held, players.spaces)[0]
    first_seats = moves["seat"] == 0
    assert moves["has_ended"][first_seats].tolist() == [False, True]


def test_it_learns_a_move_that_is_paid_many_batches_later(tmp_path):
    policy = train(tmp_path, env=LongWait, steps=4, minibatch=64, frames=16_000).policy
    assert policy.probabilities([1, 0])[1] > 0.8


def test_a_rival_plays_its_share_of_the_games_and_is_not_learnt_from():
    def opposed(players):
        players.policies["seat"].network.actor[-1].bias.data[:] = torch.tensor([-50.0, 50])
        (pool := Pool(players, 2)).add()
        players.policies["seat"].network.actor[-1].bias.data.neg_()
        pool.next_rival()

    players, batch = played(opposed, env=Pennies, envs=64, past_games=0.5)
    is_rival, part = batch[SIGNALS][..., DRAW] < 0.5, players.split(batch)["seat"]
    assert batch["action"][..., 0].equal(is_rival.long())
    assert is_rival.float().mean() == pytest.approx(0.25, abs=0.04)
    assert not is_rival.view(64, -1, 2).all(-1).any()
    assert part["action"][part["collector", "mask"]].unique().tolist() == [0]


def test_each_seats_memory_in_training_is_the_one_that_acted():
    players, batch = played(env=Recall, core="lstm", sequence=4, past_games=0)
    part, model = players.split(batch)["seat"].reshape(-1, 4), players.policies["seat"]
    again, mask = model.log_prob_of(part), part["collector", "mask"]
    torch.testing.assert_close(again[mask], part["action_log_prob"][mask])
    assert part["core_state"][mask].abs().sum() > 0


@pytest.mark.parametrize(
    "collector",
    ["inline", *(pytest.param(own, marks=pytest.mark.slow) for own in ("async", "server", "torchrl"))],
)
def test_it_solves_nim_within_its_masks(tmp_path, collector):
    policy = train(tmp_path, env=Nim, collector=collector).policy
    taken = [1 + policy.act(np.eye(8)[stones], np.arange(3) < stones) for stones in (1, 2, 3, 5, 6, 7)]
    assert taken == [1, 2, 3, 1, 2, 3]


@pytest.mark.slow
def test_with_hidden_information_it_mixes_its_moves_and_samples_them(tmp_path):
    result = train(tmp_path, env=Pennies, frames=120_000, envs=128, minibatch=256)
    for seen in ([1, 0], [0, 1]):
        assert result.policy.probabilities(seen)[0] == pytest.approx(0.4, abs=0.06)
    assert np.mean(result.policy.act_batch([[1, 0]] * 1_000)) == pytest.approx(0.6, abs=0.1)
    assert {result.policy.act([1, 0], sample=False) for _ in range(20)} == {1}


def test_a_memory_keeps_each_seats_own_cue(tmp_path):
    assert train(tmp_path, env=Recall, core="gru", sequence=4).evaluation["return_mean"] > 0.9


def test_three_seats_with_two_kinds_of_spaces_a_double_move_and_late_rewards(tmp_path):
    result = train(tmp_path, env=Trio, information="perfect")
    assert [result.policy.act(seen) for seen in ([1, 0], [0, 1], [1, 1], [1, 1, 1])] == [1, 0, 1, 3]
    assert result.evaluation["return_mean"] == 1


@pytest.mark.parametrize(
    "game",
    [
        {"env": Recall, "core": "gru", "sequence": 4},
        {"env": "open_spiel:leduc_poker"},
        {"env": LongWait},
        pytest.param({"env": LongWait, "ranks": 2, "envs": 8}, marks=pytest.mark.slow),
    ],
)
def test_a_resume_is_exact_with_its_pool(tmp_path, game):
    settings = game | {
        "lr_schedule": "constant",
        "pool_every": 1,
        "pool": 3,
        "resume": True,
        "frames": 1_536,
        "averaged": 0.9,
    }
    for name, each_batch in (
        ("whole", None),
        ("parts", lambda run: run.epochs == 3 and run.stop()),
        ("parts", None),
    ):
        train(tmp_path / name, each_batch, **settings, past_games=0.5, eval_episodes=2)
    whole, parts = (last_checkpoint(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(whole["model_state_dict"], parts["model_state_dict"], atol=0, rtol=0)
    torch.testing.assert_close(whole["tracked"]["pool"], parts["tracked"]["pool"], atol=0, rtol=0)
    assert len(whole["tracked"]["pool"]["members"]) == 3


def test_where_information_is_hidden_it_ends_on_the_mean_of_its_last_weights(tmp_path):
    seen = []
    settings = {"env": Pennies, "frames": 1_024}
    train(tmp_path / "plain", lambda run: seen.append(run._state.model.weights()), **settings, averaged=0)
    found = train(tmp_path / "mean", **settings, averaged=0.6)
    for name, own in seen[-1].items():
        mean = (seen[-2][name] + own) / 2
        torch.testing.assert_close(last_checkpoint(found.path)["model_state_dict"][name], mean.to(own.dtype))


@pytest.mark.parametrize(
    ("settings", "preset"),
    [
        ({"env": Nim}, "perfect"),
        ({"env": Pennies}, "none"),
        ({"env": Pennies, "information": "perfect"}, "perfect"),
        ({"env": Nim, "preset": "none"}, "none"),
    ],
)
def test_the_games_information_picks_the_preset_and_flags_come_first(settings, preset):
    config = selfplay.Config(**settings, lr=0.1)
    assert (config.preset, config.layer_norm, config.lr) == (preset, preset == "perfect", 0.1)


def test_the_units_of_the_stakes_change_nothing(tmp_path):
    class Dear(Pennies):
        def pay(self, *rewards):
            super().pay(*(1_024 * own for own in rewards))

    plain, dear = (train(tmp_path / game.__name__, env=game, frames=1_024) for game in (Pennies, Dear))
    assert dear.policy.probabilities([1, 0]) == pytest.approx(plain.policy.probabilities([1, 0]), abs=1e-4)
    assert dear.evaluation["rating"] == plain.evaluation["rating"]


def test_the_rating_picks_best(tmp_path):
    result = train(tmp_path, env=Nim, frames=4_096, eval_every=512, lr=1e-3)
    ratings = {row["frames"]: row["eval_rating"] for row in rows(tmp_path) if "eval_rating" in row}
    assert ratings[torch.load(tmp_path / "best.pt")["frames"]] == max(ratings.values()) > 100
    assert len(last_checkpoint(tmp_path)["tracked"]["evaluation.ladder"]["rungs"]) == 5
    assert toolkit.diagnose(result).findings == []


def test_where_information_is_hidden_best_is_the_latest_that_no_rival_beats(tmp_path):
    train(tmp_path, env=Pennies, frames=4_096, eval_every=512)
    returns = [row["eval_return"] for row in rows(tmp_path) if "eval_return" in row]
    assert returns[-1] < max(returns)
    assert torch.load(tmp_path / "best.pt")["frames"] == 4_096


@pytest.mark.slow
def test_default_flags_on_open_spiels_games(tmp_path):
    def strength(name, frames, measure):
        result = selfplay.train(selfplay.Config(env=f"open_spiel:{name}", frames=frames, out=tmp_path / name))
        policies = (toolkit.load_policy(result.path, checkpoint=own) for own in ("last", "best"))
        return [measure(policy, pyspiel.load_game(name)) for policy in policies]

    assert max(strength("kuhn_poker", 2_000_000, exploitability_of)) < 0.03
    assert [lost for lost, _ in strength("tic_tac_toe", 1_000_000, losses_to_a_perfect_player)] == [0, 0]
