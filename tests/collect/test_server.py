import time

import pytest
import torch

from tests.helpers import collect, small_config
from tests.tiny_envs import Counter
from toolkit.parallel.seeds import Stream, derive_seed


def rows_by_env(batches):
    rows = torch.cat([collected.batch for collected in batches])
    return {int(env): rows[rows["env"][:, 0] == env].flatten() for env in rows["env"].unique()}


@pytest.mark.parametrize("core", ["mlp", "lstm"])
def test_rows_are_whole_runs_of_one_env_with_the_models_densities(core):
    settings = {"env": Counter, "env_kwargs": {"length": 5}, "envs": 5, "core": core, "sequence": 8}
    model, batches = collect(small_config(collector="server", workers=2, **settings), 6)
    for batch in (collected.batch for collected in batches):
        assert batch.shape == (5, 8)
        assert (batch["env"] == batch["env"][:, :1]).all()
        torch.testing.assert_close(
            model.actor.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"]
        )
    for steps in rows_by_env(batches).values():
        assert steps["observation"].flatten().tolist() == [step % 5 for step in range(len(steps))]
    assert {"policy_lag", "server_batch", "server_wait_ms"} == batches[0].metrics.keys()


class FirstIsStuck(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.stuck = seed == derive_seed(1, Stream.ENV, 0, 0)
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(3600 if self.stuck else 0)
        return super().step(action)


def test_a_slow_worker_does_not_hold_up_the_others():
    _, batches = collect(small_config(env=lambda: FirstIsStuck(), collector="server", workers=2), 3)
    assert {env: len(steps) for env, steps in rows_by_env(batches).items()} == {2: 48, 3: 48}
