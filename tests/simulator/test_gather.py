"""The all-gather's packets, lists of weights and clusters, under the ISA's ordering rules."""

from dataclasses import replace

import pytest
import torch
from support.machine import FULL

from distmm.comm.group import communicator
from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.call import ROWS
from distmm.kernels.chunks import DeviceGather, Transfer

from .collectives import AllGather, Collectives, Reduction
from .machine import Held, ModelError, filled_bytes
from .test_planted_faults import WRONG_RESULT, check_fault, fault, race, without
from .workloads import PORTABLE, SMALL, TRIMMED, Product, Scatter, expect

RANKS = 3
SPLIT = SMALL._replace(splits=2)
SHARING = TRIMMED._replace(down=4, sharing=(2, 2))
# Rank 0 has two chunks, the last rank's second is all padding, and the one between has no rows.
UNEVEN = AllGather(Product(1, 40, 72, 136, bias=True), (33, 0, 7), keeps=True, packets=True)
BATCHES = AllGather(Product(2, 6, 8, 136), (2, 2, 2), packets=True)
LIST = AllGather(Product(2, 70, 72, 16, bias=True), (24, 23, 23), other_widths=(8, 64, 16))


def group_of(compiler, seed, kernels=(SMALL, PORTABLE, SPLIT), timeout=600):
    """The rank with the portable kernel stands for one whose n is zero."""
    sms = [
        (x.launch_cluster if x else 1) * (1 + (rank + seed) % 2) for rank, x in enumerate(kernels)
    ]
    return Collectives(compiler, seed, kernels, sms, timeout)


def test_the_protocols_follow_each_other_while_one_rank_lags(compiler):
    flagged, scatter = replace(UNEVEN, packets=False), Scatter(Product(1, 9, 72, 136), ROWS)
    reductions = Reduction(scatter), Reduction(scatter, packets=True)
    for seed in range(RANKS):
        with group_of(compiler, seed, (SMALL, SPLIT, SMALL)) as group:
            group.gpus[seed].delay_ns = 10_000_000
            group.check(UNEVEN, flagged, UNEVEN, BATCHES, *reductions, BATCHES, reductions[1])


@pytest.mark.parametrize("ranks", [1, 2, RANKS, 8] if FULL else [8])
def test_packets_on_other_numbers_of_ranks(compiler, ranks):
    counts = (5, *[1] * (ranks - 1))
    with group_of(compiler, 0, [SMALL] * ranks) as group:
        group.check(AllGather(Product(1, sum(counts), 8, 72), counts, packets=True))


def any_bits(compiler, seed):
    """Zeros, ones and random bytes."""
    sizes, generator = (8192 + 528, 16, 1024), torch.Generator().manual_seed(seed)
    with group_of(compiler, seed, [PORTABLE] * RANKS) as group:
        for low, high in ((0, 1), (255, 256), (0, 256)):
            whole = torch.randint(low, high, [sum(sizes)], dtype=torch.uint8, generator=generator)
            results = [torch.full_like(whole, 7) for _ in sizes]
            for member, own, result in zip(group.groups, whole.split(sizes), results, strict=True):
                DeviceGather(Transfer(communicator(member), "", sizes, 1, True))(own, result)
            group.synchronize()
            for result in results:
                torch.testing.assert_close(result.float(), whole.float(), msg=WRONG_RESULT)


def test_packets_carry_any_bits(compiler):
    any_bits(compiler, 0)


@pytest.mark.parametrize("held", [Held(2), Held(1, 20_000)], ids=["to the end", "for a time"])
def test_packets_with_missing_blocks(compiler, held):
    call = replace(UNEVEN, product=Product(1, 40, 200, 136))
    with Collectives(compiler, held.sms, [SMALL, PORTABLE, SPLIT], [3, 3, 4], 0.05) as group:
        for gpu in group.gpus:
            gpu.held = held
        group.check(call, BATCHES, call)


@pytest.mark.parametrize("missing", [1, 2], ids=["with no rows", "with rows"])
@pytest.mark.parametrize("packets", [False, True], ids=["flags", "packets"])
def test_a_missing_rank_is_named_and_all_is_nan(compiler, missing, packets):
    call, ranks = replace(UNEVEN, packets=packets, other_widths=(8,)), [0, 3 - missing]
    with group_of(compiler, missing, timeout=0.1) as group:
        group.reserve(call)
        outputs = group.queue(call, ranks) + group.queue(call, ranks)
        expect(group, ranks, outputs, PeerTimeoutError, f"^rank {missing} didn't join")


def test_other_counts_in_packets_are_a_mismatch(compiler):
    other = replace(UNEVEN, counts=(32, 1, 7))
    with group_of(compiler, 0) as group:
        group.reserve(UNEVEN, other)
        outputs = group.queue(UNEVEN, [0, 1]) + group.queue(other, [2])
        expect(group, range(RANKS), outputs, MismatchError, "counts")
        assert group.now_ns < 10**9


