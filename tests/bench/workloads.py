"""The settings that every side of a speed benchmark uses."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    env: str
    envs: int
    steps: int
    minibatch: int
    epochs: int
    batches: int  # timed, after the warm-up
    kind: str = "mlp"  # or a2c, lstm, cnn, rooms, team or sac
    width: int = 256  # of sac's two hidden layers

    @property
    def batch(self):
        return self.envs * self.steps


CARTPOLE = Workload("CartPole-v1", "CartPole-v1", 8, 32, 256, 20, batches=60)
LANDER = Workload("LunarLander-v3", "LunarLander-v3", 16, 256, 64, 4, batches=4)
WALKER = Workload("BipedalWalker-v3", "BipedalWalker-v3", 16, 256, 64, 10, batches=3)
A2C = Workload("A2C, CartPole-v1", "CartPole-v1", 8, 5, 40, 1, batches=500, kind="a2c")
LSTM = CARTPOLE._replace(name="LSTM PPO, CartPole-v1", batches=15, kind="lstm")
PONG = Workload("CNN PPO, Pong", "ALE/Pong-v5", 8, 128, 256, 4, batches=4, kind="cnn")
SAC = Workload("SAC, Pendulum-v1", "Pendulum-v1", 1, 64, 256, 1, batches=12, kind="sac")
NARROW_SAC = SAC._replace(name="SAC, 64x64, minibatch 128", minibatch=128, batches=48, width=64)
SMALLEST_SAC = NARROW_SAC._replace(name="SAC, 64x64, minibatch 100", minibatch=100)  # RLtools' own
WIDE_SAC = SAC._replace(name="SAC, 256x256, minibatch 256", batches=10)
SPREAD = Workload("MAPPO, simple_spread", "mpe2.simple_spread_v3:parallel_env", 16, 64, 128, 8, 3, "team")
ROOMS = Workload("PPO, navigation", "toolkit/Navigation-v0", 256, 32, 2048, 4, batches=3, kind="rooms")
