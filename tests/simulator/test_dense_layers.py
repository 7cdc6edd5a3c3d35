"""Activations, accumulation, block scales and quantising, under the ISA's ordering rules."""

import random
from dataclasses import replace

import pytest
import torch
from support import data, scaled, writers
from support.activations import assert_rounded_once, check_matmul, random_layer, random_rows
from support.machine import FULL
from support.scaled import FP8, FP32, SCALE_DTYPES

import distmm
from distmm.errors import PeerTimeoutError
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm100 import BLACKWELL
from distmm.kernels.call import BlockScales, MatmulCall
from distmm.kernels.quantize import RowQuantizer, new_results
from distmm.kernels.tile import Tile

from .collectives import AllGather
from .machine import Machine
from .public import RANKS, local, mirror
from .test_gather import group_of
from .test_planted_faults import check_fault, fault, race
from .workloads import PAIRED, SMALL, Product, expect

BF16, CPU = torch.bfloat16, torch.device("cpu")
WIDE = Tile(64, 128, 1)


def name_of(value):
    return value.name if isinstance(value, Tile) else str(value).removeprefix("torch.")


def several_tiles(compiler, tile, name, dtype, out_dtype, ks, seed=0, **options):
    """One cluster takes them all, so it goes round every ring."""
    rng = random.Random(seed)
    for k in ks:
        m, n = tile.rows * tile.cluster + rng.randint(-20, 9), tile.cols // 2 + rng.randint(1, 70)
        shapes = (2, m, k), (*rng.choice([(), (2,)]), k, n)
        with local(compiler, tile, rng.getrandbits(8)):
            check_matmul(rng, name, *shapes, dtype, out_dtype, CPU, **options)


@pytest.mark.parametrize(
    "tile", trimmed.offered("matmul", True)[1 :: 1 if FULL else 3], ids=name_of
)
def test_a_gated_activation_on_trimmed_tiles(compiler, tile):
    several_tiles(compiler, tile, "geglu", BF16, BF16, (77, 64, 8, 130))
    several_tiles(compiler, tile._replace(down=2, sharing=(2, 2)), "geglu", BF16, BF16, [300])


def accumulating(compiler, seed, tile=SMALL, dtype=BF16):
    several_tiles(compiler, tile, "relu", BF16, dtype, (200, 8), seed, accumulate=True)


def test_accumulating(compiler):
    for tile in (SMALL, SMALL._replace(splits=2)):
        several_tiles(compiler, tile, "swiglu", BF16, BF16, (300, 260, 264), accumulate=True)


@pytest.mark.parametrize(
    ("compiler", "tile", "name"),
    [
        (HOPPER, Tile(64, 192, 1), "swiglu"),
        (BLACKWELL, PAIRED, "swiglu"),
        *[(HOPPER, SMALL, "silu")] * FULL,
    ],
    ids=["gated", "Blackwell", *["plain"] * FULL],
    indirect=["compiler"],
)
def test_an_activation_keeps_its_input(compiler, tile, name):
    rng = random.Random(0)
    for seed, n in enumerate((tile.cols + 8, 77, 64, 24)):
        a, _, exact = random_rows(rng, (2, tile.rows * tile.cluster - 9, 72), BF16, CPU)
        layer = random_layer(rng, name, (2, 72, n), BF16, BF16, CPU)
        with local(compiler, tile, seed):
            result = distmm.matmul(a.requires_grad_(), layer.b, **layer.options)
        assert_rounded_once(result.detach(), layer.inputs(exact), name)
        data.assert_same(result.grad_fn.saved_tensors[1].detach(), layer.inputs(exact).to(BF16))


# Between them they take each of the loops over K, and each form of scale.
SCALED = [
    (tiles.WIDEST_8_BIT, "blocks", BF16, "swiglu"),
    (Tile(64, 192, 1), "blocks", SCALE_DTYPES[2], "swiglu"),
    (WIDE, "strips", FP32, "swiglu"),
    (SMALL, "blocks", FP32, None),
]
SCALED += [(tile, "blocks", FP32, None) for tile in tiles.TILES_8_BIT * FULL]
SCALED += [(tile, "strips", FP32, None) for tile in tiles.TILES_8_BIT * FULL if tile.cols <= 128]


