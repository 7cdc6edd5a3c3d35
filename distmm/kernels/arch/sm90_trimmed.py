"""The trimmed tiles of csrc/gemm/trimmed_sm90.cuh, and how they can cover a product."""

from collections.abc import Iterator, Sequence

from distmm.kernels.arch.sm90_tiles import Work, clusters_on, splits_in_k
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.splits import ceil_div

# Each kernel serves the eight heights up to its `rows`.
TILES = (Tile(256, 128, 1, down=1), Tile(192, 256, 1, down=1), Tile(192, 128, 1, down=1))
# With 256 columns, a thread holds both halves of a gated tile.
GATED_TILES = (Tile(192, 256, 1, down=1), Tile(128, 256, 1, down=1))
HEIGHTS = 8
# Up to here whole tiles were as fast, since reading the weights is nearly all the work.
_FEWEST_ROWS = 128
# The least that the operands' stages take. A split's fp32 sums have to fit over them.
STAGES_BYTES = 160 * 1024
# How many numbers of waves are tried for each kernel, from its fewest on.
_WAVES = 3


def candidates(work: Work, split_limit: int, offered: Sequence[Tile] = TILES) -> Iterator[Tile]:
    batch, m, n, *_, sms = work
    if m <= _FEWEST_ROWS:
        return
    steps = ceil_div(m, ROW_STEP)
    split_limit = min(split_limit, splits_in_k(work))
    for tile in offered:
        rows, cols = tile[:2]
        across, fewest = batch * ceil_div(n, cols), ceil_div(m, rows)
        # With more tiles than this, a lower kernel serves.
        too_low = rows // ROW_STEP - HEIGHTS
        most = (steps - 1) // too_low
        waves = ceil_div(fewest * across, sms)
        downs = (min(most, (waves + more) * sms // across) for more in range(_WAVES))
        for down in sorted({fewest, *downs}) if fewest <= most else ():
            yield Tile(rows, cols, 1, 1, down)
        for splits in range(2, split_limit + 1) if splits_k(tile) else ():
            filling = min(most, clusters_on(sms, splits) // across)
            for down in sorted({fewest, filling}) if fewest <= filling else ():
                if fits(split := Tile(rows, cols, 1, splits, down), m):
                    yield split


def splits_k(tile: Tile) -> bool:
    """Whether its kernel can."""
    return tile.rows * tile.cols <= 192 * 192


def fits(tile: Tile, m: int) -> bool:
    """Whether a block has room for all blocks' sums of its share of a tile."""
    share = ceil_div(m, ROW_STEP * tile.down * tile.splits) * ROW_STEP
    nbytes = tile.splits * share * tile.cols * 4
    return tile.splits == 1 or (splits_k(tile) and nbytes <= STAGES_BYTES)
