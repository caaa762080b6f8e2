"""Values as people type them on a command line."""

import ast
import json
import re
import tomllib
import warnings
from contextlib import suppress
from typing import Any

from toolkit.errors import InputError

_READERS = (lambda text: tomllib.loads(f"value = {text}")["value"], json.loads, ast.literal_eval)
_BRACKETS = ("(", "[", "{")


def parse_literal(text: str) -> Any:
    """The number, boolean, list, tuple or dict that `text` spells in TOML, JSON or Python; else the text."""
    word = text.strip().replace("\N{MINUS SIGN}", "-")
    if word.lower() in ("true", "false") or word == "None":
        return {"true": True, "false": False}.get(word.lower())
    for read in _READERS:
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            value = read(word)
            is_bare = isinstance(value, tuple) and not word.startswith("(")  # 1,5 may be one number
            if isinstance(value, int | float | str | list | tuple | dict) and not is_bare:
                return value
    return text


def doubt_about(text: str) -> str | None:
    """Why a value that stayed text was probably meant as something else."""
    if re.fullmatch(r"\s*[-+]?\d+(,\s*\d+)+\s*", text):
        return "Write a number with a decimal point and no commas, or a list as [1,2]"
    return (
        "It is not a whole list, tuple or dict; put quotes around any text in it"
        if text.startswith(_BRACKETS)
        else None
    )


def split_values(text: str) -> list[str]:
    """At semicolons if there are any, and otherwise at commas; but not inside brackets or quotes."""
    parts: dict[str, list[int]] = {",": [], ";": []}
    depth = 0
    for token in re.finditer(r""""[^"]*"|'[^']*'|[][(){},;]""", text):
        depth += (token[0] in _BRACKETS) - (token[0] in (")", "]", "}"))
        if token[0] in parts and not depth:
            parts[token[0]].append(token.start())
    cuts = parts[";"] or parts[","]
    pieces = (
        text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)
    )
    return [piece for piece in pieces if piece]


def parse_values(flag: str, text: str) -> list[Any]:
    words = split_values(text)
    for word in words:
        if re.fullmatch(r"0\d+([eE].*)?|[-+]?\d+,\d+", word):
            raise InputError(
                f"{flag}: {text} seems to have a decimal comma, or thousands separators. Commas part the "
                "values, so write each as 0.001 or 10000."
            )
    return [parse_literal(word) for word in words]
