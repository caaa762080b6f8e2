import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parent.parent / "docs/tutorials").glob("*.md"))


def at_a_small_budget(code):
    code = re.sub(r"(?<=frames[ =])[\d_]+k?", "600", code)
    code = re.sub(r"(?m)^(toolkit train .*--out \S+)$", r"\1 --frames 500", code)
    return code.replace("--seeds 1 2 3", "--seeds 1").replace("--trials 8", "--trials 2")


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_every_block_runs(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = re.findall(r'```(sh|python)(?: title="(.+?)")?\n(.*?)```', page.read_text(), re.DOTALL)
    assert blocks
    for language, file, code in blocks:
        if file:  # the job has to last until it is stopped
            (tmp_path / file).write_text(code.replace("100k", "4k"))
            continue
        command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*command, at_a_small_budget(code)],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, f"{code}\n{done.stderr}"
