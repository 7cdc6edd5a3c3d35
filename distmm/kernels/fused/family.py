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

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Units down and across. A unit is one tile for each block of a cluster."""
        return ceil_div(m, self.rows * self.cluster), ceil_div(n, self.cols)

    def units(self, batch: int, m: int, n: int) -> int:
        return batch * math.prod(self.grid(m, n))

    def band(self, sms: int) -> int:
        """How many units down make one wave of them about square, as a power of two."""
        side = math.sqrt(sms * self.rows * self.cols)
        return 1 << max(0, round(math.log2(side / (self.rows * self.cluster))))


class Family(ABC):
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
