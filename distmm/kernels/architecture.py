"""What an architecture tells the fused kernels: its mainloop, and the tiles that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from distmm.jit import versions
from distmm.kernels.call import MatmulCall, dtype_name
from distmm.kernels.tile import Tile


class Architecture(ABC):
    name: str  # begins the names of its kernel classes
    arch: str
    header: str  # of its mainloop
    dtypes: Sequence[torch.dtype]
    largest_bytes: int  # of a tile that a writer holds
    sends_packets = False  # whether its small collectives take the low-latency protocol

    @abstractmethod
    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        """The C++ type."""

    @abstractmethod
    def tiles(self, dtype: torch.dtype, use: str) -> Sequence[Tile]:
        """All that `choose` may return for an operation of that name, or for a user's "writer"."""

    @abstractmethod
    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int) -> Tile:
        """The tile for a writer that holds one in that dtype."""

    @abstractmethod
    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        """No tile of the call can take fewer."""

    def for_call(self, call: MatmulCall) -> "Architecture":
        """What to build that call's kernel with."""
        return self

    def declines(self, call: MatmulCall) -> str | None:
        if call.dtype not in self.dtypes:
            *others, last, given = map(dtype_name, (*self.dtypes, call.dtype))
            return f"it multiplies {', '.join(others)} and {last}, not {given}"
        return versions.cannot_build()
