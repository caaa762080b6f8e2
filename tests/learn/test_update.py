import itertools
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim
from torchrl.objectives import HardUpdate, SoftUpdate

from tests.learn.parts import LOSSES, random_batch
from tests.parallel.on_ranks import on_ranks
from toolkit.config import AgentConfig
from toolkit.learn import Update
from toolkit.parallel import Ranks


def config(mode="on"):
    return AgentConfig(compile=mode, device="cpu")


def train(name, mode, make_optimizer=optim.Adam, make_targets=None, ranks=None, rows=slice(None), steps=5):
    torch.manual_seed(0)
    loss = LOSSES[name]()
    optimizer = make_optimizer([p for p in loss.parameters() if p.requires_grad], lr=0.01)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    has_targets = name not in ("ppo", "ppo-tanh", "a2c")
    targets = (make_targets or (lambda loss: SoftUpdate(loss, tau=0.3)))(loss) if has_targets else None

    def step(batch):
        terms = loss(batch)
        update.backward(sum(term for key, term in terms.items() if key.startswith("loss")))
        nn.utils.clip_grad_norm_(loss.parameters(), 2.0)
        optimizer.step()
        if targets:
            targets.step()
        return terms

    update, seen = Update(step, config(mode), optimizers=[optimizer], ranks=ranks), []
    for _ in range(steps):
        batch = random_batch(name)[rows]
        seen.append((update(batch), batch.get("td_error", None)))
        schedule.step()
    weights = [tensor.detach().clone() for tensor in [*loss.parameters(), *loss.buffers()]]
    return update.compiled, (weights, seen, torch.rand(()))


