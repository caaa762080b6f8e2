import os

import pytest
import torch
from tensordict import TensorDict

from tests.helpers import collect, make_model, small_config
from tests.learn.test_learner import prepare, scheduled_updates
from tests.tiny_envs import Match, Recall
from toolkit.files import keep_newest
from toolkit.graphs.gpu import upload
from toolkit.learn import add_values, advantages, batch_buffer, passes, precision
from toolkit.learn import optimizer as flat_optimizer
from toolkit.learn.optimizer import FlatOptimizer
from toolkit.models.networks import cores
from toolkit.recipes import ppo


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_packed_padded_and_unrolled_cores_have_one_output_and_gradient(kind, monkeypatch):
    torch.manual_seed(0)
    core, is_init = cores.Core(kind, 3, 4, layers=2), torch.rand(5, 7) < 0.3
    inputs, state = torch.randn(5, 7, 3, requires_grad=True), torch.randn(5, core.state_size)
    results = []
    for padding, unrolled in ((0, False), (100, False), (0, True)):
        monkeypatch.setattr(cores, "_MOST_PADDING", padding)
        with cores.unrolling(core, unrolled):
            outputs = core(inputs, state, is_init)
        results.append((outputs, torch.autograd.grad(outputs.square().sum(), [inputs, *core.parameters()])))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_compiled_recurrent_update_equals_the_eager_one(tmp_path, device):
    settings = {"env": Recall, "core": "gru", "sequence": 2, "device": device, "cuda_graphs": True}
    values = []
    for mode in ("on", "off"):
        result = ppo.train(small_config(compile=mode, out=tmp_path / mode, lr=0.01, **settings))
        assert f'"compiled": {str(mode == "on").lower()}' in (result.path / "summary.json").read_text()
        values.append(torch.load(result.path / "best.pt", weights_only=True)["model_state_dict"])
    torch.testing.assert_close(*values, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("minibatch", "orders"), [(49, 3), (50, 1)])
def test_each_pass_has_every_frame_and_is_shuffled_when_order_matters(minibatch, orders):
    buffer = batch_buffer(50, torch.device("cpu"))
    buffer.extend(TensorDict(number=torch.arange(50), batch_size=[50]))
    seen = [tuple(shuffled["number"].tolist()) for shuffled in passes(buffer, 3, minibatch)]
    assert [sorted(order) for order in seen] == [list(range(50))] * 3
    assert len(set(seen)) == orders


@pytest.mark.parametrize(
    ("side", "has_hardware", "is_rounded"), [(84, True, True), (84, False, False), (42, True, False)]
)
def test_auto_precision_rounds_only_the_nature_cnn_on_fit_hardware(
    monkeypatch, side, has_hardware, is_rounded
):
    monkeypatch.setattr(precision, "has_bfloat16", lambda: has_hardware)
    pong = {"env": "ALE/Pong-v5", "atari": True, "frame_size": side, "envs": 1, "steps": 4, "minibatch": 4}
    exact, chosen = (
        learner.gradient(batch)[0]
        for _, _, learner, batch in (prepare("cpu", precision=p, **pong) for p in ("float32", "auto"))
    )
    assert chosen.dtype == torch.float32
    assert torch.equal(exact, chosen) != is_rounded


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_has_nearly_the_same_gradient_and_learns(tmp_path, device):
    exact, rounded = (
        learner.gradient(batch)[0]
        for _, _, learner, batch in (prepare(device, precision=p) for p in ("float32", "bf16"))
    )
    assert 0 < (exact - rounded).norm() < 0.05 * exact.norm()
    config = small_config(
        env=Match, precision="bf16", lr=0.03, frames=320, eval_episodes=10, device=device, out=tmp_path
    )
    assert ppo.train(config).evaluation["return_mean"] == 1


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["off", "on"])
def test_graphed_updates_equal_eager_ones_with_schedules_running(mode):
    expected = scheduled_updates(device="cuda", compile="off")[1]
    learner, actual, _ = scheduled_updates(device="cuda", compile=mode, cuda_graphs=True)
    assert learner.compiled == (mode == "on")
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.cuda
def test_an_epoch_never_waits_for_the_card(monkeypatch):
    _, _, learner, batch = prepare("cuda", cuda_graphs=True)
    learner.step(batch, 8)
    # The one read, after the epoch.
    monkeypatch.setattr(learner._runner, "metrics", lambda outcomes: outcomes[-1][1][0])
    monkeypatch.setattr("toolkit.graphs.graph.Graph.is_due", lambda graph: False)  # a check waits too
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert learner.step(batch, 8).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_a_pinned_upload_keeps_values_and_uint8():
    batch = TensorDict(next={"image": torch.randint(256, (4, 9), dtype=torch.uint8)}, batch_size=[4])
    moved = upload(batch, torch.device("cuda", 0), pin_memory=True)["next", "image"]
    assert moved.is_cuda
    torch.testing.assert_close(moved.cpu(), batch["next", "image"])


