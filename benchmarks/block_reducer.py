"""Times BlockReducer beside cub::BlockReduce plus a broadcast. Needs a GPU and nvcc.

Each kernel is a chain of reductions, each fed by the one before. With one block an SM, that
measures a call's latency; with every SM full of blocks, its throughput.
"""

import ctypes
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from distmm.jit.build import include_directory
from distmm.jit.driver import Gpu, check, gpu

CALLS = 1000
SAMPLES = 11

SIDES = {
    "ours": "Ours<ReducePath::by_size>",
    "shuffle": "Ours<ReducePath::shuffle>",
    "tree": "Ours<ReducePath::tree>",
    "CUB": "Cub",
}
WORKLOADS = {
    "sum, float": "SumOf<float>",
    "sum, double": "SumOf<double>",
    "sum, u32": "SumOf<u32>",
    "max, float": "MaxOfFloat",
    "Welford": "Moments",
    "ArgMax": "Largest",
    "OnlineSoftmax": "Softmax",
}


@dataclass(frozen=True)
class Row:
    """One workload at one block size, and the sides to compare. CUB is the last."""

    label: str
    workload: str
    threads: int
    sides: tuple[str, ...]

    def kernel(self, side: str) -> str:
        return "_".join([side, str(self.threads), "".join(filter(str.isalnum, self.workload))])


AGAINST_CUB = [
    [Row(label, workload, threads, ("ours", "CUB")) for label, workload in WORKLOADS.items()]
    for threads in (32, 128, 256, 1024)
]
BY_WORDS = [
    Row(str(words), f"SumOfWords<{words}>", 256, ("shuffle", "tree", "CUB"))
    for words in (1, 2, 3, 4, 5, 6, 8, 12, 16)
]


def compile_rows(rows: Sequence[Row], arch: str) -> bytes:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
    if nvcc is None:
        raise SystemExit("nvcc was not found: put it on PATH, or set CUDA_HOME")
    kernels = [
        f'extern "C" __global__ void __launch_bounds__({row.threads}) {row.kernel(side)}'
        "(const float* inputs, double* outputs, int calls) {"
        f" chain<{row.threads}, {row.workload}, {SIDES[side]}>(inputs, outputs, calls); }}"
        for row in rows
        for side in row.sides
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "chains.cu"), Path(folder, "chains.cubin")
        source.write_text("\n".join(['#include "block_reducer.cuh"', *kernels]))
        includes = [f"-I{include_directory()}", f"-I{Path(__file__).resolve().parent}"]
        options = ["-std=c++20", f"-arch={arch}", "-cubin", *includes]
        subprocess.run([nvcc, *options, "-o", cubin, source], check=True)
        return cubin.read_bytes()


def measure(module: Any, row: Row, blocks: int) -> list[float]:
    """Each side's median nanoseconds for a call in every block, once its results match CUB's."""
    inputs = torch.rand(blocks, row.threads, device="cuda") * 1024
    outputs = torch.empty_like(inputs, dtype=torch.float64)
    functions = [check(cu.cuModuleGetFunction(module, row.kernel(s).encode())) for s in row.sides]
    stream = torch.cuda.current_stream().cuda_stream

    def launch(function: Any, calls: int) -> None:
        values = (inputs.data_ptr(), outputs.data_ptr(), calls)
        arguments = (values, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int))
        check(cu.cuLaunchKernel(function, blocks, 1, 1, row.threads, 1, 1, 0, stream, arguments, 0))

    def results(function: Any) -> torch.Tensor:
        outputs.fill_(torch.nan)
        launch(function, CALLS)
        return outputs.cpu()

    expected = results(functions[-1])
    for side, function in zip(row.sides[:-1], functions, strict=False):
        if not torch.allclose(results(function), expected, rtol=1e-5, atol=0):
            raise SystemExit(f"{row.kernel(side)} disagrees with CUB")

    # The samples queue behind a long launch, so that none of them includes a wait for the host.
    launch(functions[-1], 20 * CALLS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES * len(functions) + 1)]
    events[0].record()
    for function, event in zip(functions * SAMPLES, events[1:], strict=True):
        launch(function, CALLS)
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) * 1e6 / CALLS for start, end in pairwise(events)]
    return [statistics.median(times[i :: len(functions)]) for i in range(len(functions))]


def measure_both(device: Gpu, module: Any, row: Row) -> tuple[list[float], list[float]]:
    """With one block an SM, and with as many as an SM has threads for."""
    sm_threads = torch.cuda.get_device_properties(device.index).max_threads_per_multi_processor
    full = device.sm_count * min(sm_threads // row.threads, 32)
    return measure(module, row, device.sm_count), measure(module, row, full)


def print_table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    print(f"\n{title}\n")
    for line in (header, ["-" * width for width in widths], *lines):
        print("|", " | ".join(map(str.rjust, line, widths)), "|")


def report_against_cub(device: Gpu, modules: Sequence[Any]) -> None:
    lines = []
    for module, rows in zip(modules, AGAINST_CUB, strict=True):
        for row in rows:
            line = [row.label, str(row.threads)]
            for ours, cub in measure_both(device, module, row):
                line += [f"{ours:.1f}", f"{cub:.1f}", f"{cub / ours:.2f}x"]
            lines.append(line)
    header = ["reduction", "threads", "1 block: ours", "CUB", "speed-up"]
    print_table("Against CUB", [*header, "full: ours", "CUB", "speed-up"], lines)


def report_paths(device: Gpu, module: Any) -> None:
    times = [measure_both(device, module, row) for row in BY_WORDS]
    lines = [
        [row.label, *(f"{time:.1f}" for time in alone + full)]
        for row, (alone, full) in zip(BY_WORDS, times, strict=True)
    ]
    header = ["words", "1 block: shuffle", "tree", "CUB", "full: shuffle", "tree", "CUB"]
    print_table(f"The two paths, summing floats in {BY_WORDS[0].threads} threads", header, lines)
    print()
    for load, column in zip(("1 block", "full"), zip(*times, strict=True), strict=True):
        wins = [r.label for r, t in zip(BY_WORDS, column, strict=True) if t[1] < t[0]]
        print(f"{load}: the tree is faster at these word counts: {', '.join(wins) or 'none'}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.manual_seed(0)
    device = gpu(torch.cuda.current_device())
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda r: compile_rows(r, device.arch), [*AGAINST_CUB, BY_WORDS]))
    print(f"{device.model}: nanoseconds a call, median of {SAMPLES} interleaved chains of {CALLS}")
    with device.current():
        *modules, by_words = (check(cu.cuModuleLoadData(cubin)) for cubin in cubins)
        report_against_cub(device, modules)
        report_paths(device, by_words)


if __name__ == "__main__":
    main()