def block_scaled(compiler, seed, tile=SMALL, form="blocks", dtype=FP32, name=None, ks=(2400,)):
    rng = random.Random(seed)
    for k in ks:
        # A gated weight's halves start with a block.
        n = 256 if name and form == "blocks" else tile.cols + 24
        with local(compiler, tile, seed):
            shapes, forms = ((2, tile.rows - 9, k), (k, n)), ("blocks", form, dtype)
            check_matmul(rng, name, *shapes, FP8, BF16, CPU, forms=forms)


@pytest.mark.parametrize(("tile", "form", "dtype", "name"), SCALED, ids=name_of)
def test_block_scales(compiler, tile, form, dtype, name):
    block_scaled(compiler, 0, tile, form, dtype, name, (1100, 130))
    if tiles.most_splits(tile) > 1:
        block_scaled(compiler, 1, tile._replace(splits=2), form, dtype, name, [700])


def test_blackwell_declines_block_scales():
    call = MatmulCall(**Product(1, 1, 1, 256, FP8).call_fields(0, 256), block_scales=BlockScales(1))
    assert "block scales" in BLACKWELL.declines(call)


# Rank 0's rows are several chunks, one of which starts within a row. Rank 1 has no columns.
GATHER = AllGather(Product(2, 70, 72, 384, FP8), (65, 4, 1), keeps=True, scaled=True)


def scaled_gather(compiler, seed):
    with group_of(compiler, seed) as group:
        group.gpus[seed % RANKS].delay_ns = 10_000_000
        in_packets = replace(GATHER, packets=True)
        group.check(GATHER, in_packets, replace(GATHER, counts=(0, 0, 70), keeps=False), in_packets)


def test_scales_travel_with_their_rows(compiler):
    for seed in range(RANKS):
        scaled_gather(compiler, seed)


def test_a_missing_rank_leaves_nan_for_its_scales(compiler):
    call = replace(GATHER, keeps=False)
    with group_of(compiler, 0, timeout=0.1) as group:
        group.reserve(call)
        expect(group, [1, 2], group.queue(call, [1, 2]), PeerTimeoutError, "^rank 0 didn't join")


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(BF16, SMALL), (FP8, SMALL), (FP8, Tile(64, 192, 1)), (BF16, WIDE._replace(down=2))],
    ids=name_of,
)
def test_a_gated_gather(compiler, dtype, tile):
    """On a mirror, the gathered rows are this rank's, repeated."""
    rng = random.Random(0)
    with mirror(compiler, tile) as (_, group):
        for m, n in ((3, 128), (70, 256), (64, 128)):
            a, scale_a, exact = random_rows(rng, (m, 300), dtype, CPU, "blocks")
            layer = random_layer(rng, "swiglu", (300, n), dtype, BF16, CPU, "blocks", FP32)
            result = distmm.all_gather_matmul(a, layer.b, group, scale_a=scale_a, **layer.options)
            assert_rounded_once(result, layer.inputs(exact.repeat(RANKS, 1)), "swiglu")


@pytest.mark.parametrize("tile", [WIDE, Tile(128, 192, 1)], ids=["that suits", "that is replaced"])
def test_a_users_writer_narrows_a_gather(compiler, tmp_path, tile):
    writer = writers.narrow_writer(tmp_path, 2)
    with mirror(compiler, tile) as (gpu, group):
        a, b, product = gpu.operands(2, 70, 200)
        result, gathered = distmm.all_gather_matmul(
            a[0], b, group, writer=writer, return_gathered=True
        )
    data.assert_same(result, writers.narrowed(product[0].repeat(RANKS, 1), 2).to(BF16))
    data.assert_same(gathered, a[0].repeat(RANKS, 1))


