"""`grouped_matmul` and its gradients, under the ISA's ordering rules."""

import random

import pytest
import torch
from support import data, writers
from support.experts import by_expert, check_bad_offsets, check_gradients, check_grouped, offsets_of
from support.machine import FULL
from support.scaled import FP8, FP32

import distmm
from distmm.kernels.tile import Tile

from .public import local
from .test_planted_faults import check_fault, fault, race
from .workloads import SMALL

BF16, CPU = torch.bfloat16, torch.device("cpu")
TALL = Tile(128, 128, 1)
UNEVEN = (0, 150, 0, 1, 64, 7)


def uneven(compiler, seed=0, tile=SMALL):
    with local(compiler, tile, seed, clusters=2):
        check_grouped(random.Random(seed), None, UNEVEN, 9, 136, 140, BF16, BF16, CPU)


@pytest.mark.every_architecture
def test_uneven_experts(compiler):
    for seed in range(3):
        uneven(compiler, seed)
    with local(compiler, SMALL):
        check_grouped(random.Random(0), None, (0, 1, 0) * 23, 0, 8, 8, BF16, BF16, CPU)
        check_bad_offsets(CPU)


@pytest.mark.every_architecture
def test_the_tiles_of_a_long_k_are_drawn(compiler):
    """The second call finds the queue as the first has left it."""
    with local(compiler, SMALL, clusters=2):
        for seed in range(2):
            check_grouped(random.Random(seed), None, (3, 0, 70, 1), 2, 72, 1544, BF16, BF16, CPU)


@pytest.mark.parametrize("k", [1, 72])
def test_experts_start_anywhere_in_an_a_whose_columns_are_contiguous(compiler, k):
    counts = 3, 0, 13
    a, b = data.integers((k, sum(counts)), BF16, 0).T, data.integers((len(counts), k, 8), BF16, 1)
    with local(compiler, SMALL):
        result = distmm.grouped_matmul(a, b, offsets_of(counts, CPU))
    data.assert_same(result, by_expert(a.double(), b.double(), counts).to(BF16))


@pytest.mark.every_architecture
def test_gradients(compiler):
    with local(compiler, SMALL, clusters=2):
        check_gradients(random.Random(0), UNEVEN, 9, 72, 80, BF16, CPU)


@pytest.mark.parametrize(
    ("name", "dtype", "accumulate"),
    [("swiglu", FP8, False), ("swiglu", BF16, True), (None, BF16, False)][: 3 if FULL else 2],
)
def test_a_warpgroup_with_no_rows_sits_out(compiler, name, dtype, accumulate):
    rng, forms = random.Random(1), ("blocks", "blocks", FP32)
    with local(compiler, TALL):
        for k, n in ((900, 128), (136, 256)):
            check_grouped(rng, name, UNEVEN, 3, k, n, dtype, BF16, CPU, accumulate, forms)


def test_a_users_writer(compiler, tmp_path):
    a, b = (data.integers(x, BF16, 0) for x in ((sum(UNEVEN), 72), (len(UNEVEN), 72, 200)))
    writer = writers.narrow_writer(tmp_path, 2)
    with local(compiler, Tile(64, 128, 1)):
        result = distmm.grouped_matmul(a, b, offsets_of(UNEVEN, CPU), writer=writer)
    expected = writers.narrowed(by_expert(a.double(), b.double(), UNEVEN), 2)
    data.assert_same(result, expected.to(BF16))


FAULTS = {
    "a tile read before it is published": fault(
        uneven,
        "data race|uninitialised|deadlock",
        ("gemm/grouped_scheduler.cuh", r"of_.scheduler.ring_.wait_filled\(at_\);", ""),
    ),
    "a tile replaced while it is read": fault(
        uneven,
        race("write by thread [^\n]*grouped_scheduler", "read by"),
        ("gemm/grouped_scheduler.cuh", r"of_.scheduler.ring_.wait_freed\(at_\);", ""),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name])
