"""A training run: its folder, checkpoints, metrics and evaluation."""

from toolkit.run.hogwild import Hogwild, HogwildWorker
from toolkit.run.run import Result, Run
from toolkit.run.script import main
from toolkit.run.stored import evaluate, load_policy

__all__ = ["Hogwild", "HogwildWorker", "Result", "Run", "evaluate", "load_policy", "main"]
