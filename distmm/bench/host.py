"""Time on the host: of calls too small to hold it up, and of a compile."""

import itertools
import secrets
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import distmm
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Contender, Row, Setup, interleave
from distmm.jit import nvrtc
from distmm.registry import OPERATIONS

_CALLS = 100
_KINDS = _REPEATED, _TRACKED, _NEW = "a repeated call", "a call with gradients", "a new M"
# cuBLAS keeps its choice for each shape, so each case has an N of its own.
_widths = itertools.count(256, 64)


def cases(setup: Setup) -> list[Case]:
    dense = [f for f, x in OPERATIONS.items() if x.lead == "a" and "offsets" not in x.arguments]
    return [*(partial(_measure, setup, f, kind) for kind in _KINDS for f in dense), _compile]


def _compile() -> Row:
    name = "matmul_all_reduce_norm"
    kernel = distmm.select(name, distmm.Device("gpu", "cuda", "sm_90a"))
    _, build, *_ = kernel.builds(name, torch.bfloat16, 2)  # it has the most code
    build = replace(build, name=f"cold_{secrets.token_hex(8)}")  # NVRTC has a cache of its own
    start = time.perf_counter()
    nvrtc.compile_source(build.name, build.source(), "sm_90a")
    return Row("cold compile", name, {}, {"seconds": time.perf_counter() - start})


def _clock(contender: Contender) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        contender()
    return (time.perf_counter() - start) / _CALLS * 1e6


def _measure(setup: Setup, function: Any, kind: str) -> Row:
    group, name = setup.group, function.__name__
    shape = Shape((setup.rounds + 2) * _CALLS if kind == _NEW else 64, next(_widths), 256)
    operands = shape.operands(group.device, torch.bfloat16)
    a, b = (x.requires_grad_(kind == _TRACKED) for x in operands)
    others = (b,) if function is distmm.matmul else (b, group)
    named = {"weight": a.new_ones(shape.n)} if name.endswith("_norm") else {}
    group.prepare(function, a, *others, **named)
    order = torch.randperm(shape.m, generator=torch.Generator().manual_seed(0)).tolist()
    inputs = [a[: m + 1] for m in order] if kind == _NEW else [a]
    ours, torchs = itertools.cycle(inputs), itertools.cycle(inputs)
    contenders: dict[str, Contender] = {
        "distmm": lambda: function(next(ours), *others, **named),
        "torch.mm": lambda: torch.mm(next(torchs), b),
    }
    times = interleave(contenders, setup.rounds, _clock)
    ratios = {"time over torch.mm": times["distmm"].median / times["torch.mm"].median}
    return Row(f"host time of {kind}", name, times, ratios)
