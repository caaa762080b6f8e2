"""Records a release: `python -m tests.release.record COMMIT`, with that commit's toolkit imported.

A release is recorded once. Later code has to pass against the record as it is.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.helpers import last_checkpoint
from tests.release import cases
from toolkit.cli import main


def record(folder, scratch):
    folder.mkdir()
    behaviour, weights = {}, {}
    for name, case in cases.STORED.items():
        cases.train(case, run := folder / name)
        for unneeded in ("curves.png", "best.pt"):
            (run / unneeded).unlink()
        behaviour[name] = cases.behaviour(run)
        if name in cases.REPEATABLE:
            main(["resume", str(shutil.copytree(run, scratch / name)), "--frames", "120", "--trust-code"])
            weights[f"resumed {name}"] = last_checkpoint(scratch / name)["model_state_dict"]
    torch.save({"arithmetic": cases.arithmetic(), "weights": weights}, folder / "weights.pt")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in behaviour.items())
    (folder / "behaviour.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).parent / sys.argv[1], Path(scratch))
