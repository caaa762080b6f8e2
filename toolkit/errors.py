"""What the toolkit tells its user: errors and one-line notices."""

import difflib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs the '{extra}' extra. In the toolkit's folder, run: pip install \".[{extra}]\""
    )


def require_extra(what: str, extra: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise missing_extra(what, extra)


def notice(message: str) -> None:
    """Print a line to standard error without tearing the progress bar."""
    tqdm.write(message, file=sys.stderr)


@contextmanager
def exit_status() -> Iterator[None]:
    """Turn exceptions into the exit statuses that every command shares."""
    try:
        yield
    except InputError as error:
        notice(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
