"""One function for each thing that may be wrong with a run. Its name is the finding's."""

import math
from typing import Any, NamedTuple

import numpy as np

from toolkit.config.criteria import criterion
from toolkit.config.fields import flag
from toolkit.diagnosis.history import History


class Finding(NamedTuple):
    evidence: str
    advice: str
    settings: dict[str, Any]


def no_episode_ends(run: History) -> Finding | None:
    steps = run.frames // (run.settings.get("envs", 1) * (run.settings.get("ranks") or 1))
    is_long = steps >= 5_000 or run.last("eval_length") >= 30_000
    if run.episodes or not is_long or math.isnan(run.last("reward_size")):
        return None
    evidence = f"No training episode has ended in {steps:,.0f} steps of each env, so there is no return."
    return _trying(evidence, "Cut the episodes", max_episode_steps=1000)


def limit_not_kept(run: History) -> Finding | None:
    if run.summary.get("kept_limits") is not False or math.isnan(run.last("eval_return")):
        return None
    limits = criterion(",".join(run.summary["limits"])).limits
    seen = ", ".join(f"{own.figure} {run.last(f'eval_{own.figure}'):.4g}" for own in limits)
    evidence = f"No evaluation kept the limits. The last had {seen}."
    if not run.takes("gain_i"):
        return Finding(
            evidence, "--best-by only chooses among evaluations. ppo_lagrangian trains for a limit.", {}
        )
    if run.last("multiplier") > 10:
        advice = "The cost already outweighs the reward tenfold, so check that any policy can keep the limit."
        return Finding(evidence, advice, {})
    return _trying(
        evidence, "Let the cost's price rise faster", gain_i=_rounded(10 * run.settings["gain_i"] or 0.1)
    )


def observations_never_change(run: History) -> Finding | None:
    if run.mean("observations_vary") != 0 or run.mean("episode_length") < 2 or run.score >= run.goal:
        return None
    return Finding(
        "No step that was looked at changed the observation.",
        "Have the env's reset and step return its present state, and check --ignore-keys and --wrappers.",
        {},
    )


def values_grow_without_end(run: History) -> Finding | None:
    gamma, late, earlier = run.settings["gamma"], run.mean("q_value", 0.9), run.mean("q_value", 0.4, 0.5)
    sizes = (row["reward_square"] / row["reward_size"] for row in run.rows if row.get("reward_size"))
    steps = 1 / (1 - gamma) if gamma < 1 else max(run.values("episode_length"), default=math.nan)
    most = max(sizes, default=math.nan) * steps
    if not (abs(late) > 1.5 * abs(earlier) and abs(late) > 2 * most):
        return None
    evidence = (
        f"The critic's values went from {earlier:.3g} at half time to {late:.3g}, though the rewards can add "
        f"up to only about {most:.3g}."
    )
    if gamma > 0.999:
        return _trying(evidence, "A value goes on past a time limit, so it needs a discount", gamma=0.99)
    if run.settings.get("layer_norm") is False:
        return _trying(evidence, "Bound the critic's layers", layer_norm=True)
    return _trying(evidence, "Slow the critic down", lr=_rounded(run.settings["lr"] / 10))


def ends_episodes_on_purpose(run: History) -> Finding | None:
    """A goal that ends the costs looks the same, unless the end is at once, is fined, or is said to fail."""
    successes = np.fmax(run.late("episode_success"), run.late("episode_is_success"))
    is_fined = run.late("last_reward") < -1.5 * _step_cost(run)
    is_failure = successes < 0.05 or is_fined or run.late("episode_length") < 1.5
    return haste_to_end(run) if is_failure and not successes >= 0.05 else None


def haste_to_end(run: History) -> Finding | None:
    length, last, cost = run.late("episode_length"), run.late("last_reward"), _step_cost(run)
    usual = float(np.fmax(run.random.get("length_mean", math.nan), run.first("episode_length")))
    if not (length < usual / 1.5 and cost > 0 and run.late_return <= 0) or run.score >= run.goal:
        return None
    return Finding(
        f"Episodes have shrunk from {usual:.3g} steps to {length:.3g}. A step costs about {cost:.3g}, and "
        f"the last pays {last:.3g}, so ending is cheaper than going on.",
        f"If that end is a failure, have the env pay {_rounded(2 * cost):g} more for each step, or fine "
        "the end more.",
        {},
    )


