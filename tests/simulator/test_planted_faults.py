"""The simulator catches each fault that is planted in a copy of csrc/, for the right reason."""

import re
from collections.abc import Callable
from typing import NamedTuple

import pytest

from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.call import ROWS

from .collectives import AllGather, Collectives, Reduction
from .machine import Held, ModelError
from .reductions import check_whole_block
from .workloads import PAIRED, PORTABLE, SMALL, TRIMMED, Product, Ranks, Scatter, Tile, check_matmul

SEEDS = range(20)
WRONG_RESULT = "Tensor-likes are not equal"
GAP = r"(?:\s|//.*\n)*"  # between two statements


def matmul(compiler, seed):
    """Three tiles on one block, which go round both rings."""
    check_matmul(compiler, Product(3, 64, 64, 400, bias=True), SMALL, seed, sms=1)


def paired_matmul(compiler, seed):
    check_matmul(compiler, Product(2, 256, 256, 64), PAIRED, seed)


def split_matmul(compiler, seed):
    """One cluster takes three tiles."""
    check_matmul(compiler, Product(3, 64, 64, 400), SMALL._replace(splits=3), seed, sms=3)


def trimmed_matmul(compiler, seed):
    """One cluster goes round its ring."""
    tile = TRIMMED._replace(down=2, sharing=(2, 2))
    check_matmul(compiler, Product(2, 128, 128, 700), tile, seed, sms=4)


def wide_trimmed_matmul(compiler, seed):
    """The store has room for half of each of two tiles."""
    check_matmul(compiler, Product(2, 128, 256, 64), Tile(128, 256, 1, down=1), seed, sms=1)


def scatter(compiler, seed, kernel=SMALL):
    """Rank 0's cells go by TMA, and rank 1's first by plain stores."""
    with Ranks(compiler, seed, [kernel] * 2, [2, 1]) as group:
        group.check(*[Scatter(Product(1, 140, 100, 8), ROWS)] * 2)


def portable_scatter(compiler, seed):
    scatter(compiler, seed, PORTABLE)


def one_rank_ahead(compiler, seed, packets=False):
    """Rank 0 owns nothing, so it waits for no data."""
    call = Reduction(Scatter(Product(1, 64, 64, 8), ROWS, counts=(0, 64)), packets=packets)
    with Collectives(compiler, seed, [SMALL] * 2, [1, 1]) as group:
        group.gpus[1].delay_ns = 10_000_000
        group.check(*[call] * 3)


def packets_ahead(compiler, seed):
    one_rank_ahead(compiler, seed, packets=True)


def in_packets(compiler, seed):
    """The third call takes the first one's places, and each block has two tiles."""
    with Collectives(compiler, seed, [SMALL] * 2, [1, 1]) as group:
        group.check(*[Reduction(Scatter(Product(1, 8, 72, 8), ROWS), packets=True)] * 3)


def held_packets(compiler, seed):
    with Collectives(compiler, seed, [SMALL] * 2, [2, 2], timeout=0.01) as group:
        group.gpus[0].held = Held(1)
        group.check(*[Reduction(Scatter(Product(1, 8, 72, 8), ROWS), packets=True)] * 3)


def held_sms(compiler, seed):
    """Only one of rank 0's two blocks runs at a time."""
    with Ranks(compiler, seed, [PORTABLE] * 2, [2, 2], timeout=0.01) as group:
        group.gpus[0].held = Held(1)
        group.check(*[Scatter(Product(1, 200, 200, 8), ROWS)] * 2)


def collective(call, ranks=2):
    def scenario(compiler, seed):
        with Collectives(compiler, seed, [SMALL] * ranks, [1] * ranks) as group:
            group.check(call)

    return scenario


all_gather = collective(AllGather(Product(1, 128, 8, 72), (64, 64)))
two_steps = collective(Reduction(Scatter(Product(1, 140, 72, 8), ROWS), steps=2))
norm = collective(Reduction(Scatter(Product(1, 2, 2120, 8), ROWS), norm="rms", by_block=True))


def reductions(compiler, seed):
    check_whole_block(compiler, 96, seed)


class Fault(NamedTuple):
    scenario: Callable
    symptom: str
    edits: tuple[tuple[str, str, str], ...]  # header, pattern, replacement


def fault(scenario, symptom, *edits):
    return Fault(scenario, symptom, edits)


def check_fault(
    compiler, planted, errors=(ModelError, AssertionError, MismatchError, PeerTimeoutError)
):
    for edit in planted.edits:
        compiler = compiler.patched(*edit)
    with pytest.raises(errors) as caught:
        for seed in SEEDS:
            planted.scenario(compiler, seed)
    assert re.search(planted.symptom, str(caught.value), re.DOTALL), caught.value


def without(header, call, before):
    """Drops the `ptx::call();` that the code `before` follows, whatever comments lie between."""
    return header, rf"ptx::{call}\(\);(?={GAP}{before})", ""


def race(first, second):
    """In either order."""
    return rf"data race(?=.*{first})(?=.*{second})"


