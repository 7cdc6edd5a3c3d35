"""The sizes at which a call changes its path, with a shape on each side of each.

The figures repeat the source's, so that the sweep needs no private name. Where one moves there,
move it here.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from support import data

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
C64, C128, FP8 = torch.complex64, torch.complex128, torch.float8_e4m3fn

# The operands' dtypes, each with those that its result and its partials may have.
RESULTS = {
    **dict.fromkeys((BF16, FP16, FP32, FP8), (BF16, FP16, FP32)),
    FP64: (FP32, FP64),
    C64: (C64,),
    C128: (C64, C128),
}
FUSED = (BF16, FP16, FP8)
LAYOUTS = (*data.LAYOUTS, "reversed")
SCALES = ("none", "number", "scalar", "one", "vector", "matrix", "batched", "per batch")

MATMUL, GATHER = "matmul", "all_gather_matmul"
SCATTERS = ("matmul_reduce_scatter", "matmul_reduce_scatter_norm")
ALL_REDUCES = ("matmul_all_reduce", "matmul_all_reduce_norm")
NORMS = (SCATTERS[1], ALL_REDUCES[1])
REDUCTIONS = (*SCATTERS, *ALL_REDUCES)
COLLECTIVES = (*REDUCTIONS, GATHER)
OPERATIONS = (MATMUL, *COLLECTIVES)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


class Setting(NamedTuple):
    """What a threshold's place depends on."""

    operation: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    wire_dtype: torch.dtype
    ranks: int
    on_gpu: bool
    thrifty: bool  # whether to keep down the number of kernels to compile

    @property
    def owners(self):
        """How many ranks share the result's rows."""
        return self.ranks if self.operation in SCATTERS else 1

    def columns(self, nbytes):
        return nbytes // self.wire_dtype.itemsize

    def depth(self, nbytes):
        return nbytes // self.dtype.itemsize


class Threshold(NamedTuple):
    """`sides` yields a name and what that side fixes of a `sweep.Case`. The rest is drawn."""

    sides: Callable
    operations: tuple
    dtypes: tuple
    device: str | None  # the only one that has it
    large: bool  # whether its shapes take tiles of their own


THRESHOLDS = {}


def threshold(operations=OPERATIONS, dtypes=tuple(RESULTS), device=None, large=False):
    def keep(sides):
        THRESHOLDS[sides.__name__] = Threshold(sides, operations, dtypes, device, large)
        return sides

    return keep


def exactly(m, n, k, **others):
    """Two matrices, shared out evenly by rows, so that no drawn option moves the sizes."""
    return {"m": m, "n": n, "k": k, "a_batch": (), "b_batch": (), "dim": -2, "even": True} | others


@threshold()
def zero_sizes(s):
    yield "no rows", {"m": 0, "n": 24, "k": 16}
    yield "no columns", {"m": 9, "n": 0, "k": 16}
    yield "no K", {"m": 9, "n": 24, "k": 0}
    yield "no batches", {"m": 5, "n": 24, "k": 16, "a_batch": (0,), "b_batch": ()}
    yield "one of each", {"m": 1, "n": 1, "k": 1}


@threshold()
def cells(s):
    """Of 64 rows by 128 bytes, made of vectors of 16 bytes."""
    for rows, nbytes, more in ((63, 128, -1), (64, 128, 0), (65, 128, 1)):
        n = s.columns(nbytes) + more
        yield f"{rows} rows a rank of {n}", exactly(rows * s.ranks, n, 24)
    for more in (-1, 0, 1):
        n = s.columns(16) + more
        yield f"rows of {n}", {"m": 7, "n": n, "k": 40}
    if s.operation == SCATTERS[0]:
        for more in (0, 1):
            n = (s.columns(128) + more) * s.ranks
            yield f"{n} columns scattered", exactly(66, n, 24, dim=-1)


