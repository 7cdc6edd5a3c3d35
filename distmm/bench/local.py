"""`matmul` against cuBLAS, on the whole GPU."""

from functools import partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave


def cases(setup: Setup) -> list[Case]:
    return [partial(_measure, setup, shape) for shape in setup.shapes]


def _measure(setup: Setup, shape: Shape) -> Row:
    a, b = shape.operands(setup.group.device, torch.bfloat16)
    out = a.new_full((shape.m, shape.n), torch.nan)
    require_agreement(distmm.matmul(a, b, out=out), a @ b, f"matmul at {shape}")
    contenders = {
        "distmm": lambda: distmm.matmul(a, b, out=out),
        "cuBLAS": lambda: torch.mm(a, b, out=out),
    }
    times = interleave(contenders, setup.rounds, gpu_clock())
    ratios = {"speed-up": times["cuBLAS"].median / times["distmm"].median}
    return Row("matmul on one GPU", str(shape), times, ratios, shape.size_class)
