"""`matmul` on e4m3 operands against `torch._scaled_mm` at its default accuracy."""

from functools import partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave

_FIRST_CAPABILITY = (8, 9)
_MULTIPLE = 16  # of N and K, which is all that torch takes


def cases(setup: Setup) -> list[Case]:
    if torch.cuda.get_device_capability(setup.group.device) < _FIRST_CAPABILITY:
        return []
    shapes = [shape for shape in setup.shapes if shape.n % _MULTIPLE == shape.k % _MULTIPLE == 0]
    return [partial(_measure, setup, shape, each) for each in (False, True) for shape in shapes]


def _measure(setup: Setup, shape: Shape, per_row: bool) -> Row:
    device = setup.group.device
    a, b = (x.to(torch.float8_e4m3fn) for x in shape.operands(device, torch.bfloat16))
    sizes = ((shape.m, 1), (1, shape.n)) if per_row else ((), ())
    scale_a, scale_b = (torch.rand(size, device=device) + 0.5 for size in sizes)
    out = torch.full((shape.m, shape.n), torch.nan, dtype=torch.bfloat16, device=device)
    ours = partial(distmm.matmul, a, b, scale_a=scale_a, scale_b=scale_b, out=out)
    torchs = partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=out.dtype)
    require_agreement(ours(), torchs(), f"FP8 matmul at {shape}")
    contenders = {"distmm": ours, "_scaled_mm": partial(torchs, out=out)}
    times = interleave(contenders, setup.rounds, gpu_clock())
    ratios = {"speed-up": times["_scaled_mm"].median / times["distmm"].median}
    table = f"FP8 matmul, scaled {'by row and column' if per_row else 'by tensor'}"
    return Row(table, str(shape), times, ratios, shape.size_class)