@threshold()
def k_blocks(s):
    """A k-block is 128 bytes of K, and a row that is no multiple of 16 bytes is copied."""
    for k in (s.depth(128) - 1, s.depth(128), s.depth(128) + 1, s.depth(9 * 128 + 16)):
        yield f"K = {k}", {"m": 21, "n": 40, "k": k}


@threshold()
def batches(s):
    """Each way of folding, along each dimension. An all-reduce shares out the longer of two."""
    forms = [((3,), ()), ((7,), (7,)), ((), (3,)), ((2, 1), (3,)), ((2, 3), (1, 1))]
    for a_batch, b_batch in forms:
        ndim = 2 + (len(a_batch) if s.operation == GATHER else max(len(a_batch), len(b_batch)))
        dims = range(-ndim, 0 if s.operation != SCATTERS[1] else -1)
        for dim in dims if s.operation in (*SCATTERS, GATHER) else [-2]:
            sizes = {"m": 5, "n": 24 - 8 * dim, "k": 16, "a_batch": a_batch, "b_batch": b_batch}
            yield f"{list(a_batch)} by {list(b_batch)} along {dim}", sizes | {"dim": dim}


@threshold()
def layouts(s):
    """Whether a kernel takes an array in place. A dimension of one may have any stride."""
    given = {"out": True, "bias": "same"}
    given |= {"residual": "in place"} if s.operation in NORMS else {}
    for i, layout in enumerate(LAYOUTS):
        n = 16 + 8 * i
        yield f"{layout}, one row a rank", exactly(s.owners, n, 32, layout=layout, **given)
        yield layout, {"m": 10, "n": n, "k": 32, "layout": layout} | given


@threshold()
def result_dtypes(s):
    results = RESULTS[s.dtype]
    pairs = [(out, wire) for out in results for wire in results]
    if s.operation not in REDUCTIONS:
        pairs = [(out, None) for out in results]
    if s.thrifty and s.dtype in (*FUSED, FP32):
        mixes = s.dtype == BF16 and (s.ranks == 2 or s.operation == MATMUL)
        wanted = [(FP32, BF16), (BF16, FP32), (FP32, None)] * mixes
        pairs = [(None, None), *(pair for pair in pairs if pair in wanted)]
    for out, wire in pairs:
        # K is long enough for partials that 16 bits must round.
        sizes = {"m": 11, "n": 72, "k": 1200, "out_dtype": out, "wire_dtype": wire}
        yield f"{name_of(out)} by {name_of(wire)}", sizes


@threshold(dtypes=(FP8,))
def scales(s):
    for i, form in enumerate(SCALES):
        sizes = {"m": 66 + i, "n": 40, "k": 32, "a_batch": (2,), "b_batch": (2,), "dim": -2}
        yield f"scale_a {form}", sizes | {"scale_a": form}
        yield f"scale_b {form}", sizes | {"scale_b": form, "n": 48}


@threshold(COLLECTIVES)
def ranks_that_differ(s):
    if s.operation == GATHER:
        yield "in N", exactly(12 * s.ranks, 40, 24, own_sizes=(40, 0, 7))
    else:
        plain = {"out_dtype": None, "wire_dtype": None}
        yield "in K", {"m": 12, "n": 40, "k": 72, "own_sizes": (72, 0, 7)} | plain
    for name, rank in (("first", 0), ("last", s.ranks - 1)):
        counts = tuple((35 + rank) * (r == rank) for r in range(s.ranks))
        yield f"the {name} has all rows", exactly(sum(counts), 56, 16, counts=counts)


@threshold(NORMS)
def rows_of_a_norm(s):
    """The team that takes a row halves past 128, 512 and 2048 rows a rank."""
    for norm, most in (("rms", 128), ("layer", 128), ("layer", 512), ("rms", 2048)):
        for rows in (most, most + 1):
            plain = {"norm": norm, "out_dtype": None, "wire_dtype": None}
            yield f"{norm} of {rows} rows a rank", exactly(rows * s.owners, 256, 64, **plain)


