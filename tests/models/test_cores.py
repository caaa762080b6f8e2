import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import collect, small_config
from tests.tiny_envs import Counter
from toolkit.learn import add_values
from toolkit.models import Policy
from toolkit.models.networks.cores import Core


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@given(resets=st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=4))
def test_a_sequence_equals_its_steps_in_outputs_and_gradients(kind, resets):
    torch.manual_seed(0)
    core, is_init = Core(kind, 3, 4, layers=2), torch.tensor(resets)
    inputs, first = (
        torch.randn(len(resets), 5, 3, requires_grad=True),
        torch.randn(len(resets), core.state_size),
    )
    state, steps = first, []
    for step in range(5):
        output, state = core.step(inputs[:, step], state * ~is_init[:, step, None])
        steps.append(output)
    plain, fast = torch.stack(steps, 1), core(inputs, first, is_init)
    torch.testing.assert_close(fast, plain)
    expected, actual = (torch.autograd.grad(outputs[:, -1].sum(), inputs)[0] for outputs in (plain, fast))
    torch.testing.assert_close(actual, expected)
    assert (actual[:, 0].abs().sum(-1) > 0).tolist() == (~is_init[:, 1:].any(1)).tolist()


@pytest.mark.parametrize(("core", "collector"), [("gru", "inline"), ("lstm", "async")])
def test_state_resets_at_episode_ends_and_is_carried_across_batches(core, collector):
    env = {"env": Counter, "env_kwargs": {"length": 5, "end": "truncated"}, "normalize": False}
    model, batches = collect(
        small_config(core=core, core_layers=2, sequence=4, collector=collector, **env), 2
    )
    policy, values = Policy(model), []
    for observation in np.arange(6.0)[:, None]:
        values.append(policy.value(observation))
        policy.act(observation)
    policy.reset()
    assert policy.value([0]) == values[0]
    batch = torch.cat([add_values(model, collected.batch) for collected in batches], 1)
    torch.testing.assert_close(batch["current_log_prob"], batch["action_log_prob"])  # the first ratio is 1
    assert batch["state_value"][0].flatten().tolist() == pytest.approx(
        [values[t % 5] for t in range(16)], abs=1e-5
    )
    expected = [values[t % 5 + 1] for t in range(16)]
    assert batch["next", "state_value"][0].flatten().tolist() == pytest.approx(expected, abs=1e-5)
