import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import summary

CELLS = [
    """
import gymnasium
import toolkit
from toolkit.recipes import ppo

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

def make():
    return Doubled(gymnasium.make("Pendulum-v1"))

small = {"env": make, "frames": 64, "envs": 2, "steps": 16, "eval_episodes": 1, "device": "cpu"}
""",
    "ppo.train(ppo.Config(workers=2, out='first', **small))",
    "toolkit.sweep(ppo, seeds=[1], out='second', collector='inline', **small)",
]


@pytest.mark.slow
def test_an_env_from_a_cell_trains_in_workers_and_in_a_sweep(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS])
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert [summary(tmp_path / run)["frames"] for run in ("first", "second/seed-1")] == [64, 64]
