import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import summary

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(tmp_path, source):
    project, target = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, project)
        [package] = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", *command.split(), cwd=project)
        package = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, package)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    found = run(sys.executable, "-c", "import toolkit.recipes as r; print(r.__file__)", **options)
    assert found.startswith(str(target))
    run(target / "bin/toolkit", "train", "ppo", "--frames", 512, "--out", "run", **options)
    assert summary(tmp_path / "run")["frames"] == 512
