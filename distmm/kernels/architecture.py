"""What an architecture tells the fused kernels: its mainloop, and the tiles that it takes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from distmm.jit import versions
from distmm.kernels.call import BlockScales, MatmulCall, dtype_name
from distmm.kernels.tile import Tile


class Traits(NamedTuple):
    """What a mainloop must know of a call beside its dtype and its tile."""

    block_scales: BlockScales | None = None
    gated: bool = False
    ragged: bool = False
    gathered: bool = False


class Architecture(ABC):
    name: str  # begins the names of its kernel classes
    arch: str
    header: str  # of its mainloop
    dtypes: Sequence[torch.dtype]
    largest_bytes: int  # of a tile that a writer holds
    traits = Traits()
    sends_packets = False  # whether its small collectives take the low-latency protocol
    gathers_rows = False  # whether its mainloop takes the loaders of csrc/experts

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
        ragged = call.operation == "grouped_matmul"
        if not (call.block_scales or call.gated or ragged):
            return self
        return with_traits(self, Traits(call.block_scales, call.gated, ragged))

    def tile_shape(self, tile: Tile, splits_k: bool = False) -> str:
        """The C++ type of a tile that isn't trimmed."""
        chosen = splits_k, False, self.traits.ragged, self.traits.gathered
        flags = ", ".join(str(x).lower() for x in chosen)
        return f"TileShape<{tile.rows}, {tile.cols}, {tile.cluster}, {flags}>"

    def declines(self, call: MatmulCall) -> str | None:
        if call.dtype not in self.dtypes:
            *others, last, given = map(dtype_name, (*self.dtypes, call.dtype))
            return f"it multiplies {', '.join(others)} and {last}, not {given}"
        return versions.cannot_build()


@cache
def with_traits(architecture: Architecture, traits: Traits) -> Architecture:
    twin = copy.copy(architecture)
    twin.traits = traits
    return twin
