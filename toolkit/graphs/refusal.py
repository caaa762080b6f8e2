"""Why a function stays eager."""


class NotTraced(Exception):
    """Its message follows the word "because"."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
