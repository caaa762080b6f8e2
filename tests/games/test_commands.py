"""Matches, ratings, and a game's policy outside training."""

import io
import json

import numpy as np
import pyspiel
import pytest
import torch

import toolkit
from tests.tiny_games import Game, Nim, Pennies, Trio
from toolkit import InputError
from toolkit.experiments.matches import judged
from toolkit.recipes import mappo, selfplay
from toolkit.run.games import Games
from toolkit.run.ladder import rating, rating_beyond_luck

QUICK = {"envs": 4, "steps": 16, "frames": 64, "hidden": (8,), "collector": "inline", "eval_episodes": 2}
QUICK |= {"device": "cpu"}
TIC_TAC_TOE = "classic/tictactoe-v3"


def train(out, **settings):
    return selfplay.train(selfplay.Config(**QUICK | settings, out=out))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    skilled = {"frames": 12_000, "envs": 16, "lr": 5e-3, "minibatch": 128, "hidden": (32,), "eval_every": 0}
    games = {
        "nim": {"env": "tests.tiny_games:Nim"} | skilled,
        "novice": {"env": Nim},
        "kuhn": {"env": "open_spiel:kuhn_poker"},
        "noughts": {"env": TIC_TAC_TOE},
    }
    return {name: train(tmp_path_factory.mktemp(name), **own) for name, own in games.items()}


def test_where_information_is_hidden_only_a_lead_beyond_luck_moves_the_rating():
    # Three standard errors of 10,000 even games are 0.015.
    lucky, unlucky, won, lost = (np.arange(10_000) < wins for wins in (5_100, 4_900, 8_120, 1_880))
    assert rating_beyond_luck([won, lucky], [0, 300]) == rating_beyond_luck([won, unlucky], [0, 300]) == 300
    assert rating_beyond_luck([won, won], [0, 300]) == pytest.approx(300 + 400 * np.log10(4), abs=0.5)
    assert rating_beyond_luck([lost, won], [300, 300]) == pytest.approx(300 - 400 * np.log10(4), abs=0.5)


def test_ratings_by_hand():
    assert rating([0.5], [120], 10) == 120
    assert rating([10 / 11], [0], 10**9) == 400
    assert rating([0.75, 0.25], [0, 200], 10**9) == 100
    assert rating([1], [0], 4) == pytest.approx(400 * np.log10(9), abs=0.01)


def test_a_match_by_hand():
    returns = np.array([[1, -1]] * 4 + [[0, 0]] + [[-1, 1]] * 4 + [[1, -1]])
    found = judged(Games(returns, np.repeat([0, 1], 5), np.ones(10)), ["a", "b"], 0)
    assert (found.wins, found.draws, found.losses, found.sides["b"]["losses"]) == (8, 1, 1, 1)
    assert [found.score_low, found.score, found.score_high] == pytest.approx([0.5412, 0.85, 0.9646], abs=1e-4)
    assert [found.return_low, found.return_high] == pytest.approx([0.7 - 1.96 * 0.3, 0.7 + 1.96 * 0.3])


def test_an_even_match_of_three_scores_a_half():
    found = judged(Games(np.array([[2, -1, -1]] * 3), np.arange(3), np.ones(3)), list("abc"), 0)
    assert (found.wins, found.losses, found.score) == (1, 2, 0.5)


def test_check_names_usual_slips_in_a_game():
    class Selfish(Game):
        def rules(self):
            self.pay((yield 0, [0, 0]), 1)

    class Unpaid(Game):
        def rules(self):
            self._cumulative_rewards["seat_1"] = 1 + (yield 0, [0, 0])

    assert "seat_1 had no turn" in toolkit.check_env(Selfish).warnings[0]
    assert "Put each step's rewards in self.rewards" in toolkit.check_env(Unpaid).errors[0]


def test_a_match_is_played_from_both_seats(runs, cli):
    even = toolkit.match(runs["nim"], runs["nim"], games=100, opening=0)
    assert [own["wins"] for own in even.sides.values()] == [50, 0]  # the first to move wins Nim
    assert toolkit.match(runs["nim"], runs["novice"], games=100, opening=0).score > 0.6
    assert toolkit.match(runs["nim"], runs["nim"], games=100).opening == 2
    found = json.loads(cli(f"match {runs['nim'].path} Random --games 200 --trust-code --json")[1])
    assert (found["wins"] + found["draws"] + found["losses"], found["sides"]["seat_0"]["wins"]) == (200, 100)
    assert 0.75 < found["score_low"] < found["score"] < found["score_high"] <= 1


def test_teams_that_act_at_once_are_matched_by_side(tmp_path):
    class Auction:
        """The side that bids more in all is paid."""

        possible_agents = ("red_0", "red_1", "blue_0", "blue_1")

        def observation_space(self, agent):
            return Pennies().observation_space("seat_0")

        def action_space(self, agent):
            return Pennies().action_space("seat_0")

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return dict.fromkeys(self.agents, np.ones(2)), {}

        def step(self, bids):
            lead = float(bids["red_0"] + bids["red_1"] - bids["blue_0"] - bids["blue_1"])
            self.agents, paid = [], {agent: lead if "red" in agent else -lead for agent in bids}
            return {}, paid, dict.fromkeys(bids, True), {}, {}

    run = mappo.train(mappo.Config(**QUICK | {"frames": 512, "lr": 0.02}, env=Auction, out=tmp_path))
    found = toolkit.match(run, "random", games=400)
    assert (list(found.sides), found.losses, found.draws) == (["red", "blue"], 0, pytest.approx(100, abs=30))


