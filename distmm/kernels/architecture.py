"""What an architecture tells the fused kernels: its mainloop, and the tiles that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from distmm.jit import nvrtc
from distmm.kernels.call import MatmulCall, dtype_name
from distmm.kernels.tile import Tile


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
            *others, last, given = map(dtype_name, (*self.dtypes, call.dtype))
            return f"it multiplies {', '.join(others)} and {last}, not {given}"
        return nvrtc.missing()
