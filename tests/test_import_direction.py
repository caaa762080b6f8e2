import pytest

from tests.import_direction import circles, violations


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("toolkit/run/a.py", "from toolkit.envs.batch import EnvBatch", True),
        ("toolkit/envs/a.py", "from toolkit.run import Run", False),
        ("toolkit/envs/a.py", "import toolkit.models", False),
        ("recipes/a.py", "from toolkit.recipes import ppo", False),
        ("recipes/a.py", "from toolkit.store.folder import RunFolder", False),
    ],
)
def test_the_check_tells_directions_apart(tmp_path, file, line, allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(line)
    assert (not list(violations(tmp_path))) == allowed


def test_a_circle_is_found(tmp_path):
    (tmp_path / "toolkit").mkdir()
    for name, other in ("ab", "ba"):
        (tmp_path / f"toolkit/{name}.py").write_text(f"from toolkit.{other} import thing")
    [found] = circles(tmp_path)
    assert "toolkit.a, toolkit.b" in found
