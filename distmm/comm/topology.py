"""Which ranks might share memory."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from distmm.comm.faults import MAX_RANKS
from distmm.comm.memory import HostMemory
from distmm.splits import ceil_div

Nodes = tuple[tuple[int, ...], ...]


def node_name() -> str:
    """Containers on one host may share its name, but not its /dev/shm or its processes."""
    if name := os.environ.get("DISTMM_NODE"):
        return name
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with suppress(OSError):
        parts.append(str(HostMemory.directory.stat().st_dev))
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def nodes_of(names: Sequence[str]) -> Nodes:
    """The ranks of each name, in the order of their lowest. A node too large counts as several."""
    by_name: dict[str, list[int]] = {}
    for rank, name in enumerate(names):
        by_name.setdefault(name, []).append(rank)
    nodes = []
    for ranks in by_name.values():
        size = ceil_div(len(ranks), ceil_div(len(ranks), MAX_RANKS))
        nodes += [tuple(ranks[first : first + size]) for first in range(0, len(ranks), size)]
    return tuple(sorted(nodes))


def node_of(nodes: Nodes, rank: int) -> tuple[int, ...]:
    """The ranks that share a node with this one, itself included."""
    return next(node for node in nodes if rank in node)
