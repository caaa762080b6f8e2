"""The version of a piece of a user's code. It is read, and not run."""

import ast
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from toolkit.config.user_code import is_our_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
WHOLE_FILE = "<module>"


def version_of(
    source: bytes, entries: Iterable[str], folders: Sequence[Path] = (), seen: Collection[Path] = ()
) -> str:
    """A digest of the `entries` and of all that they use, in the file and in its imports from `folders`.

    An entry is a name, or a lambda's line. Comments, docstrings, layout and all other code do not count.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return digest(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    wanted, statements = set(entries), list(_top_level(tree))
    used = [node for node in ast.walk(tree) if _entry_name(node) in wanted]
    names = wanted | _read(used)
    while more := [own for own in statements if own not in used and _bound(own) & names]:
        used += more
        names |= _read(more)
    parts = list(map(ast.unparse, used))
    for file, name in _imported(used, folders):
        if file not in seen:
            parts.append(version_of(file.read_bytes(), [name], [file.parent, *folders[1:]], [*seen, file]))
    return digest("\n".join(sorted(parts)).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _imported(nodes: Iterable[ast.AST], folders: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Each file with what is taken from it. The first of the `folders` is that of the importing file."""
    for node in (own for outer in nodes for own in ast.walk(outer)):
        if not (isinstance(node, ast.Import | ast.ImportFrom) and folders):
            continue
        level, parent = getattr(node, "level", 0), (getattr(node, "module", None) or "").split(".")
        roots = [folders[0].joinpath(*[".."] * (level - 1))] if level else folders
        for alias in node.names:
            places = [(root.joinpath(*parent, *alias.name.split(".")), WHOLE_FILE) for root in roots]
            places += [(root.joinpath(*parent), alias.name) for root in roots if type(node) is ast.ImportFrom]
            files = ((own, name) for at, name in places for own in (Path(f"{at}.py"), at / "__init__.py"))
            found = next(((file, name) for file, name in files if file.is_file()), None)
            if found and not is_our_file(found[0]):
                yield found[0].resolve(), found[1]


def _entry_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Lambda):
        return str(node.lineno)
    return node.name if isinstance(node, _DEFINITIONS) else WHOLE_FILE if type(node) is ast.Module else None


def _top_level(tree: ast.Module) -> Iterator[ast.AST]:
    """With a statement for each imported name, so that another name on its line changes nothing."""
    for node in tree.body:
        if isinstance(node, ast.If) and "__name__" in _read([node.test]):
            yield from node.body
        elif isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        else:
            yield node


def _read(nodes: Iterable[ast.AST]) -> set[str]:
    """Less the arguments and variables of each function, which may be named like something outside it."""
    names = set()
    for node in nodes:
        inner = {node.id} if isinstance(node, ast.Name) else _read(ast.iter_child_nodes(node))
        if isinstance(node, ast.FunctionDef) and not any(type(own) is ast.Global for own in ast.walk(node)):
            inner -= {own.arg for own in node.args.args} | set().union(*map(_assigned, node.body))
            inner |= _read([node.args])
        names |= inner
    return names


def _assigned(statement: ast.stmt) -> set[str]:
    return {own.id for own in getattr(statement, "targets", ()) if isinstance(own, ast.Name)}


def _bound(node: ast.AST) -> set[str]:
    """The names that a statement defines, or of which it sets a part."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return _read([node])
    return set().union(*map(_bound, ast.iter_child_nodes(node)))