@pytest.mark.every_architecture
def test_a_list_of_weights(compiler):
    """Each has its own layout, batches and bias."""
    longest = replace(LIST, product=Product(1, 70, 8, 16), other_widths=(8,) * 7)
    for seed in range(2):
        with group_of(compiler, seed, [SMALL] * RANKS) as group:
            group.check((LIST, longest)[seed])


def test_each_weight_of_a_list_has_its_scales(compiler):
    product = Product(2, 9, 72, 16, torch.float8_e4m3fn)
    with group_of(compiler, 0, [SMALL] * RANKS) as group:
        group.check(AllGather(product, (3, 3, 3), other_widths=(8, 72)))


@pytest.mark.parametrize("counts", [(30, 30, 30), (83, 0, 7), (0, 90, 0)], ids=str)
def test_trimmed_tiles_beside_whole_ones(compiler, counts):
    """Some tiles have one rank's rows, and some have those of several."""
    kernels = SHARING, SMALL, TRIMMED._replace(down=5)
    for seed in range(RANKS):
        call = AllGather(Product(1 + seed % 2, 90, 104, 200, bias=True), counts, keeps=seed == 0)
        with group_of(compiler, seed, kernels[seed:] + kernels[:seed]) as group:
            group.gpus[0].delay_ns = 10_000_000
            group.check(call, replace(call, packets=True), call)


@pytest.mark.parametrize("tile", [SMALL, SHARING], ids=["whole", "trimmed"])
@pytest.mark.parametrize("others", [(), (8, 136, 64)], ids=["one weight", "a list"])
def test_tiles_at_an_edge_load_only_what_exists(compiler, tile, others):
    """TMA is slow at filling in zeros. The last rank's own rows cover the last tile."""
    product = Product(1, 90, 104, 128)
    call = AllGather(product, (30, 20, 40), other_widths=others, k_contiguous=True)
    with group_of(compiler, 0, [tile] * RANKS) as group:
        group.check(call, call)
        assert filled_bytes(compiler) == 0
        group.check(replace(call, product=replace(product, k=120)))
        assert filled_bytes(compiler) > 0


@pytest.mark.parametrize("held", [None, Held(4)], ids=["all present", "blocks missing"])
def test_a_missing_rank_leaves_nan_in_all_trimmed_tiles(compiler, held):
    call = AllGather(Product(1, 90, 232, 72), (50, 33, 7))
    with Collectives(compiler, 0, [SHARING] * RANKS, [8] * RANKS, 0.1) as group:
        group.reserve(call)
        for gpu in group.gpus:
            gpu.held = held
        outputs = group.queue(call, [0, 1]) + group.queue(call, [0, 1])
        expect(group, [0, 1], outputs, PeerTimeoutError, "^rank 2 didn't join")


def one_block_gives_up(compiler, seed):
    """On rank 0, one block's wait for its rows runs out, and the rest of its cluster's don't."""
    times_out = "params.gather.call.wait([] { return 4u; }, state.epoch, 0, pause)"
    impatient = compiler.patched(
        "comm/gather_loader.cuh",
        r"(?=GatherChunks<Ranks>::wait)",
        f"(params.gather.call.rank != 0 || ptx::block_index() != 1 || {times_out}) && ",
    )
    call = AllGather(Product(1, 90, 104, 72), (7, 50, 33))
    with Collectives(impatient, seed, [SHARING] * RANKS, [4] * RANKS) as group:
        group.reserve(call)
        group.gpus[0].delay_ns = 10_000_000
        outputs = group.queue(call)
        expect(group, [0], [], PeerTimeoutError, "^rank 2 didn't join")
        for output in outputs:
            output.check_is_right_or_nan()


def test_a_block_that_gives_up_spoils_the_tiles_that_share_its_loads(compiler):
    one_block_gives_up(compiler, 0)


def in_packets(compiler, seed):
    with group_of(compiler, seed) as group:
        group.check(UNEVEN, BATCHES, UNEVEN)


def test_a_rank_without_weights_speaks_the_same_protocol(compiler):
    for seed in range(3):
        in_packets(compiler, seed)


PACKETS = "comm/gather_packets.cuh"
FAULTS = {
    "a relaxed flag for an unpacked chunk": fault(
        in_packets,
        race("write by thread [^\n]*gather_packets", "read by"),
        (PACKETS, "store_release_gpu", "store_relaxed_gpu"),
    ),
    "that flag before the other lanes' stores": fault(
        in_packets,
        race("write by thread [^\n]*gather_packets", "read by"),
        without(PACKETS, "warp_sync", r"if \(ptx::lane_index"),
    ),
    "padding that is never received": fault(
        in_packets,
        f"the next launch would find it used|{WRONG_RESULT}",
        (PACKETS, r"return chunk.bytes > 0 \|\|", "return true ||"),
    ),
    "a cluster that overlooks one block's timeout": fault(
        one_block_gives_up,
        WRONG_RESULT,
        ("writers/all_gather.cuh", r"params.gather.call.has_failed\(\)", "false"),
    ),
    "the true bits left out": fault(
        any_bits, WRONG_RESULT, (PACKETS, r"1, bits, split", "1, ~0u, split")
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name], (ModelError, AssertionError))
