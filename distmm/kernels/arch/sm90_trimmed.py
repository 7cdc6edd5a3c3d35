"""The trimmed tiles of csrc/gemm/trimmed_sm90.cuh, and how they can cover a product."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

from distmm.kernels.arch.sm90_tiles import Work
from distmm.kernels.tensors import PANEL_SIDE
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.splits import ceil_div, round_up

# Each kernel serves the eight heights up to its `rows`.
TILES = tuple(
    Tile(rows, cols, 1, down=1)
    for cols, heights in (
        (256, (192, 128)),
        (192, (192, 128)),
        (128, (256, 192, 128, 64)),
        (64, (192, 128, 64)),
    )
    for rows in heights
)
HEIGHTS = 8
SHARINGS = ((1, 1), (2, 1), (1, 4), (2, 2), (2, 4))
# How many numbers of waves are tried for each kernel, from its fewest on.
_WAVES = 3


@cache
def offered(use: str, gated: bool = False) -> tuple[Tile, ...]:
    found = TILES if use in ("matmul", "all_gather_matmul") else ()
    if use == "all_gather_matmul":  # which needs the registers of every warp, and many rows
        found = tuple(x for x in found if x.cols != 192 and x.rows > 64 and x[:2] != (192, 256))
    # A thread holds both halves of a gated tile, each 64 columns for its warpgroup.
    return tuple(x for x in found if not gated or (x.cols % 128 == 0 and x.rows <= 192))


def candidates(work: Work, cluster_limit: int, kernels: Sequence[Tile] = TILES) -> Iterator[Tile]:
    batch, m, n, *_, sms = work
    for tile in kernels:
        rows, cols = tile[:2]
        across, downs = ceil_div(n, cols), _downs(tile, m)
        fewest, most = downs.start, downs.stop - 1
        for high, wide in SHARINGS:
            blocks = blocks_on(sms, high * wide)
            if high * wide > min(cluster_limit, blocks) or across % wide:
                continue
            least = ceil_div(fewest, high)
            waves = ceil_div(least * high * across * batch, blocks)
            filling = ((waves + more) * blocks // (across * batch) for more in range(_WAVES))
            for down in sorted({least, *(min(most, x) // high for x in filling)}):
                if fewest <= down * high <= most:
                    yield Tile(rows, cols, 1, 1, down * high, (high, wide))


def blocks_on(sms: int, cluster: int) -> int:
    """How many run at once. An H100's groups of SMs hold 120 blocks in clusters of 4 or 8."""
    return sms - sms % cluster if cluster <= 2 else sms * 10 // 11 // cluster * cluster


def mean_rows(tile: Tile, m: int, waves: int = 1) -> float:
    """That the busiest block multiplies for a tile. Trimmed tiles have two heights."""
    if not tile.down:
        return tile.rows
    steps, down = ceil_div(m, ROW_STEP), tile.grid(m, 1)[0]
    # The more waves, the nearer that block comes to their mean.
    mean = steps / down + (ceil_div(steps, down) - steps / down) / waves
    return ROW_STEP * max(mean, tile.rows // ROW_STEP - HEIGHTS + 1)


def cut_to_fit(work: Work, cluster_limit: int) -> Iterator[Tile]:
    """Tiles that are cut narrow, so as to fill one wave or two."""
    batch, m, n, *_, sms = work
    for tile, (high, wide) in product(TILES, SHARINGS):
        blocks, downs = blocks_on(sms, high * wide), _downs(tile, m)
        if high * wide > cluster_limit:
            continue
        for down, waves in product(downs[-downs.start % high :: high][:_WAVES], (1, 2)):
            if across := waves * blocks // (batch * down * wide) * wide:
                cut = tile.cols - round_up(ceil_div(n, across), ROW_STEP)
                if 0 < cut < PANEL_SIDE and ceil_div(n, tile.cols - cut) % wide == 0:
                    yield Tile(tile.rows, tile.cols, 1, 1, down, (high, wide), cut)


def _downs(tile: Tile, m: int) -> range:
    """Into how many tiles that kernel cuts M. For more, a lower kernel serves."""
    steps, too_low = ceil_div(m, ROW_STEP), tile.rows // ROW_STEP - HEIGHTS
    return range(ceil_div(m, tile.rows), 1 + ((steps - 1) // too_low if too_low else steps))
