"""`toolkit import`."""

from collections.abc import Sequence

import toolkit
from toolkit.cli.arguments import parse_command
from toolkit.config.fields import Setting
from toolkit.errors import InputError


def import_command(arguments: Sequence[str]) -> None:
    file, given = parse_command(
        "import", "FILE", [Setting("out", str, None, "The new run folder.")], arguments
    )
    if "out" not in given:
        raise InputError("Name the new run folder with --out.")
    print(f"Run: {toolkit.import_checkpoint(file, given['out'])}")