# An owner reads a slot, and then discards it.
SLOT_USE = "(read by thread [^\n]*slot_sum|write by thread [^\n]*cell_sum)"
SLOT_RACE = race("write by a TMA store", SLOT_USE)
STAGE_RACE = race("write by a TMA load", "read by a wgmma")
NO_BARRIER = (
    "comm/call.cuh",
    r"if \(!wait\(missing, epoch, 1, .*(?=\s*const bool d)",
    "return true;",
)

FAULTS = {
    "wait_group.read before the flag": fault(
        scatter,
        SLOT_RACE,
        ("comm/tile_sender.cuh", r"tma_wait_written\(\)", "tma_wait_read<0>()"),
    ),
    "no barrier between calls": fault(one_rank_ahead, f"data race|{WRONG_RESULT}", NO_BARRIER),
    "every call in the same slots": fault(
        scatter,
        race("write by", SLOT_USE),
        ("comm/tile_sender.cuh", r"epoch_ % 2", "0"),
        ("comm/cell_sum.cuh", r"state, state.epoch % 2", "state, 0"),
        ("comm/cell_sum.cuh", r"exchange, state.epoch % 2", "exchange, 0"),
    ),
    "a relaxed flag store": fault(
        scatter,
        race("write by", "slot_sum"),
        ("comm/exchange.cuh", r"store_release_sys", "store_relaxed_sys"),
    ),
    "a relaxed flag load": fault(
        scatter,
        race("write by", "slot_sum"),
        ("comm/call.cuh", r"load_acquire_sys(?=\(word)", "load_relaxed_sys"),
    ),
    "a flag before the other lanes' stores": fault(
        portable_scatter,
        race("write by thread [^\n]*shard.cuh", "slot_sum"),
        without("comm/scatter_kernel.cuh", "warp_sync", r"if \(ptx::lane_index\(\) < Ranks"),
    ),
    "relaxed flag loads with no fence": fault(
        two_steps,
        "data race",
        ("comm/call.cuh", r"ptx::fence_acquire_sys\(\);", ""),
    ),
    "a sum's flag before the other warps' stores": fault(
        two_steps,
        race("write by thread [^\n]*cell_sum", "read by thread [^\n]*slot_sum"),
        ("comm/block_state.cuh", "atomic_add_acq_rel_shared", "atomic_add_shared"),
    ),
    "a line discarded before the other lanes' reads": fault(
        scatter,
        race("write by thread [^\n]*cell_sum", "read by thread [^\n]*slot_sum"),
        without("comm/cell_sum.cuh", "warp_sync", "DISTMM_NO_UNROLL"),
    ),
    "a late block's home tile sent again": fault(
        held_packets,
        f"didn't join|would find it used|{WRONG_RESULT}",
        ("comm/head_start.cuh", " && wanted_", ""),
    ),
    "a row read before the other warps' flags": fault(
        norm,
        race("write by", "read by thread [^\n]*row_norm"),
        ("comm/row_norm.cuh", r"team.join_warps\((Greatest.!wait.*?\})\)", r"\1"),
    ),
    "gathered rows loaded with no proxy fence": fault(
        all_gather,
        "proxy",
        ("comm/gather_loader.cuh", r"ptx::fence_proxy_async_global\(\);", ""),
    ),
    "a packet that is never zeroed": fault(
        in_packets,
        WRONG_RESULT,
        ("comm/packets.cuh", r"ptx::store_pair_relaxed_sys\(const_cast.*", "{}"),
    ),
    "a packet by a weak store": fault(
        in_packets,
        race("write by thread [^\n]*packets", "read by thread [^\n]*packets"),
        ("comm/packets.cuh", r"store_pair_relaxed_sys(?=\(to)", "store_weak"),
    ),
    "half a packet taken for the whole": fault(
        in_packets,
        WRONG_RESULT,
        ("comm/packets.cuh", r"packets\[i\]\[2\]\)", "packets[i][0])"),
    ),
    "a tile's packets over the last one's": fault(
        in_packets,
        race("write by thread", "read by thread"),
        ("writers/packet_scatter.cuh", r"(meet<Stage>\(\);)\s*meet<Stage>\(\);", r"\1"),
        ("writers/packet_scatter.cuh", r"meet<Stage>\(\);(?=  // which)", ""),
    ),
    "packets with no barrier between calls": fault(
        packets_ahead, f"didn't join|{WRONG_RESULT}", NO_BARRIER
    ),
    "a relaxed barrier": fault(
        one_rank_ahead,
        SLOT_RACE,
        ("comm/call.cuh", r"store_release_sys(?=\(header_on)", "store_relaxed_sys"),
    ),
    "an epoch read beside the last launch": fault(
        scatter,
        "while the last launch may still be running",
        ("gemm/kernel.cuh", rf"(!waits_late\) {{{GAP})ptx::wait_for_last_launch\(\);", r"\1"),
    ),
    "a flag that is never set": fault(
        scatter,
        "didn't join the call within 600 s",
        ("gemm/cells.cuh", r"at\.row > -kCellRows", "at.row >= 0"),
    ),
    "fixed shares though a block is missing": fault(
        held_sms,
        "didn't join",
        ("gemm/roll_call.cuh", r"(?<=kClosed\) return )false", "true"),
    ),
    "queues left as they were drawn": fault(
        held_sms,
        f"didn't join|{WRONG_RESULT}",
        ("gemm/roll_call.cuh", r"if \(lane < kKindsOfWork\).*", ""),
    ),
    "a wrong first phase": fault(
        matmul,
        r"deadlock.*warp 4 lanes ffffffff: mbarrier \S+ \(phase 0 lacks 4 arrivals[^\n]*pipeline",
        ("gemm/pipeline.cuh", r"at\.lap \^ 1", "at.lap"),
    ),
    "a phase that never turns": fault(
        matmul,
        "data race.*write by a TMA load|arrival",
        ("gemm/pipeline.cuh", r"lap \^= 1;", ""),
    ),
    "a stage freed under its wgmma": fault(
        matmul,
        STAGE_RACE,
        ("gemm/mainloop_sm90.cuh", r"wgmma_wait<1>", "wgmma_wait<2>"),
    ),
    "no wgmma fence": fault(
        matmul,
        "without a wgmma.fence",
        ("gemm/mainloop_sm90.cuh", r"ptx::wgmma_fence\(\);", ""),
    ),
    "a wrong swizzle in the descriptor": fault(
        matmul,
        WRONG_RESULT,
        ("gemm/operands_sm90.cuh", r"kSwizzleBytes \? 1 : 2", "kSwizzleBytes ? 2 : 2"),
    ),
    "a wrong swizzle in the tile store": fault(
        matmul,
        WRONG_RESULT,
        ("writers/destination.cuh", r"\(row & 7\)", "(row & 3)"),
    ),
    "no proxy fence": fault(
        matmul,
        "no proxy fence between\n  a write by thread[^\n]*\n  a read by a TMA store",
        ("writers/tile_store.cuh", r"ptx::fence_proxy_async_shared\(\);", ""),
    ),
    "a slab freed before TMA has read it": fault(
        paired_matmul,
        race("write by thread", "read by a TMA store"),
        ("writers/tile_store.cuh", r"tma_wait_read<1>", "tma_wait_read<2>"),
    ),
    "a cluster that starts before its barriers exist": fault(
        paired_matmul,
        "may not be initialised",
        without("gemm/kernel.cuh", "fence_mbarrier_init", "ptx::fence_proxy"),
    ),
    "a block that exits before its cluster": fault(
        paired_matmul,
        "a block that has exited",
        (
            "gemm/mainloop_sm90.cuh",
            r"(?<=&& Tile::cluster_blocks\(\) > 1\) )ptx::cluster_sync_relaxed\(\);",
            "{}",
        ),
    ),
    "a split's sums over operands in use": fault(
        split_matmul,
        "split_sum.cuh",
        ("gemm/split_sum.cuh", r"wait_or_trap\(room_, turn % 2\);", ""),
    ),
    "operands over a split's sums": fault(
        split_matmul,
        "split_sum.cuh",
        ("gemm/split_sum.cuh", r"wait_or_trap\(added_, turn % 2\);", ""),
    ),
    "a multicast over another block's operands in use": fault(
        trimmed_matmul,
        "trimmed_operands_sm90.cuh",
        ("gemm/trimmed_operands_sm90.cuh", r"Warps \* ptx::cluster_blocks\(\)", "Warps"),
        (
            "gemm/trimmed_operands_sm90.cuh",
            r"\(\) < ptx::cluster_blocks",
            "() == ptx::block_in_cluster",
        ),
    ),
    "operands read beside the last launch": fault(
        matmul,
        "while the last launch may still be running",
        ("gemm/mainloop_sm90.cuh", r"ptx::wait_for_last_launch\(\);", ""),
    ),
    "a trimmed tile's operands read beside the last launch": fault(
        trimmed_matmul,
        "while the last launch may still be running",
        ("gemm/trimmed_operands_sm90.cuh", r"ptx::wait_for_last_launch\(\);", ""),
    ),
    "a piece freed before TMA has read it": fault(
        wide_trimmed_matmul,
        race("write by thread", "read by a TMA store"),
        ("writers/transposed_store.cuh", r"tma_wait_read<1>", "tma_wait_read<2>"),
    ),
    "a tile over the last one's pieces": fault(
        wide_trimmed_matmul,
        race("write by thread", "read by a TMA store"),
        ("writers/transposed_store.cuh", r"ptx::tma_wait_read<0>\(\);", ""),
    ),
    "a reduction that overtakes the last": fault(
        reductions,
        race("write by thread", "paths.cuh"),
        ("reduce/paths.cuh", rf"(fold_entries<4 / Words>.*;{GAP})team\.sync\(\);", r"\1"),
    ),
}


@pytest.mark.parametrize(
    "scenario", dict.fromkeys(f.scenario for f in FAULTS.values()), ids=lambda s: s.__name__
)
def test_the_scenarios_pass_with_nothing_planted(compiler, scenario):
    for seed in SEEDS:
        scenario(compiler, seed)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name])
