"""`matmul` on the whole GPU: against cuBLAS, and in FP8 against `torch._scaled_mm`."""

from functools import partial
from typing import Any

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave


def cases(setup: Setup) -> list[Case]:
    return [partial(_plain, setup, shape) for shape in setup.shapes]


def fp8_cases(setup: Setup) -> list[Case]:
    """Those that torch takes."""
    has_fp8 = torch.cuda.get_device_capability(setup.group.device) >= (8, 9)
    shapes = [shape for shape in setup.shapes if has_fp8 and shape.n % 16 == shape.k % 16 == 0]
    return [partial(_fp8, setup, shape, each) for each in (False, True) for shape in shapes]


def _plain(setup: Setup, shape: Shape) -> Row:
    a, b = shape.operands(setup.group.device, torch.bfloat16)
    ways = {"distmm": partial(distmm.matmul, a, b), "cuBLAS": partial(torch.mm, a, b)}
    return _measure(setup, "matmul on one GPU", shape, ways)


def _fp8(setup: Setup, shape: Shape, per_row: bool) -> Row:
    """torch is at its default accuracy."""
    device = setup.group.device
    a, b = (x.to(torch.float8_e4m3fn) for x in shape.operands(device, torch.bfloat16))
    sizes = ((shape.m, 1), (1, shape.n)) if per_row else ((), ())
    scale_a, scale_b = (torch.rand(size, device=device) + 0.5 for size in sizes)
    ours = partial(distmm.matmul, a, b, scale_a=scale_a, scale_b=scale_b)
    torchs = partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
    table = f"FP8 matmul, scaled {'by row and column' if per_row else 'by tensor'}"
    return _measure(setup, table, shape, {"distmm": ours, "_scaled_mm": torchs})


def _measure(setup: Setup, table: str, shape: Shape, ways: dict[str, Any]) -> Row:
    out = torch.full(shape[:2], torch.nan, dtype=torch.bfloat16, device=setup.group.device)
    ours, theirs = ways.values()
    require_agreement(ours(out=out), theirs(), f"{table}, at {shape},")
    contenders = {name: partial(way, out=out) for name, way in ways.items()}
    times = interleave(contenders, setup.rounds, gpu_clock())
    ours, theirs = (time.median for time in times.values())
    return Row(table, str(shape), times, {"speed-up": theirs / ours}, shape.size_class)
