"""The trimmed tiles of csrc/gemm/trimmed_sm90.cuh, and how they can cover a product."""

from collections.abc import Iterator, Sequence

from distmm.kernels.arch.sm90_tiles import Work
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.splits import ceil_div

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
GATED_TILES = tuple(tile for tile in TILES if tile.cols == 256)
HEIGHTS = 8
SHARINGS = ((1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (2, 4))
# How many numbers of waves are tried for each kernel, from its fewest on.
_WAVES = 3


def candidates(work: Work, cluster_limit: int, offered: Sequence[Tile] = TILES) -> Iterator[Tile]:
    batch, m, n, *_, sms = work
    steps = ceil_div(m, ROW_STEP)
    for tile in offered:
        rows, cols = tile[:2]
        across, fewest = ceil_div(n, cols), ceil_div(m, rows)
        # With more tiles than this, a lower kernel serves.
        too_low = rows // ROW_STEP - HEIGHTS
        most = (steps - 1) // too_low if too_low else steps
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
    return sms - sms % cluster if cluster <= 2 else sms * 10 // 11 // cluster * cluster