def test_a_person_plays_and_sees_only_their_own_cards(runs, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("7\n BET \n"))
    status, shown, _ = cli(f"play {runs['kuhn'].path} --seed 3")
    before, after = shown.split("is not one of the legal moves.")
    assert (status, before.split("\n")[2] in "012", "Moves: 0: Pass, 1: Bet" in before) == (0, True, True)
    assert ("player_1 has moved." in after, after.splitlines()[-1][:4]) == (True, "You ")
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    shown = cli(f"play {runs['noughts'].path} --seat Player_2")[1]
    assert (shown.count("O"), shown.count(". ") > 3, "player_1 plays" in shown) == (1, True, True)


def test_a_policy_takes_what_the_mover_sees_in_any_usual_form(runs):
    policy = toolkit.load_policy(runs["kuhn"].path, seed=0)
    state = pyspiel.load_game("kuhn_poker").new_initial_state().child(0).child(1)
    seen, mask = state.information_state_tensor(), state.legal_actions_mask()
    forms = [(state,), (seen, mask), ({"observation": seen, "action_mask": mask},)]
    assert len({tuple(policy.probabilities(*form)) for form in forms}) == 1
    assert {policy.act(state) for _ in range(40)} == {0, 1}
    with pytest.raises(InputError, match="Pass the mask"):
        policy.act(seen)
    board = {"observation": np.zeros((3, 3, 2)), "action_mask": np.eye(9)[4]}
    assert runs["noughts"].policy.act(board) == 4


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_an_export_samples_where_information_is_hidden(runs, tmp_path, suffix):
    file = toolkit.export(runs["kuhn"], tmp_path / f"policy{suffix}").path
    given = {"observation": np.ones((4_000, 11), np.float32), "action_mask": np.ones((4_000, 2), bool)}
    given["action_mask"][0, 1] = False
    if suffix == ".onnx":
        import onnxruntime

        actions, chances = onnxruntime.InferenceSession(str(file)).run(["action", "probabilities"], given)
    else:
        found = torch.export.load(file).module()({key: torch.tensor(own) for key, own in given.items()})
        actions, chances = found["action"].numpy(), found["probabilities"].numpy(force=True)
    assert (actions[0], actions.mean()) == (0, pytest.approx(chances[1, 1], abs=0.04))
    assert list(toolkit.export(runs["nim"], tmp_path / "greedy.pt2").outputs) == ["action"]


def test_seats_with_their_own_policies_are_named(tmp_path):
    run = train(tmp_path / "run", env=Trio, share=False)
    with pytest.raises(InputError, match="Give load_policy a seat"):
        run.policy.act([1, 0])
    with pytest.raises(InputError, match="Name one with --seat"):
        toolkit.export(run, tmp_path / "policy.pt2")
    assert toolkit.load_policy(run, seat=1).act([1, 0]) in (0, 1)
    assert toolkit.export(run, tmp_path / "policy.pt2", seat="seat_2").inputs["observation"][0] == (3,)


@pytest.mark.parametrize("name", ["kuhn", "noughts", "nim"])
def test_a_video_has_a_frame_for_each_move(runs, tmp_path, name):
    from PIL import Image

    assert Image.open(toolkit.record_video(runs[name], tmp_path / "game.gif")).n_frames >= 2


def test_where_all_are_paid_alike_it_is_scored_beside_itself(tmp_path):
    class Agreeing(Game):
        def rules(self):
            paid = float((yield 0, [1, 0]) == (yield 1, [1, 0]))
            self.pay(paid, paid)

    scores = train(tmp_path, env=Agreeing, information="perfect", eval_episodes=20).evaluation
    assert (scores["return_mean"], scores["rating"]) == (1, 1)


def test_so_it_is_where_a_random_partner_never_earns(tmp_path):
    class Echoing(Game):
        def rules(self):
            moves = set()
            for turn in range(40):
                moves.add((yield turn % 2, [1, 0]))
            self.pay(*[float(len(moves) == 1)] * 2)

    assert train(tmp_path, env=Echoing, information="perfect").evaluation["return_mean"] == 1


def test_an_open_spiel_state_names_its_own_seat(tmp_path):
    run = train(tmp_path, env="open_spiel:tic_tac_toe", share=False)
    state = pyspiel.load_game("tic_tac_toe").new_initial_state()
    for seat in (0, 1):
        own = toolkit.load_policy(run, seat=seat).probabilities(state)
        assert run.policy.probabilities(state).tolist() == own.tolist()
        state.apply_action(seat)


@pytest.mark.parametrize("env", [TIC_TAC_TOE, "open_spiel:kuhn_poker(players=3)", "tests.tiny_games:Nim"])
def test_check_understands_games(env):
    report = toolkit.check_env(env)
    assert (report.errors, report.warnings, report.facts["Recipe"][:8]) == ([], [], "selfplay")
    assert report.facts["Information"].startswith("hidden") == ("kuhn" in env)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train mappo --env {TIC_TAC_TOE}", "use the recipe selfplay"),
        ("train ppo --env open_spiel:kuhn_poker", "use the recipe selfplay"),
        ("train selfplay --env CartPole-v1", "Use ppo"),
        ("train selfplay --env mpe2.simple_spread_v3:parallel_env", "Use mappo"),
        ("train selfplay --env open_spiel:khun_poker", "Did you mean"),
        ("train selfplay --env open_spiel:kuhn_poker --env-kwargs playrs=3", "playrs"),
        ("match {kuhn} {noughts}", "another game"),
        ("match random {kuhn}", "Swap the two"),
        ("match {kuhn} --games 5", "Name a rival"),
        ("play {kuhn} --seat 2", "There is no seat"),
        ("eval {kuhn} --record log.npz", "plays a game"),
    ],
)
def test_refusals(runs, cli, line, message):
    status, _, errors = cli(line.format(**{name: own.path for name, own in runs.items()}))
    assert (status, message in errors) == (2, True), errors