def greedy_policy_loops(run: History) -> Finding | None:
    greedy, sampled = run.last("eval_length"), run.late("episode_length")
    score, trained = run.last("eval_return"), run.late_return
    is_fresh = len(run.values("eval_return", 0.8)) > 0
    if run.settings.get("eval_sample") or run.evaluates_elsewhere or not is_fresh:
        return None
    if not (greedy > 2 * sampled and trained - score > min(abs(trained - run.baseline), abs(trained)) / 2):
        return None
    evidence = (
        f"Greedy episodes last {greedy:.3g} steps and score {score:.3g}, where training's last {sampled:.3g} "
        f"and score {trained:.3g}."
    )
    if run.takes("eval_sample"):
        return _trying(evidence, "The policy needs chance to leave a loop, so sample it", eval_sample=True)
    return _trying(evidence, "A memory lets the policy leave a loop", core="gru")


def actions_stuck_on_a_bound(run: History) -> Finding | None:
    share = run.mean("actions_at_bound", 0.5)
    least = 0.45 if run.takes("noise") else 0.9  # half of the noise around a bound falls inside it
    if not (share > least and run.is_struggling):
        return None
    evidence = f"In the second half, one action was on one of its bounds in {share:.0%} of the steps."
    return _trying(evidence, "No gradient leads back from there, so take smaller steps", lr=_lower_rate(run))


def entropy_collapsed(run: History) -> Finding | None:
    most, late = run.summary.get("most_entropy"), run.mean("entropy", 0.5)
    first_std, late_std = run.first("policy_std"), run.mean("policy_std", 0.5)
    if most and late < 0.03 * most:
        evidence = f"The entropy was {late:.2g} in the second half, where random actions have {most:.2g}"
    elif late_std < 0.03 * first_std:
        evidence = f"The spread of the actions fell from {first_std:.2g} to {late_std:.2g}"
    else:
        return None
    if not run.is_struggling or not run.takes("entropy") or math.isnan(run.late_return):
        return None
    more = _rounded(max(0.05, 5 * run.settings["entropy"]))
    slower = {"lr": run.default("lr")} if run.settings["lr"] > run.default("lr") else {}
    return _trying(f"{evidence}, so nothing new is tried.", "Keep it exploring", entropy=more, **slower)


def horizon_too_short(run: History) -> Finding | None:
    size, gamma = run.mean("reward_size", 0, 0.2), run.settings["gamma"]
    if not (size > 0 and run.is_struggling and run.takes("gamma")):
        return None
    # For a reward on one step in N, the first is N.
    delay = min(run.mean("reward_square", 0, 0.2) / size**2, run.mean("episode_length", 0, 0.2))
    if not gamma ** (delay - 1) < 0.05:
        length = run.mean("episode_length", 0, 0.2)
        if not (gamma < min(0.9, run.default("gamma")) and gamma**length < 0.001):
            return None
        evidence = f"--gamma {gamma:g} looks {1 / (1 - gamma):.2g} steps ahead, in episodes of {length:.0f}."
        return _trying(evidence, "Look further ahead", gamma=run.default("gamma"))
    evidence = (
        f"The rewards that matter are about {delay:.0f} steps apart, and --gamma {gamma:g} leaves "
        f"{gamma ** (delay - 1):.1g} of one after that long."
    )
    longer = {"gae_lambda": 1.0} if run.takes("gae_lambda") else {}
    return _trying(evidence, "Look further ahead", gamma=1 - _rounded(0.5 / delay), **longer)


