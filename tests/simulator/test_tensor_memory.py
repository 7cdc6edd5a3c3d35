"""The simulator's tcgen05, where the product's kernels don't show it."""

import random

import pytest
import torch

from distmm.jit.build import Build
from distmm.jit.tensor_map import TensorMap
from distmm.kernels.exchange import CPP_TYPES

from .machine import Machine, ModelError
from .test_instructions import Probe, swizzle
from .workloads import integers

E4M3 = torch.float8_e4m3fn
MODES = {0: 0, 128: 2, 64: 4, 32: 6}  # by the swizzle's span


def run(compiler, entry, words, *values, blocks=1, prelude=""):
    includes, shared = ("kernels/tensor_memory.cuh",), "sizeof(ProbeShared)"
    build = Build("probe", includes, entry, (Probe,), "128", shared, blocks, prelude=prelude)
    with Machine(compiler, 0, [blocks]) as machine:
        machine.run(build, blocks, Probe(TensorMap(), words.data_ptr(), values))


def multiply(compiler, a, b, span=128, transposed=False, lane=0, negate=False):
    """`a` and `b` are [block, M or N, K]. Returns the registers, in the order that the probe says.

    The ISA gives each layout as a shape and strides, for (M or N, K).
    """
    (blocks, m, k), n, size = a.shape, b.shape[1], a.itemsize
    unit, width = 16 // size, (span or 16) // size
    leading, stride = 128, 1024  # in bytes
    if transposed:
        leading, stride = (span * k, span * 8) if span else (1024, 128)
    far, apart = leading // size, stride // size
    memory = torch.full((blocks, 2, 16384 // size), torch.nan).to(a.dtype)
    for block in range(blocks):
        for half, matrix in zip(memory[block], (a[block], b[block]), strict=True):
            if not transposed:
                shape, strides = (-1, 8, 2, unit), (apart, width, unit if span else far, 1)
            elif span:
                shape, strides = (-1, width, k // 8, 8), (far, 1, apart, width)
            else:
                shape, strides = (-1, unit, k // 8, 8), (apart, 1, far, unit)
            if transposed and len(matrix) < width:
                shape = (1, len(matrix), *shape[2:])
            parts = matrix.reshape(shape)
            half.as_strided(parts.shape, strides).copy_(parts)
    memory = swizzle(memory.view(torch.int16), span)
    descriptor = MODES[span] << 61 | 1 << 46 | stride // 16 << 32 | leading // 16 << 16
    instruction = blocks * m // 16 << 24 | blocks * n // 8 << 17 | 3 * transposed << 15 | 1 << 4
    instruction |= negate << 13 | (a.dtype == torch.bfloat16) * (1 << 7 | 1 << 10)
    entry = f"multiply_in_tensor_memory<{CPP_TYPES[a.dtype]}, {blocks}>"
    run(compiler, entry, memory, descriptor, descriptor + 1024, instruction, lane, blocks=blocks)
    return memory.view(torch.float32).view(blocks, 4, 2, 4, 32, 8)


def as_lanes(registers):
    """[lane, column] of one block."""
    # [warp, 16 lanes, 16 columns, thread / 4, thread % 4, 8 columns, 8 lanes, column]
    return registers.view(4, 2, 4, 8, 4, 2, 2, 2).permute(0, 1, 6, 3, 2, 5, 4, 7).reshape(128, 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=["bf16", "e4m3"])
@pytest.mark.parametrize("span", MODES)
@pytest.mark.parametrize("transposed", [False, True], ids=["K-major", "MN-major"])
def test_an_mma_reads_the_canonical_layouts(compiler, dtype, span, transposed):
    a, b = (integers(random.Random(rows), 1, rows, 32 // dtype.itemsize) for rows in (64, 32))
    registers = multiply(compiler, a.to(dtype), b.to(dtype), span, transposed, 16, negate=True)
    lanes = as_lanes(registers).view(4, 2, 16, 64)
    assert torch.equal(lanes[:, 1, :, :32].reshape(64, 32).double(), -a[0] @ b[0].T)
    assert lanes[:, 0].isnan().all() and lanes[..., 32:].isnan().all()


def test_every_e4m3_value_is_decoded(compiler):
    for codes in torch.arange(256, dtype=torch.uint8).view(2, 128):
        a, b = torch.zeros(1, 128, 32, dtype=torch.uint8), torch.ones(1, 8, 32).to(E4M3)
        a[0, :, 5] = codes
        found = as_lanes(multiply(compiler, a.view(E4M3), b))[:, 0]
        torch.testing.assert_close(found, codes.view(E4M3).float(), rtol=0, atol=0, equal_nan=True)


ALLOCATE = "if (t < 32) tcgen05_alloc<1>(d, 64); block_sync(); tcgen05_fence_after_sync();"
MMA = "tcgen05_mma<bf16, 1>(d, 1ull << 46 | 128, 1ull << 46 | 128, {}, false);"
M128_N32 = 8 << 24 | 4 << 17 | 1 << 4
MISUSES = {
    "a power of two": "if (t < 32) tcgen05_alloc<1>(d, 96);",
    "whole warp": "if (t < 16) tcgen05_alloc<1>(d, 32);",
    "permit was given up": f"if (t < 32) tcgen05_relinquish<1>(); {ALLOCATE}",
    "differ in .cta_group": f"{ALLOCATE} if (t < 32) tcgen05_dealloc<2>(d, 64);",
    "matches no allocation": f"{ALLOCATE} if (t < 32) tcgen05_dealloc<1>(d, 32);",
    "its own quarter": f"{ALLOCATE} tcgen05_load(sums, d);",
    "not allocated": f"{ALLOCATE} if (t < 32) tcgen05_load(sums, d - 8);",
    "has that shape": f"{ALLOCATE} if (t == 0) {MMA.format(M128_N32 + (8 << 24))}",
    "exits under": f"{ALLOCATE} if (t == 0) {MMA.format(M128_N32)}",
    # Two shapes make no pipeline.
    r"(?s)data race.*write by a tcgen05.mma.*write by a tcgen05.mma": (
        f"{ALLOCATE} auto& b = probe_shared().barrier; if (t == 0) {{ mbarrier_init(b, 1);"
        f"{MMA.format(M128_N32)} {MMA.format(M128_N32 + (4 << 17))} tcgen05_commit<1>(b);"
        "while (!mbarrier_try_wait(b, 0)) {} }"
    ),
}


@pytest.mark.parametrize("report", MISUSES, ids=lambda report: report[-24:])
def test_what_the_isa_leaves_undefined_is_reported(compiler, report):
    branches = " ".join(f"case {i}: {{ {body} break; }}" for i, body in enumerate(MISUSES.values()))
    prelude = (
        "using namespace ptx; void misuse(Probe const& p, int t = threadIdx.x) { float sums[8];"
        f"u32& d = *(u32*)probe_shared().bytes; switch (p.values[0]) {{ {branches} }} }}"
    )
    with pytest.raises(ModelError, match=report):
        run(compiler, "misuse", torch.zeros(1), list(MISUSES).index(report), prelude=prelude)