@threshold(NORMS)
def length_of_a_norm(s):
    """A team takes 16 bytes of a row for each thread, with up to 8 such in flight."""
    for rows, lengths in ((3, (4096, 4112, 32784)), (129, (2048, 2064)), (513, (1024, 8208))):
        for nbytes in lengths:
            if s.thrifty and s.dtype in FUSED and rows * nbytes > 90_000:
                continue  # float32 and float64 run the same code, with no tile to compile
            yield f"{rows} rows of {nbytes} bytes", exactly(rows * s.owners, s.columns(nbytes), 8)


@threshold((GATHER,))
def chunks(s):
    """A rank sends its rows in chunks of 8 KiB."""
    for rows in (63, 64, 65, 129):
        yield f"{rows} rows of 128 bytes", exactly(rows * s.ranks, 24, s.depth(128))
    yield "a row of more than a chunk", exactly(2 * s.ranks, 24, s.depth(8192 + 16))


@threshold((GATHER,))
def lists_of_weights(s):
    """Up to eight share the gather's launch, each from the edge of a tile."""
    for widths in ((40,), (40, 8), (0, 8, 56), (24, 24), (72, 64, 1), (8,) * 9):
        yield f"widths {widths}", {"m": 33, "n": max(widths), "k": 48, "widths": widths}


@threshold()
def invariant_blocks(s):
    """Where torch multiplies, a batch-invariant call goes 64 rows at a time."""
    invariant = {"batch_invariant": True}
    for m, norm in ((63, "rms"), (64, "layer"), (65, "rms"), (129, "layer")):
        yield f"{m} rows", exactly(m, 48, 24, norm=norm, **invariant)
    yield "any batches and split", {"m": 67, "n": 48, "k": 24, **invariant}


