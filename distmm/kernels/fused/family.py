"""What an architecture tells the fused kernels: its mainloop, and the tiles that it takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from distmm.jit import nvrtc
from distmm.kernels.call import MatmulCall
from distmm.splits import ceil_div


class Tile(NamedTuple):
    rows: int
    cols: int
    cluster: int
    # Blocks that share one tile's K. The launch sets it, so it makes no other kernel.
    splits: int = 1
    # The stages of K that idle blocks sum for each tile of the last wave. One kernel serves any
    # number but zero.
    head: int = 0

    @property
    def name(self) -> str:
        """Of its kernel."""
        return f"{self.rows}x{self.cols}x{self.cluster}" + "-relay" * bool(self.head)

    def blocks_on(self, sms: int) -> int:
        """The largest grid of whole clusters."""
        return sms - sms % (self.cluster * self.splits)

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Units down and across. A unit is one tile for each block of a cluster."""
        return ceil_div(m, self.rows * self.cluster), ceil_div(n, self.cols)

    def units(self, batch: int, m: int, n: int) -> int:
        return batch * math.prod(self.grid(m, n))

    def band(self, sms: int) -> int:
        """How many units down make one wave of them about square, as a power of two."""
        side = math.sqrt(sms * self.rows * self.cols)
        return 1 << max(0, round(math.log2(side / (self.rows * self.cluster))))


class Architecture(ABC):
    name: str  # begins the names of its kernel classes
    arch: str
    header: str  # of its mainloop
    dtypes: Sequence[torch.dtype]

    @abstractmethod
    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        """The C++ type."""

    @abstractmethod
    def tiles(self, dtype: torch.dtype, sends: bool) -> Sequence[Tile]:
        """All that `choose` may return."""

    @abstractmethod
    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        """The tile for a writer that holds one in that dtype, and that `sends` over a link."""

    def choose_split(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        """As `choose`, for a writer that allows `splits`: some blocks then give it no tile."""
        return self.choose(call, stored, sms, sends)

    def spares_registers(self, tile: Tile) -> bool:
        """Whether its warps have the registers for a gather, an all-reduce or a norm."""
        return True

    def local_tiles(self, dtype: torch.dtype) -> Sequence[Tile]:
        """All that `choose_local` may return."""
        return self.tiles(dtype, False)

    def choose_local(self, call: MatmulCall, sms: int) -> Tile:
        """The tile for the local store, which has no barrier hooks and no peer to agree with."""
        return self.choose(call, call.out_dtype, sms, False)

    @abstractmethod
    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        """No tile of the call can take fewer."""

    def declines(self, call: MatmulCall) -> str | None:
        if call.dtype not in self.dtypes:
            *others, last, given = (
                str(dtype).removeprefix("torch.") for dtype in (*self.dtypes, call.dtype)
            )
            return f"it multiplies {', '.join(others)} and {last}, not {given}"
        return nvrtc.missing()
