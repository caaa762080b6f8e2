"""The card's paths, on the pretend GPU; and Inductor, on the CPU's tensors."""

import contextlib

import pytest
import torch
from torch import nn

from tests.graphs.fitting import Fit, assert_like_eager, squared_error
from tests.learn import test_update
from tests.pretend_gpu import DEVICE, pretend_gpu, traffic
from toolkit.config import AgentConfig
from toolkit.graphs import cuda, graph
from toolkit.graphs.gpu import download, upload

pretends = pytest.mark.skipif(torch.cuda.is_available(), reason="the real card is tested instead")


def on_card(mode, **options):
    config = AgentConfig(compile=mode, cuda_graphs=mode == "on", device="cuda")
    return Fit(mode, config=config, device=DEVICE, **options)


def traffic_of(action):
    traffic.clear()
    action()
    return dict(+traffic)


def fails(*_):
    raise RuntimeError("no Triton")


@pretends
@pytest.mark.parametrize("has_inductor", [True, False])
def test_a_captured_update_equals_the_eager_one_with_or_without_inductor(has_inductor, monkeypatch, capsys):
    def network():
        return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout())

    with pretend_gpu(), monkeypatch.context() as patch:
        if not has_inductor:
            patch.setattr(cuda, "with_inductor", fails)
        fit = assert_like_eager(lambda mode: on_card(mode, network=network).train(5))
        assert traffic_of(lambda: fit.train(1))["replays"] == 1
    assert fit.update.compiled == has_inductor
    assert ("runs uncompiled, because compiling failed" in capsys.readouterr().err) != has_inductor


@pretends
def test_a_step_that_cannot_be_captured_is_still_compiled(capsys):
    def loss(fit, batch):
        return squared_error(fit, batch) * weights.to(DEVICE).sum()

    weights = torch.ones(2)
    with pretend_gpu():
        assert assert_like_eager(lambda mode: on_card(mode, loss=loss).train(5)).update.compiled
    assert (
        "without a CUDA graph, because it also works on tensors that are on the CPU"
        in capsys.readouterr().err
    )


@pretends
def test_a_tensor_that_moves_to_the_card_at_its_first_use_compiles(capsys):
    def loss(fit, batch):
        fit.gamma = fit.gamma.to(DEVICE)
        return squared_error(fit, batch) * fit.gamma

    with pretend_gpu():
        fit = on_card("on", loss=loss)
        fit.gamma = torch.tensor(0.9)
        assert fit.train(1).update.compiled
    assert capsys.readouterr().err == ""


@pretends
def test_after_a_fallback_the_optimiser_waits_no_more_than_with_compiling_off():
    def loss(fit, batch):
        return squared_error(fit, batch) * batch["x"].abs().max().item()

    with pretend_gpu():
        fallen, eager = (on_card(mode, loss=loss).train(2) for mode in ("on", "off"))
        assert traffic_of(lambda: fallen.train(1)) == traffic_of(lambda: eager.train(1))


@pytest.mark.parametrize(
    "is_real", [pytest.param(False, marks=pretends), pytest.param(True, marks=pytest.mark.cuda)]
)
def test_tensors_of_any_kind_travel_as_one(is_real):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "turned": torch.randn(3, 5, dtype=torch.float64).T,
        "one": torch.tensor(7),
        "expanded": torch.ones(1).expand(4),
        "pixels": torch.randint(256, (3, 3), dtype=torch.uint8),
        "none": torch.zeros(0, 2),
    }
    with contextlib.nullcontext() if is_real else pretend_gpu():
        traffic.clear()
        moved = upload(tensors, DEVICE, pin_memory=True)
        assert all(tensor.is_cuda for tensor in moved.values())
        back = download(moved)
    torch.testing.assert_close(back, tensors, atol=0, rtol=0)
    assert is_real or (traffic["uploads"], traffic["reads"]) == (2, 2)  # the empty one goes alone


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "dqn", "ppo"])
def test_inductor_gives_eagers_result_and_keeps_its_graph(name, monkeypatch, tmp_path, capsys):
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(graph, "Program", lambda module, example, _: cuda.with_inductor(module, example))
    assert test_update.assert_like_eager(name), capsys.readouterr().err
    counters.clear()
    test_update.train(name, "on", steps=1)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