@threshold(COLLECTIVES)
def workspace_limit(s):
    """A call that would pass it is halved, by rows, batches or columns, until it fits."""
    limit = 2 << 20 if s.on_gpu else 128 << 10
    across = s.depth if s.operation == GATHER else s.columns

    def side(rows, row_bytes, **others):
        n, k = (24, across(row_bytes)) if s.operation == GATHER else (across(row_bytes), 16)
        return exactly(rows, n, k, max_workspace_bytes=limit, **others)

    yield "within", side(2 * s.ranks, 256)
    if s.thrifty and s.dtype in (FP16, FP8):
        return
    rows = limit * 5 // 8 // 1040 * (1 if s.on_gpu or s.operation != GATHER else s.ranks)
    yield "by rows", side(rows, 1040, even=False)
    yield "by batches", side(rows // 5, 1040, a_batch=(5,), dim=None)
    yield "batch-invariant", side(rows + 1, 1040, batch_invariant=True)
    if s.operation not in NORMS and not (s.thrifty and s.dtype in FUSED):
        # A gather's K, which must stay short enough for exact sums.
        wide = 8208 if s.operation == GATHER else limit // 48
        yield "by columns", side(limit * 5 // 8 // wide + 1, wide, dim=None)


@threshold(REDUCTIONS, device="cpu")
def blocks_of_the_sum(s):
    """A thread sums 2¹⁶ elements at a time."""
    for rows in (256, 257):
        yield f"{rows} rows a rank of 256", exactly(rows * s.ranks, 256, 4)


@threshold(ALL_REDUCES, device="cuda", large=True)
def steps_of_an_all_reduce(s):
    """One step, up to 2 MiB of partials in all; for two ranks, 16 MiB; for one, always."""
    most = (16 << 20 if s.ranks == 2 else 2 << 20) // s.ranks
    rows, n = most // 2048, s.columns(2048)
    yield "one step", exactly(rows, n, 16)
    yield "two steps", exactly(rows + 1, n, 16)
    if s.dtype in (FP32, FP64, C128) or not s.thrifty:
        yield "two steps by batches", exactly(2, n, 16, a_batch=(rows,), b_batch=(rows,))
    if s.dtype == FP32:  # other kernels take this call
        resized = {"out_dtype": FP32, "wire_dtype": BF16}
        yield "two steps with a narrower wire", exactly(rows + 1, 1024, 16, **resized)


@threshold(REDUCTIONS, FUSED, device="cuda", large=True)
def packets(s):
    """Up to 8 MiB of partials go in packets."""
    rows, n = 1024 // s.ranks * s.ranks, s.columns(8192)
    yield "in packets", exactly(rows, n, 16)
    yield "with flags", exactly(rows + s.ranks, n, 16)


@threshold(SCATTERS[:1], device="cuda", large=True)
def padding(s):
    """A call runs in parts if padding its rows to whole cells would take more than 4 MiB."""
    for m in (7000, 24000):
        yield f"{m} rows", exactly(m, s.columns(128) + 1, 8)


@threshold((GATHER,), FUSED, device="cuda", large=True)
def gathered_packets(s):
    """Up to 32 chunks go in packets."""
    rows = 32 // s.ranks
    yield "in packets", exactly(rows * s.ranks, 24, s.depth(8192))
    yield "with flags", exactly((rows + 1) * s.ranks, 24, s.depth(8192))


@threshold((GATHER,), (BF16, FP32), device="cuda", large=True)
def bursts(s):
    """With more chunks than warps, which `chunks` never has, a warp sends several at a time."""
    yield "two chunks a warp", exactly(3300 // s.ranks * s.ranks, 8, s.depth(8192))


# Between them they take every whole tile, on all of an H100's SMs, a half and a third.
_EVERY_TILE = [(1530, 1032), (2040, 1528), (2040, 264), (130, 4360), (130, 8200), (760, 4360)]
_EVERY_TILE += [(250, 1032), (2300, 2040), (2300, 3064), (1020, 1032), (3070, 2040)]


@threshold(dtypes=FUSED, device="cuda", large=True)
def tiles(s):
    """Ragged ones, and whole ones. The other thresholds mostly take the smallest."""
    for m, n in [(760, 4360)] if s.thrifty and s.operation != MATMUL else _EVERY_TILE:
        yield f"{m} x {n}", exactly(m, n, 200)
    yield "768 x 4352", exactly(768, 4352, 200)


@threshold((MATMUL, *REDUCTIONS), FUSED)
def split_of_k(s):
    """Blocks share the K of a few tiles, once it is long enough."""
    for m, k in ((5, 520), (5, 1100), (5, 4000), (70, 4001)):
        yield f"{m} rows, K = {k}", exactly(m, 72, k)


@threshold((MATMUL,), FUSED, device="cuda", large=True)
def short_k(s):
    """Up to K = 2048 the tiles go in another order."""
    for k in (2048, 2049):
        yield f"K = {k}", exactly(1100, 2050, k)
    yield "three warpgroups", exactly(2176, 2048, 1024)


@threshold((MATMUL, GATHER), FUSED, device="cuda", large=True)
def trimmed_tiles(s):
    """M is shared out in steps of 8 rows, between tiles of one height or of two."""
    for m in (272, 273, 1100):
        yield f"{m} rows", exactly(m, 8200, 1024)


def pipelining(s):
    """Across two nodes, sending overlaps the multiplying from 128 rows a node."""
    # A named wire_dtype would round each node's sum as well.
    for m in (255, 256):
        yield f"{m} rows", exactly(m, 40, 24, wire_dtype=None)
        yield f"{m} rows, any split", exactly(m, 48, 24, wire_dtype=None, dim=None, even=False)
    yield "any batches", {"m": 131, "n": 40, "k": 24, "wire_dtype": None}


ACROSS_NODES = Threshold(pipelining, COLLECTIVES, tuple(RESULTS), None, False)
