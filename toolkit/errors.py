"""What the toolkit tells its user: errors and one-line notices."""

import difflib
import functools
import importlib.util
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

TRIAL = "trial"
"""The name of a process that holds one of a sweep's runs."""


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


def require_posix() -> None:
    if sys.platform == "win32":
        raise InputError("The toolkit needs Linux's processes and file locks. On Windows, run it under WSL.")


def printable(text: str) -> str:
    """With line breaks and terminal escapes spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def notice(message: str) -> None:
    """Print some lines to standard error without tearing the progress bar."""
    with suppress(OSError):  # the terminal has closed, and the run still has to be saved
        tqdm.write("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


@functools.cache
def warn_once(message: str) -> None:
    """Once, though every env of every worker comes across it."""
    if not multiprocessing.parent_process() or multiprocessing.current_process().name == TRIAL:
        notice(f"warning: {message}.")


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
