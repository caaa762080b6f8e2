"""Drawing text that matplotlib's own font may not have."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from toolkit.errors import notice


@contextmanager
def one_notice_for_missing_letters() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if any("missing from" in str(warning.message) for warning in caught):
        notice("warning: the font lacks some letters of a name, so the figure shows boxes for them.")
