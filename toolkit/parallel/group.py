"""Starting or joining the ranks of a run."""

import datetime
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import psutil
import torch
from torch import distributed

from toolkit.errors import InputError
from toolkit.parallel import forkserver
from toolkit.parallel.processes import Children, Link
from toolkit.parallel.ranks import Ranks

_PATIENCE = 7 * 24 * 3600
# Objects go over gloo on GPUs too, because it raises when a peer has gone, where NCCL waits.
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
# Set in a process that rank 0 started: its place, the file where the ranks meet, and its line to rank 0.
_membership: tuple[Ranks, str, Link] | None = None


class Group:
    """Rank 0 starts the others, and each runs `train(config)`. Under torchrun they run already."""

    def __init__(self, size: int, timeout: float) -> None:
        self._timeout = timeout
        self._under_torchrun = _membership is None and "TORCHELASTIC_RUN_ID" in os.environ
        self.is_started_by_rank_0 = _membership is not None
        self._others: Children | None = None
        self._cleanup = ExitStack()
        self.is_broken = False  # set it if other ranks may be waiting for this one
        self.ranks = _membership[0] if _membership else Ranks(0, size)
        self._local_rank = self.ranks.rank
        if self._under_torchrun:
            self.ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
            self._local_rank = int(os.environ["LOCAL_RANK"])
        elif self.ranks.rank == 0 and size > 1:
            forkserver.start()

    def own_device(self, first: torch.device, asked: str) -> torch.device:
        """One GPU for each rank, counting from `first`. With too few, `auto` means the CPU for all."""
        if first.type != "cuda":
            return first
        needed = int(os.environ["LOCAL_WORLD_SIZE"]) if self._under_torchrun else self.ranks.size
        if first.index + needed <= torch.cuda.device_count():
            return torch.device("cuda", first.index + self._local_rank)
        if asked == "auto":
            return torch.device("cpu")
        raise InputError(
            f"{needed} ranks need a GPU each, from {first} on. Lower --ranks, or use --device cpu."
        )

    def join(self, train: Callable[[Any], Any] | None, config: Any, device: torch.device) -> None:
        if self.ranks.size == 1:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        address = "env://"
        if not self._under_torchrun:
            if _membership:
                _, address, link = _membership
                link.send("ready")  # until now rank 0 watches for errors; from here it only waits
            else:
                address = self._start_others(train, config)
            if "GLOO_SOCKET_IFNAME" not in os.environ:  # ranks on one machine need no open port
                os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
                self._cleanup.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        elif int(os.environ["LOCAL_WORLD_SIZE"]) < self.ranks.size and (
            interface := interface_to(os.environ["MASTER_ADDR"])
        ):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._cleanup.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps it for good
        distributed.init_process_group(
            _BACKENDS[device.type],
            address,
            # Rank 0 also evaluates and saves, however long that takes. It alone decides that one has hung.
            datetime.timedelta(seconds=min(self._timeout, 1e8) + (_PATIENCE if self.ranks.rank else 30)),
            self.ranks.size,
            self.ranks.rank,
        )
        self._cleanup.callback(self._leave, device)

    def raise_failure(self) -> None:
        """A broken collective says only that a peer has gone. Raise that peer's own error, if it has one."""
        if self._others is not None:
            self._others.raise_failure(patience=2.0)

    def close(self) -> None:
        self._cleanup.close()

    def _leave(self, device: torch.device) -> None:
        # NCCL's orderly shutdown would wait for ranks that are waiting in a collective.
        abort = getattr(distributed.distributed_c10d, "_abort_process_group", None)
        if abort and self.is_broken and device.type == "cuda":
            abort()
        else:
            distributed.destroy_process_group()

    def _start_others(self, train: Callable[[Any], Any] | None, config: Any) -> str:
        if train is None:
            raise TypeError("Several ranks need the function to run: Run(config, train).")
        address = f"file://{self._cleanup.enter_context(tempfile.TemporaryDirectory())}/ranks"
        others = self._others = Children(self.ranks.size - 1, self._timeout, role="Rank", first=1)
        self._cleanup.callback(others.close)
        job = cloudpickle.dumps((train, config))
        others.start(
            _run_rank, [(job, Ranks(rank, self.ranks.size), address) for rank in range(1, self.ranks.size)]
        )
        waiting = self.ranks.size - 1
        while waiting:
            waiting -= len(others.receive())
        return address


def interface_to(master: str) -> str | None:
    """The network interface on which other nodes reach this one.

    gloo would take the address of the host's name, which Debian and others make 127.0.1.1.
    """
    addresses = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # this only looks up the route
        own = probe.getsockname()[0]
        if not own.startswith("127.") or master == "localhost" or master.startswith("127."):
            return addresses.get(own)
        # This is the first node, and its own name is loopback here.
        outside = [name for address, name in addresses.items() if not address.startswith("127.")]
        return next((name for name in outside if psutil.net_if_stats()[name].isup), None)
    return None


def _run_rank(link: Link, job: bytes, ranks: Ranks, address: str) -> None:
    global _membership
    _membership = (ranks, address, link)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 saves first, and then ends the others
    train, config = cloudpickle.loads(job)
    train(config)
