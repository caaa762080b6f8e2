"""A recipe as a command."""

import os
import sys
from collections.abc import Callable, Sequence

from toolkit.config.flags import ConfigT, parse_flags
from toolkit.errors import exit_status, keep_output_for_results
from toolkit.run.result import Result


def main(
    config_class: type[ConfigT],
    train: Callable[[ConfigT], Result],
    arguments: Sequence[str] | None = None,
    program: str | None = None,
) -> None:
    """Parse the flags, train, and print the result. Exits with the toolkit's statuses."""
    if arguments is None:
        keep_output_for_results()
    with exit_status():
        arguments = sys.argv[1:] if arguments is None else arguments
        report(train(parse_flags(config_class, arguments, program or os.path.basename(sys.argv[0]))))


def report(result: Result) -> None:
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every rank gets here
        print(result)
