"""The shape of the work that one block does at a time."""

import math
from functools import cache
from typing import NamedTuple

from distmm.splits import ceil_div

ROW_STEP = 8
_WARP_LINES = 16


class Tile(NamedTuple):
    rows: int
    cols: int
    cluster: int
    # Blocks that share one tile's K. The launch sets it, so it makes no other kernel.
    splits: int = 1
    # If not zero, the kernel computes the product's transpose, and shares M out between at least so
    # many tiles, in steps of `ROW_STEP`. One kernel serves any number.
    down: int = 0
    # How many such tiles, down M and across N, make a cluster that shares their operands. These
    # are powers of two, and the first is at most 2. The launch sets them too.
    sharing: tuple[int, int] = (1, 1)
    # So many of such a tile's columns are left out, which makes more tiles. It is a multiple of
    # `ROW_STEP` below 64, and the launch sets it as well.
    cut: int = 0
    # A weight with N contiguous comes in whole panels, which a cut would only misalign. It gets
    # this tile of the same kernel instead.
    uncut: "Tile | None" = None

    @property
    def name(self) -> str:
        """Of its kernel."""
        return f"{self.rows}x{self.cols}x{self.cluster}" + "-trimmed" * bool(self.down)

    @property
    @cache  # noqa: B019 (there are few tiles)
    def compiled(self) -> "Tile":
        """Without what a launch sets, so that tiles which share a kernel are equal."""
        return Tile(self.rows, self.cols, self.cluster, 1, min(self.down, 1))

    @property
    def width(self) -> int:
        return self.cols - self.cut

    def blocks_on(self, sms: int) -> int:
        """The largest grid of whole clusters."""
        return sms - sms % (self.cluster * self.launch_cluster)

    @property
    def launch_cluster(self) -> int:
        """The blocks of a cluster that the launch makes."""
        return self.splits * math.prod(self.sharing)

    def dividing(self, m: int, n: int) -> "Tile":
        """With no more `sharing` than divides that product's tiles."""
        down, across = map(math.gcd, self.sharing, self.grid(m, n))
        return self._replace(sharing=(down, across))

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Units down and across. A unit is one tile for each block of a cluster."""
        if self.down:
            down = min(max(self.down, ceil_div(m, self.rows)), ceil_div(m, ROW_STEP))
            return down, ceil_div(n, self.width)
        return ceil_div(m, self.rows * self.cluster), ceil_div(n, self.cols)

    def height(self, m: int) -> int:
        """Of the highest of a product's tiles."""
        return ROW_STEP * ceil_div(m, ROW_STEP * self.grid(m, 1)[0]) if self.down else self.rows

    def bands(self, gated: bool) -> int:
        """How many times 16 columns of a trimmed tile each warp holds: both halves, if gated."""
        return 2 if self.cols > 192 or gated else 1

    def warps(self, gated: bool) -> int:
        """That multiply."""
        return (self.cols // self.bands(gated) if self.down else self.rows) // _WARP_LINES

    def units(self, batch: int, m: int, n: int) -> int:
        down, across = self.grid(m, n)
        return batch * down * across

    @cache  # noqa: B019
    def band(self, sms: int) -> int:
        """How many units down make one wave of them about square, as a power of two."""
        side = math.sqrt(sms * self.rows * self.cols)
        return 1 << max(0, round(math.log2(side / (self.rows * self.cluster * self.sharing[0]))))
