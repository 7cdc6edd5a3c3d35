"""Splits, foldings, slots and workspaces: pure logic, which needs no ranks."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distmm.comm.topology import nodes_of
from distmm.comm.workspace import Need, Workspace, packet_need
from distmm.core import shapes
from distmm.jit import driver
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm90_cycles import estimate
from distmm.kernels.call import (
    AllGatherCall,
    BlockScales,
    GroupedCall,
    MatmulCall,
    ReduceScatterCall,
    made,
)
from distmm.kernels.fallback import stretches
from distmm.kernels.gemm import Trim, _streams_weights
from distmm.kernels.pacing import schedule
from distmm.kernels.slots import CELL_BYTES, CELL_ROWS, SlotLayout
from distmm.kernels.tile import ROW_STEP
from distmm.splits import chunk_counts

RANKS = st.integers(1, 8)


@st.composite
def splits(draw, length):
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=7)))
    return tuple(b - a for a, b in itertools.pairwise([0, *cuts, length]))


@given(st.integers(1, 300), RANKS)
def test_default_counts_follow_torch_chunk(length, ranks):
    sizes = [len(chunk) for chunk in torch.empty(length).chunk(ranks)]
    assert list(chunk_counts(length, ranks)) == sizes + [0] * (ranks - len(sizes))


@given(st.data())
def test_a_folded_product_unfolds_to_each_ranks_shard(data):
    batch = data.draw(st.lists(st.integers(0, 3), max_size=3))
    m, n, k = (data.draw(st.integers(0, 5)) for _ in range(3))

    def operand(*sides):
        outer = [data.draw(st.sampled_from([1, size])) for size in batch]
        shape = (*outer[data.draw(st.integers(0, len(batch))) :], *sides)
        return torch.arange(math.prod(shape), dtype=torch.float64).view(shape)

    a, b = operand(m, k), operand(k, n)
    product = a @ b
    dim = data.draw(st.integers(0, product.ndim - 1))
    counts = data.draw(splits(product.shape[dim]))
    for rank, expected in enumerate(product.split(counts, dim)):
        local = shapes.fold_local(a.shape, b.shape, product.shape)
        folding = shapes.fold_scattered(local, dim, counts, rank)
        folded = (folding.fold_a(a) @ folding.fold_b(b)).view(folding.batch, folding.m, n)
        result = torch.full(expected.shape, torch.nan, dtype=torch.float64)
        assert folding.fold_result(result).numel() == expected.numel()
        folding.unfold_into(result, folded.split(folding.counts, folding.axis)[rank])
        assert torch.equal(result, expected)


@given(st.data(), st.sampled_from([2, 4, 8]), st.integers(0, 2))
def test_slots_hold_each_shard_with_a_flag_for_each_cell(data, size, axis):
    shape = [data.draw(st.integers(1, top)) for top in (4, 300, 300)]
    counts = data.draw(splits(shape[axis]))
    layout = SlotLayout.of(shape, axis, counts, size)
    sides = (1, CELL_ROWS, CELL_BYTES // size)
    start = 0
    for count, box in zip(counts, layout.boxes, strict=True):
        spans = [range(start, start + count) if i == axis else range(shape[i]) for i in range(3)]
        cells = [{x // side for x in span} for span, side in zip(spans, sides, strict=True)]
        assert box.cells == math.prod(map(len, cells))
        assert math.prod(map(len, spans)) * size <= box.nbytes <= layout.slot_bytes
        if count:
            assert box.origin[2] + box.spare_cols == spans[2][0]
            assert [o + e for o, e in zip(box.origin, box.extent, strict=True)] == [
                span.stop for span in spans
            ]
        start += count


SLOT_NEEDS = st.builds(Need, st.integers(8, 2**20), st.integers(16, 2**26), st.just(0))


@given(st.lists(SLOT_NEEDS | st.builds(packet_need, st.integers(16, 2**24)), max_size=6))
def test_a_grown_workspace_serves_every_call_so_far_with_little_to_spare(needs):
    workspace, granule = Workspace(), 2 << 20
    for count, need in enumerate(needs, 1):
        workspace = workspace.successor(need, granule, None)
        assert all(workspace.capacity.covers(earlier) for earlier in needs[:count])
        assert workspace.capacity.total(granule) <= workspace.nbytes
        flags, buffer, packets = map(max, zip(*needs[:count], strict=True))
        assert workspace.nbytes <= flags + 2 * (buffer + packets) + granule + 3072


def test_small_calls_after_a_large_one_add_only_their_packets():
    granule, large = 2 << 20, Need(1 << 17, 128 << 20)
    workspace = Workspace().successor(large, granule, None, False)
    for need in (packet_need(1 << power) for power in range(17, 25)):
        if not workspace.capacity.covers(need):
            workspace = workspace.successor(need, granule, None, False)
        assert workspace.capacity.covers(need) and workspace.capacity.covers(large)
    assert (workspace.generation, workspace.nbytes) == (2, (258 + 32) << 20)


@given(st.lists(st.integers(16, 2**26), max_size=8), st.none() | st.integers(2**27 + 2**22, 2**28))
def test_a_workspace_that_grows_ahead_stays_within_its_limit(buffers, limit):
    workspace, granule = Workspace(), 2 << 20
    for need in (Need(buffer // 1000 + 8, buffer) for buffer in buffers):
        if not workspace.capacity.covers(need):
            before, workspace = workspace.nbytes, workspace.successor(need, granule, limit, False)
            assert workspace.capacity.covers(need)
            assert workspace.capacity.total(granule) <= workspace.nbytes <= (limit or math.inf)
            assert workspace.nbytes > min(1.5 * before, limit or math.inf) - granule


SIDES = st.integers(1, 200) | st.integers(1, 20000)


@given(SIDES, SIDES, SIDES, st.sampled_from([2, 4]), st.integers(1, 132), st.integers(1, 8))
def test_the_chosen_tile_fits(m, n, k, stored, sms, split_limit):
    tile = tiles.choose(tiles.Work(1, m, n, k, 2, stored, sms), tiles.TILES, split_limit)
    assert tile.rows * tile.cols * stored <= tiles.LARGEST_BYTES
    assert tile.blocks_on(sms) >= 1 and tile.band(sms) >= 1
    assert tile.splits <= min(split_limit, tiles.most_splits(tile), math.ceil(k / 128))


@given(SIDES, SIDES, SIDES, st.integers(0, 63), st.integers(1, 132), st.integers(1, 8))
def test_trimmed_tiles_cover_m_with_none_empty(most, n, k, fewer, sms, cluster_limit):
    """A choice also serves somewhat fewer rows."""
    m = max(1, most - fewer)
    for tile in trimmed.candidates(tiles.Work(1, most, n, k, 2, 2, sms), cluster_limit):
        trim = Trim.of(tile, m, n)
        last_rows = trim.cols - ROW_STEP * (trim.wide < trim.tiles)
        assert trim.cols <= tile.rows and trim.last_start < m <= trim.last_start + last_rows
        assert tile.blocks_on(sms) >= 1 and tile.launch_cluster <= cluster_limit
        assert tile.dividing(most, n) == tile


@given(st.integers(1, 3), SIDES, SIDES, st.integers(1, 132), st.integers(0, 8))
def test_cut_tiles_cover_n_in_at_most_two_waves(batch, m, n, sms, cluster_limit):
    for tile in trimmed.cut_to_fit(tiles.Work(batch, m, n, 64, 2, 2, sms), cluster_limit):
        trim = Trim.of(tile, m, n)
        assert tile.compiled in trimmed.TILES and tile.cut in range(ROW_STEP, 64, ROW_STEP)
        assert (trim.tiles_down - 1) * trim.rows < n <= trim.tiles_down * trim.rows
        assert tile.units(batch, m, n) <= 2 * trimmed.blocks_on(sms, tile.launch_cluster)
        assert tile.launch_cluster <= cluster_limit and tile.dividing(m, n) == tile


@given(
    st.lists(st.integers(0, 2**22) | st.sampled_from([0, 2**40]), min_size=1, max_size=8),
    st.integers(0, 1),
    st.integers(0, 5000),
    st.integers(1, 132),
)
def test_a_gather_sends_each_chunk_once_in_each_step(deadlines, first_step, chunks, blocks):
    urgent, paced, burst = schedule(first_step, deadlines, chunks, blocks)
    for step in range(len(deadlines)):
        sent = [range(p.first, p.end) for p in urgent + paced if p.first_step <= step < p.end_step]
        assert list(itertools.chain(*sent)) == list(range(chunks * (step >= first_step)))
    assert all(p.start <= p.due <= min(deadlines[p.first_step : p.end_step]) for p in paced)
    assert burst >= 1


def test_a_gather_widens_its_passes_and_then_hurries_as_time_runs_short():
    def plan(cycles):
        urgent, paced, _ = schedule(1, [step * cycles for step in range(8)], 1024, 16)
        return sum((p.end_step - p.first_step) * p.end for p in urgent), len(paced)

    assert plan(10**6) == (0, 7)
    assert plan(0) == (7 * 1024, 0)
    hurried, passes = plan(130_000)
    assert 0 < hurried < 1024 and 1 < passes < 7


def test_a_gather_with_a_writer_keeps_to_the_gathers_tiles():
    dtypes = {"dtype": torch.bfloat16, "out_dtype": torch.bfloat16, "writer": "any"}
    others = {"device": None, "alpha": 1, "has_bias": False, "batch_invariant": False, **dtypes}
    call = made(AllGatherCall, others, batch=1, m=3072, n=6144, k=4096)
    assert HOPPER.choose(call, call.dtype, 132) in HOPPER.tiles(call.dtype, call.operation)


def test_every_grouped_call_has_a_tile():
    dtypes = (torch.bfloat16, torch.float8_e4m3fn), (torch.bfloat16, torch.float32)
    scales = None, BlockScales(128), BlockScales(1)
    sizes = (1, 8, 256), (1, 100, 4096, 300_000), (8, 2048, 14336)
    others = {"device": None, "alpha": 1, "has_bias": False, "batch_invariant": False, "k": 512}
    for dtype, out, block_scales, experts, m, n in itertools.product(*dtypes, scales, *sizes):
        named = {"dtype": dtype, "out_dtype": out, "block_scales": block_scales}
        call = GroupedCall(**others, **named, batch=1, experts=experts, m=m, n=n)
        assert HOPPER.choose(call, out, 132) in HOPPER.tiles(dtype, call.operation)


@pytest.fixture
def product(monkeypatch):
    """Makes the call of a bfloat16 matmul, on a GPU of 132 SMs."""
    monkeypatch.setattr(driver, "gpu", lambda index: SimpleNamespace(sm_count=132))
    dtypes = {"dtype": torch.bfloat16, "out_dtype": torch.bfloat16}
    others = {"device": torch.device("cuda", 0), "alpha": 1, "has_bias": False, **dtypes}
    return lambda m, n, k: MatmulCall(batch=1, m=m, n=n, k=k, batch_invariant=False, **others)


def test_a_narrow_product_splits_k_unless_it_is_batch_invariant(product):
    call = product(8, 512, 8192)
    unread = dict.fromkeys(("group", "axis", "counts", "average", "wire_dtype", "network_dtype"))
    scatter = ReduceScatterCall(**vars(call), **unread, signature="")

    def choose(call, sms, **changes):
        return HOPPER.choose(replace(call, **changes), call.dtype, sms)

    for each in (call, scatter):
        assert choose(each, 132).splits > 2 == choose(each, 64).splits
        assert choose(each, 132, batch_invariant=True).splits == 1
    # Ranks that differ in K load one kernel.
    for m, n in itertools.product((8, 128, 256), (512, 2048, 8192)):
        assert len({choose(scatter, 132, m=m, n=n, k=k).name for k in (0, 100, 2000, 50000)}) == 1


def test_many_waves_with_a_short_k_take_whole_tiles(product):
    for m, n, k in ((8192, 4096, 512), (3204, 5120, 640), (8192, 8192, 1024)):
        assert not HOPPER.choose(product(m, n, k), torch.bfloat16, 132).down


def test_a_gather_that_memory_bounds_reads_each_weight_in_one_cluster(product):
    unread = dict.fromkeys(("group", "counts", "by_rows"))
    for k in (4096, 8192):
        call = AllGatherCall(**vars(product(256, 3584, k)), **unread, signature="")
        tile = HOPPER.choose(call, call.dtype, 64)
        assert tile.grid(call.m, call.n)[0] == tile.sharing[0]


def test_a_cut_gains_more_than_the_weights_other_layout_loses(product):
    cuts = 0
    for m, n, k in itertools.product((1, 32, 160), (4096, 5120, 11008, 18944), (2048, 8192)):
        tile = HOPPER.choose(product(m, n, k), torch.bfloat16, 132)
        work = tiles.Work(1, m, n, k, 2, 2, 132)
        assert bool(tile.cut) == bool(tile.uncut)
        if tile.cut:
            cuts += 1
            best = min(estimate(work, other) for other in trimmed.candidates(work, 8))
            assert tile.uncut.compiled == tile.compiled and not tile.uncut.cut
            assert best / estimate(work, tile) > estimate(work, tile.uncut) / best
    assert cuts


def test_only_weights_that_no_later_wave_reads_are_streamed():
    def streams(m, n, batch=1, down=0):
        tile = tiles.Tile(192 if down else 128, 128, 1, down=down)
        return _streams_weights(made(MatmulCall, {}, batch=batch, m=m, n=n), tile, 132)

    assert streams(128, 65536) and streams(512, 4096) and streams(700, 4096, down=4)
    assert not (streams(129, 65536) or streams(640, 4096) or streams(8, 65536, batch=2))


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=30))
def test_nodes_cover_the_ranks_and_fit_the_kernel(names):
    nodes = nodes_of(names)
    assert sorted(rank for node in nodes for rank in node) == list(range(len(names)))
    assert all(len(node) <= 8 and len({names[rank] for rank in node}) == 1 for node in nodes)
    assert len(nodes) == sum(math.ceil(names.count(name) / 8) for name in set(names))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), min_size=1), st.booleans())
def test_each_node_sums_each_element_once(ranks, pipelined):
    names, counts = zip(*ranks, strict=True)
    nodes = nodes_of(names)
    steps = stretches.steps(nodes, counts, pipelined)
    for node in nodes:
        held = [[x for rank in node for x in shares[rank]] for shares in steps]
        assert sorted(itertools.chain(*held)) == list(range(sum(counts)))
        for shares in steps:
            assert all(shares[x].stop == shares[y].start for x, y in itertools.pairwise(node))


def test_with_the_usual_numbering_the_last_step_sends_nothing():
    counts = [5] * 12
    assert stretches.steps(nodes_of("aaaabbbbcccc"), counts, True)[-1] == stretches.spans(counts)
