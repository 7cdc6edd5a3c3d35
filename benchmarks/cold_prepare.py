"""How long `prepare` takes for one rank's share of a Llama 70B layer, with no kernel compiled.

It needs one Hopper GPU.

python benchmarks/cold_prepare.py
"""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import distmm
from distmm.bench.shapes import Shape

RANKS, ROWS = 8, 8192
# Each collective, with the N and the K of the rank's weight.
LAYER: tuple[tuple[Callable[..., Any], int, int], ...] = (
    (distmm.all_gather_matmul, 1280, 8192),
    (distmm.matmul_reduce_scatter, 8192, 1024),
    (distmm.all_gather_matmul, 7168, 8192),
    (distmm.matmul_reduce_scatter, 8192, 3584),
)


def seconds(group: distmm.Group, function: Callable[..., Any], n: int, k: int) -> float:
    rows = ROWS // RANKS if function is distmm.all_gather_matmul else ROWS
    a, b = Shape(rows, n, k).operands(group.device, torch.bfloat16)
    start = time.perf_counter()
    group.prepare(function, a, b, group)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        # NVRTC has a cache of its own.
        os.environ.update(DISTMM_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        with distmm.testing.mirror(RANKS) as group:
            times = [seconds(group, *call) for call in LAYER]
    print(torch.cuda.get_device_name(), "with", len(os.sched_getaffinity(0)), "CPU cores")
    for (function, n, k), taken in zip(LAYER, times, strict=True):
        print(f"{function.__name__}, N = {n}, K = {k}: {taken:.1f} s")
    print(f"In all: {sum(times):.1f} s")


if __name__ == "__main__":
    main()
