"""The flags of every command that opens a stored policy."""

from typing import Literal

from toolkit.cli.arguments import run_settings
from toolkit.config.fields import Setting

OPENING = [
    Setting("checkpoint", Literal["last", "best"], "last", "Which of a folder's checkpoints to use."),
    Setting("trust_code", bool, False, "Import the code that the run names."),
    *run_settings("network", "encoder"),
]
SAMPLE = Setting("sample", bool, False, "Sample actions, as a game with hidden information does by default.")
