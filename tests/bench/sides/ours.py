"""The toolkit, with SB3's defaults."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from toolkit.recipes import a2c, mappo, ppo, sac

KINDS = {
    "mlp": {},
    "a2c": {"core": "mlp", "optimizer": "rmsprop", "lr": 7e-4, "gae_lambda": 1, "entropy": 0, "log_every": 0},
    "lstm": {"core": "lstm", "hidden": (), "sequence": 32},
    "cnn": {"atari": True, "frame_stack": 4, "hidden": (512,), "activation": ("relu",)},
    "rooms": {"hidden": (512, 512)},
    "team": {"env_kwargs": {"continuous_actions": True}, "hidden": (64, 64), "lr": 3e-4},
    "sac": {"preset": "published", "warm_up": 0, "log_every": 0},
}


def train(work, batches, compiler=True, **changes):
    settings = {"preset": "none", "env": work.env, "envs": work.envs, "steps": work.steps}
    recipe = {"a2c": a2c, "sac": sac, "team": mappo}.get(work.kind, ppo)
    settings |= {"normalize": False}
    if recipe is sac:
        settings |= {"hidden": [work.width] * 2, "minibatch": work.minibatch, "replay_ratio": work.minibatch}
    if recipe is ppo:
        settings |= {"preset": "published", "minibatch": work.minibatch, "epochs": work.epochs}
    if recipe is mappo:  # it counts each of the three agents' steps
        settings |= {"minibatch": 3 * work.minibatch, "epochs": work.epochs}
    settings |= {
        "device": "cpu",
        "compile": "on",
        "eval_every": 0,
        "eval_episodes": 1,
        "eval_max_episode_steps": 1,
    }
    if ranks := changes.get("ranks"):  # together they have the same batch and minibatch
        settings |= {"envs": work.envs // ranks, "minibatch": work.minibatch // ranks}
    environment = {} if compiler else {"CXX": "no-compiler"}
    with tempfile.TemporaryDirectory() as out, mock.patch.dict(os.environ, environment):
        # One more batch follows, so that workers are as busy in the last timed one as in any.
        frames = (batches + 1) * work.batch
        recipe.train(recipe.Config(**settings | KINDS[work.kind] | changes, frames=frames, out=out))
        log = Path(out) / "metrics.jsonl"
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        compiled = json.loads((Path(out) / "summary.json").read_text())["compiled"]
        began = log.stat().st_mtime - rows[-1]["wall_s"]
    timed = rows[batches - work.batches : batches]
    seconds = {part: sum(row[part] for row in timed) for part in ("collect_s", "learn_s")}
    return {"ends": [began + row["wall_s"] for row in rows[:batches]], "compiled": compiled, **seconds}
