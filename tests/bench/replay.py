"""The memory that a full `Replay` takes, beside the raw bytes of its transitions."""

import contextlib
import math

import psutil

from tests.bench.measure import print_row
from toolkit.collect import make_collector
from toolkit.envs import EnvSource
from toolkit.learn import Replay
from toolkit.models import TensorDictAgent
from toolkit.recipes import dqn, td3

TASKS = [
    (td3, {"env": "HalfCheetah-v5", "replay_size": 1_000_000, "steps": 1_000}),
    (td3, {"env": "HalfCheetah-v5", "replay_size": 1_000_000, "steps": 1_000, "priority": 0.6}),
    (dqn, {"env": "ALE/Pong-v5", "replay_size": 100_000, "steps": 250, "atari": True, "frame_stack": 4}),
]


def replay_memory(_):
    """One real batch is added again and again. Raw is an observation, an action, a reward and two flags."""
    print_row("Env", "Frames", "Resident MiB", "Times raw", "Times raw with a next observation", header=True)
    kept = []  # so that none is given memory that another has let go
    for recipe, settings in TASKS:
        config = recipe.Config(preset="none", **settings)
        source = EnvSource.from_settings(vars(config))
        shape = {"layer_norm": False, "duelling": False} if recipe is dqn else {}
        agent = TensorDictAgent(recipe.make_policy, spaces := source.spaces, hidden=(8,), **shape)
        with contextlib.closing(make_collector(source, agent, config)) as collector:
            collector.start(0)
            batch = collector.collect().batch
        before = psutil.Process().memory_info().rss
        kept.append(memory := Replay(agent, config, source))
        for _ in range(math.ceil(1.1 * config.replay_size / config.steps)):
            memory.extend(batch)
        each = (psutil.Process().memory_info().rss - before) / memory.frames
        seen, rest = batch["observation"][0, 0].nbytes, spaces.action_width * spaces.action_dtype.itemsize + 6
        name = config.env + ", with priorities" * bool(config.priority)
        ratios = (f"{each / (copies * seen + rest):.2f}" for copies in (1, 2))
        print_row(name, f"{memory.frames:,}", f"{each * memory.frames / 2**20:,.0f}", *ratios)
