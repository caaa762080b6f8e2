"""Reading TOML, and settings' values in the forms that it can hold."""

import datetime
import os
import re
import tomllib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from toolkit.errors import InputError
from toolkit.files import user_path

MAX_CONFIG_BYTES = 1 << 20
# TOML has no null and no objects. These strings stand for them inside `env_kwargs` and `env`.
_NONE = "<none>"
_OBJECT = "<python object"
_CLOCKS = (datetime.date, datetime.time, datetime.datetime)
# TOML or a checkpoint lacks these types too. Each is stored as a table with that one key.
_TAGS: dict[str, Callable[[Any], Any]] = {
    "<tuple>": lambda items: tuple(from_stored(items)),
    "<pairs>": lambda pairs: dict(from_stored(pairs)),
    "<path>": lambda text: Path(from_stored(text)),
    "<date>": datetime.date.fromisoformat,
    "<time>": datetime.time.fromisoformat,
    "<datetime>": datetime.datetime.fromisoformat,
    "<text>": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
}


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with open(user_path(path), "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is larger than the 1 MiB that a config file may be.")
        return from_stored(tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = f": {content.splitlines()[int(number[1]) - 1].decode()[:80]!r}" if number else ""
        raise InputError(
            f'{path} is not valid TOML: {error}{line}. Write lines such as lr = 0.001, env = "CartPole-v1" '
            "and normalize = false, with # before a title."
        ) from None


def simplified(value: Any) -> Any:
    """`value` as lists, dicts, numbers and text, to show or to compare. A tuple becomes a list."""
    if value is None:
        return _NONE
    if isinstance(value, Mapping):
        return {str(key): simplified(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [simplified(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in _CLOCKS:
        return value.isoformat()
    if getattr(value, "shape", None) == () and not isinstance(value, type):
        return value.item()
    if type(value) in (bool, int, float, str):
        return value
    return f"{_OBJECT} {getattr(value, '__name__', type(value).__name__)}>"


def to_stored(value: Any) -> Any:
    """`value` in a form that TOML holds, and that `from_stored` turns back into an equal value."""
    kind = type(value)
    if kind is str and (value == _NONE or re.search("[\ud800-\udfff]", value)):
        return {"<text>": value.encode(errors="surrogatepass").hex()}
    if kind in (list, tuple):
        return [to_stored(item) for item in value] if kind is list else {"<tuple>": to_stored(list(value))}
    if kind in (dict, OrderedDict):
        if all(type(key) is str and key not in _TAGS and to_stored(key) == key for key in value):
            return {key: to_stored(item) for key, item in value.items()}
        return {"<pairs>": [to_stored(list(pair)) for pair in value.items()]}
    if kind in _CLOCKS:
        return {f"<{kind.__name__}>": value.isoformat()}
    if isinstance(value, Path):
        return {"<path>": to_stored(str(value))}
    if isinstance(value, Mapping | list | tuple):  # such as a named tuple, which would come back as less
        return f"{_OBJECT} {kind.__name__}>"
    is_scalar = getattr(value, "shape", None) == () and not isinstance(value, type)
    return to_stored(value.item()) if is_scalar else simplified(value)


def is_same(one: Any, other: Any) -> bool:
    """Whether two stored values are equal. A list equals a tuple, because a user's TOML has only lists."""
    one, other = (simplified(from_stored(value)) for value in (one, other))
    return one == other or repr(one) == repr(other)  # NaN is not equal to itself


def from_stored(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1 and (tag := next(iter(value))) in _TAGS:
        return _TAGS[tag](value[tag])
    if isinstance(value, dict):
        return {key: from_stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_stored(item) for item in value]
    return None if isinstance(value, str) and value == _NONE else value


def is_placeholder(value: Any) -> bool:
    """Whether a stored value only marks the place of a Python object that could not be stored."""
    return isinstance(value, str) and value.startswith(_OBJECT)


def layered(beneath: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins. Its tables of arguments add to those beneath, unless they are empty."""
    tables = {
        key: beneath.get(key, {}) | value for key, value in above.items() if value and isinstance(value, dict)
    }
    return {**beneath, **above, **tables}
