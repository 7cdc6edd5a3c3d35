"""The Blackwell kernel and the simulator could share a misreading of the ISA. CUTLASS doesn't."""

import itertools
import os
import subprocess

import pytest
import torch
from support.launching import ROOT

from distmm.kernels import self_check
from distmm.kernels.arch.sm100 import BLACKWELL
from distmm.kernels.exchange import CPP_TYPES

from .compiler import HERE
from .machine import issued_mmas
from .test_tensor_memory import multiply
from .workloads import Product, check_matmul

WHEELS = ROOT / ".venv" / "cutlass"
START, LEADING = 0x3FFF, 0x3FFF << 16

pytestmark = pytest.mark.parametrize("compiler", [BLACKWELL], ids=["sm_100a"], indirect=True)


@pytest.fixture(scope="module")
def cutlass(first_compiler):
    if not WHEELS.is_dir() and "CI" not in os.environ:
        pytest.skip("CUTLASS's headers are not installed")
    cuda = WHEELS / "nvidia" / "cu13" / "include"
    folders = (WHEELS / "cutlass_library" / "source" / "include", cuda, cuda / "cccl")
    program = first_compiler.directory / "cutlass_facts"
    command = ["g++", "-std=c++17", "-w", *(f"-I{folder}" for folder in folders)]
    subprocess.run([*command, "-o", program, HERE / "cutlass_facts.cpp"], check=True)
    lines = subprocess.run(program, check=True, capture_output=True, text=True).stdout.splitlines()
    facts = {name: list(map(int, rest.split())) for name, rest in (x.split(":") for x in lines)}
    return lambda *words: facts[" ".join(map(str, words))]


@pytest.mark.parametrize(
    "case", [x for x in self_check.cases(BLACKWELL) if not x.epilogues], ids=str
)
def test_the_kernel_issues_the_same_descriptors(compiler, cutlass, case):
    dtype, tile, _ = case
    name, rows = CPP_TYPES[dtype], tile.rows * tile.cluster
    product = Product(1, rows, tile.cols, 256 // dtype.itemsize, dtype)
    for majors in itertools.product(range(dtype.itemsize), repeat=2):  # 0 is K, and 1 is M or N
        check_matmul(compiler, product, tile, 0, by_columns=(majors[0], not majors[1]))
        *operands, instructions = zip(*issued_mmas(compiler), strict=True)
        assert list(instructions) == 8 * cutlass("instruction", name, rows, tile.cols, *majors)
        sides = (tile.rows, tile.cols // tile.cluster)
        for issued, lines, major in zip(operands, sides, majors, strict=True):
            # A lone panel has no next one to give the distance to.
            kept = ~LEADING if major and lines == 64 else -1
            expected = [word & kept for word in cutlass("operand", name, lines, major)]
            for step in (issued[:4], issued[4:]):
                start = step[0] & START
                assert start * 16 % 1024 == 0
                assert [word - start & kept for word in step] == expected


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("rows", [64, 128])
def test_the_model_keeps_and_loads_each_sum_in_the_same_place(compiler, cutlass, blocks, rows):
    """Each sum is its own number, counted row by row."""
    a, b = torch.zeros(blocks * rows, 16), torch.zeros(64, 16)
    a[:, 0], a[:, 1], b[:, 0], b[:, 1] = torch.arange(len(a)), 1, 64, torch.arange(64)
    registers = multiply(compiler, *(x.bfloat16().view(blocks, -1, 16) for x in (a, b)))
    corners = (torch.arange(0, 128, 16)[:, None] << 16) + torch.arange(0, 64, 16)
    addresses = (corners[..., None] + torch.tensor(cutlass("load"))).flatten().tolist()
    for block, values in enumerate(registers):
        found = dict(zip(addresses, values.flatten().tolist(), strict=True))
        sums = [found[address] for address in cutlass("accumulator", blocks, rows)]
        assert sums == list(range(block * rows * 64, (block + 1) * rows * 64))
