"""A rank's workspace: flags, two buffers of slots that calls use in turn, and two of packets."""

from dataclasses import dataclass, field
from operator import ge
from typing import Generic, NamedTuple, TypeVar

from distmm.splits import round_up

View = TypeVar("View")

_ALIGNMENT = 1024
_LEAST_PACKET_BYTES, _MOST_PACKET_BYTES = 256 << 10, 16 << 20


class Need(NamedTuple):
    """What a call takes of the workspace, or what a workspace offers."""

    flag_bytes: int = 0
    buffer_bytes: int = 0
    packet_bytes: int = 0  # of each buffer; see csrc/comm/packets.cuh

    def total(self, granule: int) -> int:
        nbytes = round_up(self.flag_bytes, _ALIGNMENT) + 2 * round_up(self.buffer_bytes, _ALIGNMENT)
        return round_up(nbytes + 2 * self.packet_bytes, granule)

    @property
    def packets_offset(self) -> int:
        """Of a workspace's capacity."""
        return self.flag_bytes + 2 * self.buffer_bytes

    def covers(self, other: "Need") -> bool:
        return all(map(ge, self, other))

    def joined(self, other: "Need", granule: int, limit: int | None) -> "Need | None":
        """What covers both, if that is within the limit."""
        both = Need(*map(max, self, other))
        return both if limit is None or both.total(granule) <= limit else None


def packet_need(nbytes: int) -> Need:
    """A power of two, so that rising needs grow the workspace seldom."""
    return Need(packet_bytes=max(_LEAST_PACKET_BYTES, 1 << (nbytes - 1).bit_length()))


@dataclass(eq=False)
class Workspace(Generic[View]):
    """The same size and layout on every rank. `views[r]` is rank r's."""

    generation: int = 0
    need: Need = field(default_factory=Need)  # the most that calls have asked
    capacity: Need = field(default_factory=Need)
    nbytes: int = 0
    views: list[View] = field(default_factory=list)
    captured: bool = False  # by a graph, so it lives until the group closes

    def successor(
        self, need: Need, granule: int, limit: int | None, exact: bool = True
    ) -> "Workspace[View]":
        """The layout that serves `need`, and earlier needs too if the limit allows.

        Unless `exact`, it is half as large again as this one, so that rising needs grow it seldom.
        If only its packets lack room, the rest keeps its size instead.
        """
        if not exact and self.capacity.covers(need._replace(packet_bytes=0)):
            spare = min(self.nbytes // 16, _MOST_PACKET_BYTES)
            need, exact = self.capacity._replace(packet_bytes=max(need.packet_bytes, spare)), True
        need = self.need.joined(need, granule, limit) or need
        ahead = 0 if exact else min(self.nbytes * 3 // 2, limit or self.nbytes * 2)
        nbytes = max(need.total(granule), ahead // granule * granule)
        # What is spare goes mostly to the slots, and a little to the flags.
        spare = (nbytes - need.total(1)) // _ALIGNMENT
        flag_bytes = round_up(need.flag_bytes, _ALIGNMENT) + spare // 16 * _ALIGNMENT
        slots = nbytes - flag_bytes - 2 * need.packet_bytes
        capacity = Need(flag_bytes, slots // (2 * _ALIGNMENT) * _ALIGNMENT, need.packet_bytes)
        return Workspace(self.generation + 1, need, capacity, nbytes)
