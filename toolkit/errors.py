"""What the toolkit tells its user: errors and one-line notices."""

import difflib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix."""


class WorkerFailed(RuntimeError):
    """An env or a child process raised, died or hung."""

    @classmethod
    def hung(cls, name: str, timeout: float) -> "WorkerFailed":
        return cls(
            f"{name} has hung: no env step in {timeout:g} s. If the env is only slow, raise --env-timeout."
        )


class CannotWrite(OSError):
    """The message names the file and the cause."""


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
    with suppress(OSError):  # the terminal has closed, and the run still has to be saved
        tqdm.write(message.encode(errors="backslashreplace").decode(), file=sys.stderr)


def keep_output_for_results() -> None:
    """For a command's own process: what native code and child processes print goes to standard error."""
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        sys.stdout.flush()
        results = os.dup(1)
        os.dup2(2, 1)
        sys.stdout = open(results, "w", 1, sys.stdout.encoding, "backslashreplace")  # noqa: SIM115


@contextmanager
def exit_status() -> Iterator[None]:
    """Turn exceptions into the exit statuses that every command shares."""
    try:
        yield
    except InputError as error:
        notice(f"error: {error}")
        sys.exit(2)
    except CannotWrite as error:
        notice(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
