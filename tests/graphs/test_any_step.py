"""Random networks, losses, optimisers and changes between steps give eager's result."""

import copy
import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional

from tests.graphs.fitting import Fit, assert_like_eager

WIDTH = 6
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "dropout": lambda: nn.Dropout(0.2),
    "tanh": nn.Tanh,
    "leaky": nn.LeakyReLU,
    "gelu": nn.GELU,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}
LOSSES = {
    "squared": functional.mse_loss,
    "huber": functional.smooth_l1_loss,
    "classes": lambda guess, wanted: functional.cross_entropy(guess, wanted.argmax(-1)),
    "density": lambda guess, wanted: -torch.distributions.Normal(guess, 2).log_prob(wanted).mean(),
    "noisy": lambda guess, wanted: (guess + torch.randn_like(guess) - wanted).square().mean(),
    "by a read value": lambda guess, wanted: (guess - wanted).square().mean() / wanted.std().item(),
}
# A large eps, because Adam would make whole steps of a gradient that is only rounding.
OPTIMIZERS = [functools.partial(optim.Adam, eps=1e-3), functools.partial(optim.SGD, momentum=0.5)]


def set_slopes(fit):
    for layer in fit.network:
        for name in {"p", "negative_slope", "momentum"} & vars(layer).keys():
            setattr(layer, name, getattr(layer, name) / 2)


CHANGES = {
    "nothing": lambda fit: None,
    "a number": lambda fit: setattr(fit, "discount", fit.discount / 2),
    "a tensor in place": lambda fit: fit.scale.mul_(1.5),
    "another tensor": lambda fit: setattr(fit, "scale", fit.scale + 1),
    "another target": lambda fit: setattr(fit, "target", copy.deepcopy(fit.network).eval()),
    "the target's weights": lambda fit: fit.target[0].load_state_dict(fit.network[0].state_dict()),
    "the rate": lambda fit: fit.optimizer.param_groups[0].update(lr=fit.optimizer.param_groups[0]["lr"] / 2),
    "the optimiser": lambda fit: fit.optimizer.state.clear(),
    "the mode": lambda fit: fit.network.train(not fit.network.training),
    "what trains": lambda fit: fit.network[0].requires_grad_(not fit.network[0].bias.requires_grad),
    "settings of layers": set_slopes,
    "a new layer": lambda fit: fit.network.insert(1, nn.Softsign()),
    "a hook": lambda fit: fit.network[0].register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1)),
    "the batch's size": lambda fit: setattr(fit, "rows", fit.rows + 1),
}


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(list(LAYERS)), max_size=3),
    loss=st.sampled_from(list(LOSSES)),
    optimizer=st.sampled_from(OPTIMIZERS),
    changes=st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(1, 6)), min_size=1, max_size=3),
)
def test_the_result_is_eagers(layers, loss, optimizer, changes):
    def network():
        return nn.Sequential(nn.Linear(4, WIDTH), *(LAYERS[name]() for name in layers), nn.Linear(WIDTH, 2))

    def bootstrapped(fit, batch):
        with torch.no_grad():
            wanted = batch["y"] + fit.discount * fit.target(batch["x"])
        return fit.scale * LOSSES[loss](fit.network(batch["x"]), wanted)

    def play(mode):
        fit = Fit(mode, bootstrapped, network, optimizer)
        fit.discount, fit.scale, fit.target = 0.9, torch.ones(()), network().eval()
        assert fit.train(5).update.compiled == (mode == "on" and loss != "by a read value")
        for name, steps in changes:
            CHANGES[name](fit)
            fit.train(steps)
        return fit

    assert_like_eager(play)
