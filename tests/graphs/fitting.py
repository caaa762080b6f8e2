"""A small regression that is trained by an `Update`, once compiled and once eagerly."""

import torch
from tensordict import TensorDict
from torch import nn

from toolkit.config import AgentConfig
from toolkit.learn import Update


def small_network():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0), nn.Tanh(), nn.Linear(8, 2))


def squared_error(fit, batch):
    return (fit.network(batch["x"]) - batch["y"]).square().mean()


class Fit:
    """`loss(fit, batch)` is what it minimises."""

    def __init__(
        self, mode, loss=squared_error, network=small_network, optimizer=torch.optim.Adam, **options
    ):
        torch.manual_seed(0)
        config = options.pop("config", AgentConfig(compile=mode, device="cpu"))
        self.device = options.pop("device", "cpu")
        self.network, self.loss = network().to(self.device), loss
        self.optimizer = optimizer(self.network.parameters(), lr=0.01)
        self.update = Update(self.step, config, optimizers=[self.optimizer], **options)
        self.losses, self.rows = [], 12

    def step(self, batch):
        loss = self.loss(self, batch)
        self.update.backward(loss)
        self.optimizer.step()
        return loss

    def train(self, steps):
        """Each batch follows from its number alone."""
        for _ in range(steps):
            values = torch.randn(self.rows, 6, generator=torch.Generator().manual_seed(len(self.losses)))
            batch = TensorDict(x=values[:, :4], y=values[:, 4:], batch_size=[self.rows]).to(self.device)
            self.losses.append(self.update(batch)["loss"])
        return self


def assert_like_eager(play):
    """`play(mode)` returns a trained `Fit`. This returns the compiled one."""
    (eager, after_eager), (fast, after_fast) = ((play(mode), torch.rand(())) for mode in ("off", "on"))
    torch.testing.assert_close(fast.losses, eager.losses, atol=1e-5, rtol=1e-3)
    assert after_fast == after_eager
    return fast