def critic_explains_nothing(run: History) -> Finding | None:
    shares = run.values("explained_variance", 0.5)
    if not len(shares) or np.median(shares) > 0.05 or len(set(run.values("episode_return", 0.5))) < 2:
        return None
    if not run.is_struggling or _is_too_slow(run) or run.has_risen or _ignores_actions(run):
        return None
    evidence = f"The critic explained {np.median(shares):.0%} of the returns' variance in the second half."
    if run.settings.get("normalize") is False:
        return _trying(evidence, "The env's units may not suit it", normalize=True)
    if run.settings.get("core") == "mlp":
        return _trying(
            evidence,
            "The observation must hold what the reward depends on, or else the policy needs a memory",
            core="gru",
        )
    return Finding(evidence, "Check that the observation holds what the reward depends on.", {})


def no_better_than_random(run: History) -> Finding | None:
    """Under a limit it may rightly earn less than random actions, which heed none."""
    if run.summary.get("limits") or not (run.is_like_random or _ignores_actions(run)):
        return None
    rival = "random actions score" if run.random else "its first episodes scored"
    scores = {"evaluation": run.last("eval_return"), "training": run.late_return}
    own = " and ".join(f"{score:.4g} in {where}" for where, score in scores.items() if not math.isnan(score))
    evidence = f"After {run.frames:,.0f} frames it scores {own}, and {rival} {run.baseline:.4g}."
    if _ignores_actions(run):
        return Finding(
            evidence, "On the same episodes that is exactly equal, so check that step uses the action.", {}
        )
    if run.mean("reward_size") == 0:
        advice = "It was never paid. Reward progress, start episodes nearer the goal, or start from bc."
        return Finding(evidence, advice, {})
    if _is_too_slow(run):
        return _trying(evidence, "The learning rate is far below the usual one", lr=run.default("lr"))
    if run.frames < run.default("frames") / 5 or run.has_risen:
        return _trying(evidence, "It may only need longer", frames=int(_rounded(5 * run.frames)))
    advice = "Check that the reward depends on the actions, and then try `toolkit sweep` with --search."
    return Finding(evidence, advice, {})


def still_improving(run: History) -> Finding | None:
    before, middle, last = (
        run.values("episode_return", start, start + 0.15) for start in (0.55, 0.7, 0.8501)
    )
    if (
        min(map(len, (before, middle, last))) < 1
        or run.summary["status"] == "solved"
        or run.score >= run.goal
    ):
        return None
    gain = last.mean() - min(run.first("episode_return"), before.mean())
    noise = np.diff(run.values("episode_return", 0.4)).std() / math.sqrt(len(last))
    is_rising = last.mean() - before.mean() > max(0.2 * gain, 3 * noise)
    if not (is_rising and last.mean() - middle.mean() > 0.07 * gain):
        return None
    evidence = f"The training return rose from {before.mean():.4g} to {last.mean():.4g} over the last third."
    return _trying(evidence, "Train for longer", frames=int(_rounded(3 * run.frames)))


# Causes come before their effects.
CHECKS = (
    no_episode_ends,
    limit_not_kept,
    observations_never_change,
    values_grow_without_end,
    ends_episodes_on_purpose,
    greedy_policy_loops,
    actions_stuck_on_a_bound,
    horizon_too_short,
    entropy_collapsed,
    critic_explains_nothing,
    no_better_than_random,
    still_improving,
)


def _trying(evidence: str, why: str, **settings: Any) -> Finding:
    words = (flag(name) if own is True else f"{flag(name)} {own}" for name, own in settings.items())
    return Finding(evidence, f"{why}: try {' '.join(words)}.", settings)


def _step_cost(run: History) -> float:
    """Of the steps before the last, in the first episodes."""
    paid = run.first("episode_return") - run.late("last_reward")
    return -paid / max(0.1, run.first("episode_length") - 1)


def _ignores_actions(run: History) -> bool:
    """Random play has the evaluation's episodes. Whole numbers might tie by chance."""
    if not run.random.get("return_std") or float(run.random["return_most"]).is_integer():
        return False
    own = [run.last("eval_return"), run.last("eval_return_std")]
    return bool(np.allclose(own, [run.baseline, run.random["return_std"]], 1e-6, 0))


def _is_too_slow(run: History) -> bool:
    return bool(run.settings["lr"] < run.default("lr") / 20)


def _lower_rate(run: History) -> float:
    return _rounded(float(np.fmin(run.settings["lr"] / 3, run.default("lr"))))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
