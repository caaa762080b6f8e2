"""`selfplay` with default flags, by OpenSpiel's own measures of strength."""

import argparse
import functools
import tempfile

import numpy as np
import pyspiel
from open_spiel.python.policy import TabularPolicy, python_policy_to_pyspiel_policy

import toolkit
from tests.bench.measure import print_row
from toolkit.recipes import selfplay

SEARCHED_GAMES = 1_000


def exploitability_of(policy, game):
    table = TabularPolicy(game)
    chances = np.array([policy.probabilities(state) for state in table.states], float)
    table.action_probability_array[:] = chances / chances.sum(1, keepdims=True)
    return pyspiel.exploitability(game, python_policy_to_pyspiel_policy(table))


def losses_to_a_perfect_player(policy, game):
    """Over all of that player's best moves, from both seats. Also how many games that is."""
    values = {}

    def value(state):
        if state.is_terminal():
            return state.returns()[0]
        if (key := str(state)) not in values:
            values[key] = (min if state.current_player() else max)(map(value, children(state)))
        return values[key]

    def children(state):
        return map(state.child, state.legal_actions())

    def endings(state, seat):
        if state.is_terminal():
            return [state.returns()[seat]]
        if state.current_player() == seat:
            return endings(state.child(policy.act(state)), seat)
        return [end for own in children(state) if value(own) == value(state) for end in endings(own, seat)]

    found = [end for seat in (0, 1) for end in endings(game.new_initial_state(), seat)]
    return sum(end < 0 for end in found), len(found)


def against_search(policy, game):
    """Wins, draws and losses against MCTS with 100 rollouts a move, from each seat in turn."""
    results = []
    for number in range(SEARCHED_GAMES):
        rollouts = pyspiel.RandomRolloutEvaluator(1, number)
        search = pyspiel.MCTSBot(game, rollouts, 2, 100, 1_000, True, number, False)
        state, seat = game.new_initial_state(), number % 2
        while not state.is_terminal():
            state.apply_action(policy.act(state) if state.current_player() == seat else search.step(state))
        results.append(state.returns()[seat])
    return [results.count(own) for own in (1, 0, -1)]


def in_words(form, measure, policy, game):
    return form.format(measure(policy, game))


EXPLOITABILITY = functools.partial(in_words, "exploitability {:.3f}", exploitability_of)
GAMES = {
    "tic_tac_toe": (
        1_000_000,
        functools.partial(in_words, "loses {0[0]} of {0[1]}", losses_to_a_perfect_player),
    ),
    "kuhn_poker": (2_000_000, EXPLOITABILITY),
    "leduc_poker": (16_000_000, EXPLOITABILITY),
    "connect_four": (40_000_000, functools.partial(in_words, "wins, draws, losses: {}", against_search)),
}


def report(name, seed, **settings):
    frames, measure = GAMES[name]
    with tempfile.TemporaryDirectory() as out:
        settings = {"env": f"open_spiel:{name}", "frames": frames, "seed": seed, "out": out} | settings
        result = selfplay.train(selfplay.Config(**settings))
        policies = (toolkit.load_policy(result, checkpoint=own) for own in ("last", "best"))
        found = [measure(policy, pyspiel.load_game(name)) for policy in policies]
    print_row(name, seed, f"{result.frames:,}", f"{result.wall_s:.0f}", *found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(GAMES), help=", ".join(GAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    print_row("Game", "Seed", "Frames", "Seconds", "Last", "Best", header=True)
    for game_name in options.games:
        for own_seed in options.seeds:
            report(game_name, own_seed)