def test_a_gather_leaves_the_named_barriers_to_a_users_writer(compiler, tmp_path):
    """With this tile, the load warp would otherwise take barrier 11."""
    text = writers.AMAX_HEADER.read_text()
    assert "/*barrier=*/1" in text
    (header := tmp_path / "amax.cuh").write_text(text.replace("/*barrier=*/1", "/*barrier=*/11"))
    usual = writers.amax_writer(amax := torch.zeros(7, 10))
    writer = distmm.Writer(header, usual._code.type_name, usual.params)
    with mirror(compiler, WIDE) as (gpu, group):
        a, b, product = gpu.operands(1, 130, 600, 64)
        distmm.all_gather_matmul(a[0], b, group, writer=writer)
    data.assert_same(amax, writers.block_amax(product[0].repeat(RANKS, 1)).float())


def test_a_list_of_fp8_weights_shares_a_16_bit_gather(compiler):
    """The last has scales of another form, so it follows the gather, and needs the rows' scales."""
    x = data.integers((5, 256), BF16, 0).clamp(-2, 2) * 224
    forms = (128, 128), (128, 128), (128, 1)
    b, scales, exact = zip(
        *(scaled.operand((256, 136 - i), form, i, CPU) for i, form in enumerate(forms)), strict=True
    )
    with mirror(compiler, SMALL) as (_, group):
        results = distmm.all_gather_matmul(x, b, group, scale_b=scales)
    for result, weight in zip(results, exact, strict=True):
        data.assert_same(result, (x.double().repeat(RANKS, 1) @ weight).to(BF16))


@pytest.mark.every_architecture
def test_a_norm_emits_fp8(compiler):
    with mirror(compiler, SMALL, steps=1) as (gpu, group):
        for m, n in ((3, 328), (2, 77)):
            a, b, _ = gpu.operands(2, m, n)
            options = {"weight": gpu.draw(n), "norm_bias": gpu.draw(n), "norm": "layer"}
            y, _ = distmm.matmul_all_reduce_norm(a, b, group, **options)
            pair, _ = distmm.matmul_all_reduce_norm(a, b, group, quantize=True, **options)
            scaled.assert_same_pair(pair, scaled.quantized(y))


def test_a_norms_fp8_rows_may_start_within_a_threads_vector(compiler):
    options = {"weight": torch.ones(128), "out_dtype": FP32, "wire_dtype": BF16}
    out = (torch.zeros(3, 132).to(FP8)[:, :128], None), None
    with mirror(compiler, SMALL, steps=1) as (gpu, group):
        (a,), b, _ = gpu.operands(1, 3, 128)
        pair, _ = distmm.matmul_all_reduce_norm(a, b, group, quantize=True, out=out, **options)
        expected, _ = distmm.matmul_all_reduce_norm(a, b, group, quantize=True, **options)
    scaled.assert_same_pair(pair, expected)


def test_the_kernel_that_quantises(compiler):
    with Machine(compiler, 0, [2], eager=True) as machine:
        for layout in data.LAYOUTS:
            x = data.laid_out(data.normal((2, 5, 328), BF16, 0), layout, CPU)
            x[0, 0, :128], x[1, 1, 300] = 0, torch.nan
            RowQuantizer(machine.current, BF16)(x, *(found := new_results(x, (1, 128))))
            scaled.assert_same_pair(found, scaled.quantized(x))


FAULTS = {
    "the result read before it has landed": fault(
        accumulating,
        race("write by a TMA load", "by thread"),
        ("writers/accumulating_store.cuh", r"wait_or_trap\(c_tiles.landed.*", ""),
    ),
    "no wait for a's scales": fault(
        block_scaled,
        race("write by thread [^\n]*block_scales", "read by"),
        ("gemm/mainloop_sm90.cuh", r"kCopyingWarps \* kWarpSize", "0"),
        ("gemm/mainloop_sm90.cuh", r"ptx::mbarrier_arrive_after_copies\(landed\)", ""),
    ),
    "scales that are stored after their flag": fault(
        scaled_gather,
        race("write by thread [^\n]*gather_scales", "read by"),
        (
            "comm/gather_packets.cuh",
            r"(scales.land\(.*\n)((?:.*\n){4})",
            r"\2\1",
        ),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name])
