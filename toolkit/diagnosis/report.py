"""From a run folder to its findings. No checkpoint is opened, and no code is imported."""

import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.diagnosis.findings import CHECKS, ends_episodes_on_purpose, haste_to_end
from toolkit.diagnosis.history import History
from toolkit.errors import InputError, printable
from toolkit.store.folder import RunFolder


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found, as plain data. `toolkit diagnose --json` prints these fields.

    Attributes:
        findings: The likeliest cause first. Each has a `name`, its `evidence`, `advice`, and in `settings`
            any values that the advice names.
        notes: A failure, and what could not be judged.
    """

    findings: list[dict[str, Any]]
    notes: list[str]

    def __str__(self) -> str:
        parts = [
            f"{own['name']}\n{_indented(own['evidence'])}\n{_indented(own['advice'])}"
            for own in self.findings
        ]
        return "\n\n".join([*parts, *map(printable, self.notes)]) or "Nothing was found."


def diagnose(run: str | Path) -> Diagnosis:
    """Say why a run may not be learning, from its own metrics. It may still be going."""
    folder = RunFolder(run)
    if not (summary := folder.read_summary()):
        has_runs = any(folder.path.glob("*/summary.json")) or any(folder.path.glob("*/*/summary.json"))
        hint = "Name one of the runs inside it." if has_runs else "Name a folder that `toolkit train` made."
        raise InputError(f"{run} is not a run folder, or its summary.json is damaged. {hint}")
    history = History(folder, summary)
    notes = [f"The run failed with {summary['error']}"] if summary.get("error") else []
    if history.is_too_short:
        return Diagnosis([], [*notes, "The run has too few rows of metrics to judge."])
    findings = []
    for check in CHECKS:
        if found := check(history):
            findings.append({"name": check.__name__, **found._asdict()})
    if not history.random:
        notes.append("The run has no score for random actions, so its start stands in.")
    if (haste := haste_to_end(history)) and not ends_episodes_on_purpose(history):
        notes.append(f"{haste.evidence} That is right if the end is the goal. {haste.advice}")
    return Diagnosis(findings, notes)


def main_finding(run: Path) -> str | None:
    with suppress(InputError):
        for first in diagnose(run).findings:
            return f"{first['evidence']} {first['advice']}"
    return None


def _indented(text: str) -> str:
    margins = {"initial_indent": "  ", "subsequent_indent": "  "}
    return textwrap.fill(printable(text), 100, break_on_hyphens=False, **margins)  # type: ignore[arg-type]
