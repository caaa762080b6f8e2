import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

from toolkit.cli import main
from toolkit.run.curves import draw_curves

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Ray asks for cloud metadata as it starts, so its tests run again in a network of loopback alone."""
    if not pyfuncitem.get_closest_marker("ray") or os.environ.get("TEST_IS_ISOLATED"):
        return None
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here; it needs unshare and ip")
    inherited = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS" and not k.startswith("PYTEST_")}
    subprocess.run(
        [*ISOLATED, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=inherited | {"TEST_IS_ISOLATED": "1"},
        check=True,
        timeout=900,
    )
    return True


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_curves():
    """Drawing takes longer than most of the runs here. A test that needs it asks for `curves`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toolkit.run.writer.draw_curves", lambda *_: None)
        yield


@pytest.fixture
def curves(monkeypatch):
    monkeypatch.setattr("toolkit.run.writer.draw_curves", draw_curves)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the `toolkit` command in this process, in an empty folder. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        capsys.readouterr()
        try:
            main([*line.split(), *map(str, more)])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
