"""Why a function stays eager."""

import re


class NotTraced(Exception):
    """Its message follows the word "because"."""


def keeps_changing(name: str) -> str:
    if group := re.search(r"param_groups\.\d+\.(\w+)", name):
        return f"the optimiser's {group[1]} changes. Only a learning rate may, and only between updates"
    name = re.sub(r"^_step\.", "self.", name).removeprefix("function.")
    return (
        f"{name} changes, and a graph would freeze it. A local variable compiles, and so does a tensor that "
        "is changed in place"
    )


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
