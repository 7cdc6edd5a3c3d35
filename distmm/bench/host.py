"""Time on the host: of a call too small to hold it up, and of a compile."""

import secrets
import time
from dataclasses import replace
from functools import partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Contender, Row, Setup, interleave
from distmm.jit import nvrtc
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm90_tiles import TILES
from distmm.kernels.exchange import protocol_type
from distmm.kernels.scatter import reduction_build

_CALLS = 200


def cases(setup: Setup) -> list[Case]:
    calls = [partial(_measure, setup, name) for name in ("matmul", "matmul_reduce_scatter")]
    return [*calls, _compile]


def _compile() -> Row:
    dtype = torch.bfloat16
    protocol = protocol_type("NormOfAll", dtype, torch.float32, dtype, 2)  # it has the most code
    build = reduction_build(HOPPER, dtype, protocol, 2, TILES[0])
    build = replace(build, name=f"cold_{secrets.token_hex(8)}")  # NVRTC has a cache of its own
    start = time.perf_counter()
    nvrtc.compile_source(build.name, build.source(), "sm_90a")
    return Row(
        "cold compile", "matmul_all_reduce_norm", {}, {"seconds": time.perf_counter() - start}
    )


def _clock(contender: Contender) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        contender()
    return (time.perf_counter() - start) / _CALLS * 1e6


def _measure(setup: Setup, name: str) -> Row:
    a, b = Shape(64, 256, 256).operands(setup.group.device, torch.bfloat16)
    ours = partial(getattr(distmm, name), a, b, *([] if name == "matmul" else [setup.group]))
    require_agreement(ours(), a @ b, name)
    times = interleave({"distmm": ours, "torch.mm": partial(torch.mm, a, b)}, setup.rounds, _clock)
    ratios = {"time over torch.mm": times["distmm"].median / times["torch.mm"].median}
    return Row("host time of a repeated call", name, times, ratios)
