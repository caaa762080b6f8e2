"""The PPO settings that both sides of the speed benchmark use."""

from typing import NamedTuple


class Workload(NamedTuple):
    env: str
    envs: int
    steps: int
    minibatch: int
    epochs: int
    batches: int  # timed, after the warm-up

    @property
    def batch(self):
        return self.envs * self.steps


WARM_UP_BATCHES = 2
WORKLOADS = {
    "CartPole-v1": Workload("CartPole-v1", 8, 32, 256, 20, batches=60),
    "LunarLander-v3": Workload("LunarLander-v3", 16, 256, 64, 4, batches=5),
    "BipedalWalker-v3": Workload("BipedalWalker-v3", 16, 256, 64, 10, batches=3),
}
