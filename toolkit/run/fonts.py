"""Drawing text that matplotlib's own font may not have."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from toolkit.errors import notice, warn_once


@contextmanager
def one_notice_for_missing_letters(is_redrawn: bool = False) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if any("missing from" in str(warning.message) for warning in caught):
        message = "the font lacks some letters of a name, so the figure shows boxes for them"
        if is_redrawn:
            warn_once(message)
        else:
            notice(f"warning: {message}.")
