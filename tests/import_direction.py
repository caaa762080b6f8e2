"""Checks that imports point down the layers and form no circle, and that recipes use only public names."""

import ast
import graphlib
import sys
from pathlib import Path

# A module may import from its own package and from the rows below it.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["experiments"],
    ["recipes"],
    ["run"],
    ["collect", "learn"],
    ["logs"],
    ["diagnosis", "envs", "models"],
    ["graphs", "parallel", "store"],
    ["config", "spaces"],
    ["files", "memory_limit"],
    ["errors"],
]
HEIGHT = {name: -row for row, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)


def public_names(root, module):
    init = root.joinpath(*module.split("."), "__init__.py")
    body = ast.parse(init.read_text()).body if init.exists() else []
    lists = [n.value for n in body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "__all__"]
    return ast.literal_eval(lists[0]) if lists else []


def violations(root):
    for path in sorted([*root.glob("toolkit/**/*.py"), *root.glob("recipes/*.py")]):
        parts = path.relative_to(root).with_suffix("").parts
        own = "recipes" if parts[0] == "recipes" else parts[1]
        for module, name in imports(path):
            if module.split(".")[0] != "toolkit":
                continue
            target = [*module.split("."), name][1]
            if own == "recipes":
                if name not in public_names(root, module):
                    yield f"{path}: {module}.{name} is not public"
            elif target != own and HEIGHT.get(target, HEIGHT["run"]) >= HEIGHT[own]:
                yield f"{path}: {own} may not import {target}"


def circles(root):
    graph = {}
    for path in root.glob("toolkit/**/*.py"):
        if path.stem != "__init__":  # a package's own imports only gather its public names
            graph[".".join(path.relative_to(root).with_suffix("").parts)] = {
                module for module, _ in imports(path)
            }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"These import each other: {', '.join(error.args[1])}"


if __name__ == "__main__":
    project = Path(__file__).parent.parent
    sys.exit("\n".join([*violations(project), *circles(project)]) or None)