def test_a_core_that_is_too_long_to_unroll_stays_eager(tmp_path, capsys):
    ppo.train(small_config(core="gru", core_layers=2, steps=129, sequence=129, compile="on", out=tmp_path))
    assert capsys.readouterr().err.count("unroll to over 256") == 1


def test_the_cache_keeps_the_libraries_that_were_used_last(tmp_path):
    for name, used in {"a": 3, "b": 1, "c": 2}.items():
        for suffix in ("so", "lock"):
            (tmp_path / f"{name}.{suffix}").touch()
        os.utime(tmp_path / f"{name}.so", (used, used))
    keep_newest(tmp_path, "*.so", 2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.lock", "a.so", "c.lock", "c.so"]


def test_with_no_cache_folder_the_update_is_eager_and_the_fix_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    _, _, learner, batch = prepare(compile="on")
    learner.step(batch)
    assert not learner.compiled
    assert "Set XDG_CACHE_HOME" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("core", ["gru", "lstm"])
def test_a_core_on_cudnn_goes_on_training_after_the_model_is_moved_again(core):
    _, model = make_model(config := small_config(core=core, sequence=2))
    optimizer = FlatOptimizer(list(model.cuda().parameters()), [], config)
    model.cuda()
    optimizer.tensors["weights"].fill_(7)
    assert all((weight == 7).all() for weight in model.network.core.parameters())


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "rmsprop-tf", "adagrad", "sgd"])
def test_a_step_in_pieces_equals_one_over_all_the_weights(optimizer, monkeypatch):
    config, results = small_config(optimizer=optimizer, lr=0.1), []
    for most in (10**6, 0):
        monkeypatch.setattr(flat_optimizer, "_MOST_AT_ONCE", most)
        monkeypatch.setattr(flat_optimizer, "_PIECE", 4)
        torch.manual_seed(0)
        actor, critic = (torch.nn.Parameter(torch.randn(size)) for size in (10, 7))
        flat, norms = FlatOptimizer([actor, critic], [critic], config), []
        for step in range(6):
            flat.tensors["active"][0] = step >= 2
            flat.join_weights()
            norms.append(flat.apply(flat.tensors, torch.randn(17) * 0.03 * 2**step))
        results.append((flat.tensors, norms))
    torch.testing.assert_close(*results)


def test_a_step_in_pieces_compiles(monkeypatch):
    monkeypatch.setattr(flat_optimizer, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(flat_optimizer, "_PIECE", 100)
    (model, _, learner, batch), (twin, _, plain, _) = (prepare(compile=mode) for mode in ("on", "off"))
    for _ in range(4):
        learner.step(batch), plain.step(batch)
    assert learner.compiled
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_values_that_are_worked_out_in_parts_are_the_same(monkeypatch):
    model, [collected] = collect(small_config(env="toolkit/Catch-v0", steps=7))
    whole = add_values(model, collected.batch)
    monkeypatch.setattr(advantages, "_MOST_NUMBERS_AT_ONCE", 10_000)
    torch.testing.assert_close(add_values(model, collected.batch).to_dict(), whole.to_dict())