def assert_like_eager(name, **options):
    (compiled, actual), (_, expected) = (train(name, mode, **options) for mode in ("on", "off"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3, check_dtype=False)
    return compiled


@pytest.mark.parametrize("name", LOSSES)
def test_a_compiled_step_equals_the_eager_one_for_stock_losses(name, capsys):
    assert assert_like_eager(name), capsys.readouterr().err


OPTIMIZERS = {
    name: getattr(optim, name)
    for name in ("AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "SGD")
} | {
    "momentum": lambda weights, lr: optim.SGD(weights, lr, momentum=0.9, dampening=0.5),
    "fused": lambda weights, lr: optim.Adam(weights, torch.tensor(lr), fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimisers_are_traced_with_a_schedule_running(name, capsys):
    assert assert_like_eager("dqn", make_optimizer=OPTIMIZERS[name]), capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"make_targets": lambda loss: HardUpdate(loss, value_network_update_interval=3)}, "targets.counter"),
        ({"make_optimizer": optim.Adafactor}, "cannot be traced"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly_with_one_notice(options, reason, capsys):
    assert not assert_like_eager("dqn", **options)
    [line] = capsys.readouterr().err.splitlines()
    assert reason in line


class Knobs:
    __slots__ = ("own",)
    shared = 0


GLOBAL = {"scale": 1.0}


def scaled_steps(kind, mode):
    """Four steps of SGD on w * scale, so that w ends as minus the sum of the scales."""
    random.seed(0)
    np.random.seed(0)
    weight, counter, generator = nn.Parameter(torch.zeros(())), itertools.count(), np.random.default_rng(0)
    optimizer, outer, held, history, calls = optim.SGD([weight], 1.0), 1.0, [torch.ones(())], [], 0

    knobs, table, entries = Knobs(), {}, TensorDict()

    def counted(batch):
        nonlocal calls
        calls += 1
        return float(calls > 2)

    def replaced(batch):
        held[0] = held[0] * 2
        return held[0]

    scale = {
        "a counter": counted,
        "an iterator": lambda batch: float(next(counter) > 2),
        "a list": lambda batch: history.append(0) or len(history),
        "a number set outside": lambda batch: outer,
        "a global": lambda batch: GLOBAL["scale"],
        "a tensor that the step replaces": replaced,
        "NumPy's generator": lambda batch: np.random.rand(),
        "a generator": lambda batch: generator.random(),
        "Python's generator": lambda batch: random.random(),
        "a class attribute": lambda batch: Knobs.shared,
        "a slot": lambda batch: knobs.own,
        "a new key": lambda batch: table.get("late", 5.0),
        "an entry of a TensorDict": lambda batch: entries["scale"],
        "numpy()": lambda batch: float(batch["x"].numpy()[0]),
        "a value read from a tensor": lambda batch: float(held[0]),
        "a value read from a literal": lambda batch: float(torch.tensor(2.0) + 1),
        "a branch": lambda batch: 1.0 if batch["x"][0] > 1 else 2.0,
        "a mask": lambda batch: len(batch["x"][batch["x"] > 1]),
        "a tensor replaced outside": lambda batch: held[0],
        "a tensor changed in place": lambda batch: held[0].mul_(2),
        "dropout": lambda batch: nn.functional.dropout(torch.ones(9)).sum(),
    }[kind]

    def step(batch):
        update.backward(weight * scale(batch))
        optimizer.step()

    torch.manual_seed(0)
    update = Update(step, config(mode), optimizers=[optimizer])
    for number in range(4):
        outer = GLOBAL["scale"] = knobs.own = float(number)
        Knobs.shared = outer if kind == "a class attribute" else 0
        table |= {"late": 1.0} if number > 1 else {}
        entries["scale"] = torch.tensor(outer)
        held[0] = torch.tensor(outer) if kind == "a tensor replaced outside" else held[0]
        held[0] += kind == "a value read from a tensor"
        update(TensorDict(x=torch.tensor([outer]), batch_size=[1]))
    return weight.item(), update.compiled


FROZEN_BY_A_GRAPH = ["a counter", "an iterator", "a list", "a number set outside", "a global", "a generator"]
FROZEN_BY_A_GRAPH += ["a tensor that the step replaces", "NumPy's generator", "Python's generator"]
FROZEN_BY_A_GRAPH += ["numpy()", "a branch", "a mask", "a class attribute", "a slot"]
FROZEN_BY_A_GRAPH += ["a value read from a tensor"]


@pytest.mark.parametrize(
    "kind",
    [
        *FROZEN_BY_A_GRAPH,
        "a new key",
        "an entry of a TensorDict",
        "a tensor replaced outside",
        "a tensor changed in place",
        "dropout",
        "a value read from a literal",
    ],
)
def test_no_value_is_frozen(kind, capsys):
    assert scaled_steps(kind, "on") == (scaled_steps(kind, "off")[0], kind not in FROZEN_BY_A_GRAPH)
    assert capsys.readouterr().err.count("runs eagerly") == (kind in FROZEN_BY_A_GRAPH)


def test_a_network_that_is_thawed_later_trains():
    update, networks = two_networks("on")
    networks[1].requires_grad_(False)
    update(ONES)
    before = networks[1].requires_grad_(True).bias.item()
    update(ONES)
    assert networks[1].bias.item() != before


def test_batches_that_keep_changing_shape_go_back_to_eager(capsys):
    update = Update(lambda batch: {"sum": batch["x"].sum()}, config(), optimizers=[])
    seen = [
        (update(TensorDict(x=torch.ones(n), batch_size=[n]))["sum"], update.compiled) for n in (8, 3, 8, 5, 8)
    ]
    assert seen == [(8, True), (3, True), (8, True), (5, False), (8, False)]
    assert capsys.readouterr().err.count("keep changing shape") == 1


def test_two_ranks_with_half_the_rows_each_equal_one_with_all():
    def run(ranks):
        compiled, (weights, seen, _) = train("ddpg", "on", ranks=ranks, rows=slice(ranks.rank, None, 2))
        return compiled, weights, seen[-1][0]["loss_value"]

    _, (weights, seen, _) = train("ddpg", "off", ranks=Ranks())
    for together in on_ranks(2, run):
        torch.testing.assert_close(together, (True, weights, seen[-1][0]["loss_value"]), atol=1e-4, rtol=1e-3)


def two_networks(mode, every=1, ranks=None):
    torch.manual_seed(0)
    first, second, idle = nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1, bias=False)
    optimizers = [
        optim.Adam(first.parameters(), 0.1),
        optim.RMSprop([*second.parameters(), idle.weight], 0.1),
    ]
    calls = 0

    def step(batch):
        nonlocal calls
        update.backward(first(batch["x"]).square().mean())
        optimizers[0].step()
        if every > 1:
            calls += 1
        if calls % every == 0:
            update.backward((second(batch["x"]) - first(batch["x"])).square().mean())
            optimizers[1].step()
        return {"idle": idle.weight}

    update = Update(step, config(mode), optimizers=optimizers, ranks=ranks)
    return update, nn.ModuleList([first, second])


ONES = TensorDict(x=torch.ones(2, 1), batch_size=[2])


@pytest.mark.parametrize(("mode", "every"), [("off", 1), ("on", 1), ("off", 3)])
def test_a_parameter_with_no_gradient_is_named_once_and_a_delayed_one_is_not(mode, every, capsys):
    update, _ = two_networks(mode, every)
    for _ in range(110):
        update(ONES)
    assert capsys.readouterr().err == "warning: these get no gradient, so they do not train: idle.weight.\n"


@pytest.mark.parametrize("mode", ["on", "off"])
def test_several_optimisers_resume_to_the_bit(mode):
    (whole, networks), (resumed, others) = two_networks(mode), two_networks(mode)
    for _ in range(3):
        whole(ONES)
    state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, whole.state_dict())
    assert [group["params"] for group in state["param_groups"]] == [[0, 1], [2, 3, 4]]
    others.load_state_dict(networks.state_dict())
    resumed.load_state_dict(state)
    for update in (whole, resumed) * 3:
        update(ONES)
    torch.testing.assert_close(others.state_dict(), networks.state_dict(), atol=0, rtol=0)


def test_two_backward_passes_in_one_step_are_both_averaged():
    def run(ranks):
        update, networks = two_networks("on", ranks=ranks)
        for _ in range(3):
            update(TensorDict(x=torch.tensor([[1.0], [3.0]]), batch_size=[2]).chunk(ranks.size)[ranks.rank])
        return update.compiled, networks.state_dict()

    torch.testing.assert_close(on_ranks(2, run), [run(Ranks())] * 2, atol=1e-5, rtol=1e-4)


def test_a_nan_loss_stops_the_run():
    update = Update(lambda batch: batch["x"].sum() * torch.nan, config("off"), optimizers=[])
    with pytest.raises(FloatingPointError):
        update(ONES)
