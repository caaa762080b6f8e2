"""The columns of a table that a policy sees. `NAME=WORD` is 1 where the column of words has that one."""

import numpy as np

from toolkit.envs.tasks.columns import Columns, folded, is_date
from toolkit.errors import InputError, warn_once

_MOST_WORDS, _MOST_USUAL_WORDS, _LEAST_IDS = 1_000, 20, 50


def usual_features(file: Columns, free: list[str]) -> list[str]:
    """Numbers that are no ids, and words that repeat."""
    seen = [
        name for name in free if (not _is_id(file, name) if name in file.numeric else _is_kind(file, name))
    ]
    if not (features := spelled_out(file, seen)):
        raise InputError("no column is left for the observations. Name some with --columns observations=A,B.")
    unused = f", and not {', '.join(x for x in free if x not in seen)}" * (len(seen) < len(free))
    warn_once(f"the policy sees {', '.join(features)}{unused}. --columns observations=A,B chooses otherwise")
    return features


def spelled_out(file: Columns, names: list[str]) -> list[str]:
    features = []
    for given in names:
        name, word = _parts(file, given)
        if word is not None or name in file.numeric or file.text(name)[0].replace(".", "").isdigit():
            features.append(name if word is None else f"{name}={word}")
        elif len(words := sorted(set(_words(file, name)))) > _MOST_WORDS or is_date(file.text(name)[0]):
            raise InputError(f"the column {name!r} has dates, or over {_MOST_WORDS:,} words. Leave it out.")
        else:
            features += [f"{name}={own}" for own in words]
    return features


def values_of(file: Columns, features: list[str], prefix: str = "") -> np.ndarray:
    """From the columns whose names have that prefix."""
    columns, words = [], dict[str, set[str]]()
    for name, word in (_parts(file, own) for own in features):
        name = file.find(prefix + name)
        if word is None:
            columns.append(finite(file, [name])[:, 0])
        else:
            columns.append(_words(file, name) == word)
            words.setdefault(name, set()).add(word)
    for name, known in words.items():
        if not prefix and not (is_known := np.isin(_words(file, name), list(known))).all():
            row = int(is_known.argmin())
            raise InputError(
                f"line {file.lines[row]} has the {name} {file.text(name)[row]!r}, and the policy knows only "
                f"{', '.join(sorted(known)[:_MOST_USUAL_WORDS])}."
            )
    return np.stack(columns, 1).astype(float)


def has_next(file: Columns, features: list[str]) -> bool:
    return {f"next_{folded(_parts(file, own)[0])}" for own in features} <= set(map(folded, file.names))


def finite(file: Columns, names: list[str]) -> np.ndarray:
    for row, column in np.argwhere(~np.isfinite(table := file.table(names)))[:1]:
        raise InputError(
            f"line {file.lines[row]}: the column {names[column]!r} is NaN or infinite. Fill it in, or remove "
            "that episode."
        )
    return table


def _parts(file: Columns, feature: str) -> tuple[str, str | None]:
    name, equals, word = feature.partition("=")
    if not equals or folded(feature) in map(folded, file.names):
        return file.find(feature), None
    return file.find(name), folded(word)


def _words(file: Columns, name: str) -> np.ndarray:
    different, places = np.unique(file.text(name), return_inverse=True)
    return np.array(list(map(folded, different)))[places]


def _is_kind(file: Columns, name: str) -> bool:
    count = len(set(_words(file, name)))
    return 1 < count <= min(_MOST_USUAL_WORDS, len(file.lines) // 10) and not is_date(file.text(name)[0])


def _is_id(file: Columns, name: str) -> bool:
    """A whole number that counts the rows tells nothing of those to come."""
    cells = file.text(name)
    if len(cells) < _LEAST_IDS or not all(cell.removesuffix(".0").isdigit() for cell in cells):
        return False
    values = np.array(cells, float)
    is_in_order = abs(np.sign(np.diff(values)).mean()) == 1
    return len(set(cells)) == len(cells) and bool(is_in_order or np.ptp(values) < 2 * len(cells))
