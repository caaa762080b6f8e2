"""Runs a function on several real ranks."""

import torch

from toolkit.parallel.group import Group


def on_ranks(size, function):
    """What `function(ranks)` returns on each rank."""

    def run(_):
        group = Group(size, timeout=120)
        try:
            group.join(run, None, torch.device("cpu"))
            return group.ranks.gather(function(group.ranks))
        finally:
            group.close()

    return run(None)
