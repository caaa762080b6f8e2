"""A training run: its folder, checkpoints, metrics and evaluation."""

from toolkit.run.hogwild import Hogwild, HogwildWorker
from toolkit.run.result import Result
from toolkit.run.run import EachBatch, Run
from toolkit.run.script import main
from toolkit.run.stored import evaluate, load_policy

__all__ = ["EachBatch", "Hogwild", "HogwildWorker", "Result", "Run", "evaluate", "load_policy", "main"]
