"""A training run: its folder, checkpoints, metrics and evaluation."""

from toolkit.run.a3c_workers import Hogwild, HogwildWorker
from toolkit.run.evaluate_run import evaluate
from toolkit.run.loading import load_policy
from toolkit.run.result import Result
from toolkit.run.run import EachBatch, Run
from toolkit.run.script import main

__all__ = ["EachBatch", "Hogwild", "HogwildWorker", "Result", "Run", "evaluate", "load_policy", "main"]
