"""Build the built-in kernels ahead of time, into the cache. Needs no GPU."""

import argparse
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import torch
from rich.progress import track

from distmm.cli.options import DTYPES, positive
from distmm.comm.device_link import BARRIER, DEPART
from distmm.comm.faults import MAX_RANKS
from distmm.errors import DistmmError
from distmm.jit import cache, driver, nvrtc
from distmm.jit.build import Build
from distmm.registry import OPERATIONS, REGISTRY, Device

_DTYPES = {**DTYPES, "float8_e4m3fn": torch.float8_e4m3fn}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operations = [operation.name for operation in OPERATIONS.values()]
    parser.add_argument("--arch", help="such as sm_90a (default: this machine's GPU, else sm_90a)")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="also write each kernel's .cubin, .ptx and .log here",
    )
    parser.add_argument(
        "--ranks",
        type=positive,
        nargs="+",
        choices=range(1, MAX_RANKS + 1),
        default=[MAX_RANKS],
        metavar="W",
        help=f"group sizes, from 1 to {MAX_RANKS} (default: {MAX_RANKS})",
    )
    parser.add_argument(
        "--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"], help="default: bfloat16"
    )
    parser.add_argument(
        "--operation",
        nargs="+",
        choices=operations,
        default=operations,
        metavar="NAME",
        help=f"of {', '.join(operations)} (default: all)",
    )


def run(options: argparse.Namespace) -> int:
    if reason := nvrtc.missing():
        raise DistmmError(reason)
    arch = _check_arch(options.arch)
    builds = {build.label: build for build in _builds(arch, options)}
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(lambda build: cache.compiled(build, arch), builds.values())
        for name, code in zip(builds, track(results, "Compiling", len(builds)), strict=True):
            if options.out:
                (options.out / f"{name}.cubin").write_bytes(code.cubin)
                (options.out / f"{name}.ptx").write_text(code.ptx)
                (options.out / f"{name}.log").write_text(code.log)
    major, minor = nvrtc.version()
    place = options.out or cache.directory()
    print(f"{len(builds)} kernels for {arch}, by NVRTC {major}.{minor}, are in {place}")
    return 0


def _check_arch(given: str | None) -> str:
    if given is None:
        return driver.gpu(0).arch if torch.cuda.is_available() else "sm_90a"
    known = [number for number in nvrtc.architectures() if number >= driver.OLDEST_CAPABILITY]
    match = re.fullmatch(r"sm_(\d+)a?", given)
    if not match or int(match[1]) not in known:
        raise ValueError(
            f"--arch is {given}; choose from {', '.join(map(driver.arch_name, known))}"
        )
    return driver.arch_name(int(match[1]))


def _builds(arch: str, options: argparse.Namespace) -> Iterator[Build]:
    yield from (BARRIER, DEPART)
    for name, operation, ranks in product(options.dtype, options.operation, options.ranks):
        for entry in REGISTRY.candidates(operation, Device("gpu", "cuda", arch)):
            fused = getattr(entry.kernel, "architecture", None)
            if entry.builtin and (fused is None or _DTYPES[name] in fused.dtypes):
                yield from entry.kernel.builds(operation, _DTYPES[name], ranks)
