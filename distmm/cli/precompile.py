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
from distmm.kernels.call import accumulator
from distmm.kernels.exchange import protocol_type
from distmm.kernels.families import ARCHITECTURES
from distmm.kernels.fused.all_gather import all_gather_build
from distmm.kernels.fused.family import Architecture
from distmm.kernels.fused.matmul import matmul_build
from distmm.kernels.fused.reduction import reduction_build
from distmm.kernels.gather import gather_build
from distmm.kernels.portable import scatter_build
from distmm.ops.arguments import check_out_dtype

_DTYPES = {**DTYPES, "e4m3": torch.float8_e4m3fn}
# Of csrc/comm/reductions.cuh. A small all-reduce runs the reduce-scatter's kernel.
_PROTOCOLS = {
    "matmul_reduce_scatter": ("SumOfShard",),
    "matmul_reduce_scatter_norm": ("NormOfShard",),
    "matmul_all_reduce": ("SumOfShard", "SumOfAll"),
    "matmul_all_reduce_norm": ("NormOfShard", "NormOfAll"),
}
_SUFFIXES = {"SumOfShard": "", "NormOfShard": "_norm", "SumOfAll": "_all", "NormOfAll": "_all_norm"}
_OPERATIONS = ["matmul", *_PROTOCOLS, "all_gather_matmul"]
_DTYPES = {**DTYPES, "float8_e4m3fn": torch.float8_e4m3fn}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        choices=_OPERATIONS,
        default=_OPERATIONS,
        metavar="NAME",
        help=f"of {', '.join(_OPERATIONS)} (default: all)",
    )


def run(options: argparse.Namespace) -> int:
    if reason := nvrtc.missing():
        raise DistmmError(reason)
    arch = _check_arch(options.arch)
    builds = dict(_builds(arch, options))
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


def _builds(arch: str, options: argparse.Namespace) -> Iterator[tuple[str, Build]]:
    yield "meet", BARRIER
    yield "depart", DEPART
    for name, operation in product(options.dtype, options.operation):
        dtype = _DTYPES[name]
        out = check_out_dtype(None, dtype)
        architecture = ARCHITECTURES.get(arch)
        if architecture and dtype not in architecture.dtypes:
            architecture = None
        if architecture and operation == "matmul":
            for tile in architecture.local_tiles(dtype):
                yield f"matmul-{name}-{tile.name}", matmul_build(architecture, dtype, out, tile)
        if architecture and operation == "all_gather_matmul":
            fitting = filter(architecture.spares_registers, architecture.tiles(dtype, sends=False))
            for tile, ranks in product(fitting, options.ranks):
                build = all_gather_build(architecture, dtype, out, ranks, tile)
                yield f"all_gather-{name}-{tile.name}-{ranks}ranks", build
        for ranks in options.ranks:
            if operation == "all_gather_matmul":
                yield f"gather-{ranks}ranks", gather_build(ranks)
            yield from _reductions(architecture, name, operation, ranks)


def _reductions(
    architecture: Architecture | None, name: str, operation: str, ranks: int
) -> Iterator[tuple[str, Build]]:
    dtype = _DTYPES[name]
    out = check_out_dtype(None, dtype)
    for kind in _PROTOCOLS.get(operation, ()):
        if kind.endswith("OfAll") and ranks == 1:
            continue
        protocol = protocol_type(kind, out, accumulator(dtype), out, ranks)
        suffix = _SUFFIXES[kind]
        yield f"scatter{suffix}-{name}-{ranks}ranks", scatter_build(protocol)
        if architecture is None:
            continue
        for tile in architecture.tiles(dtype, sends=True):
            if kind == "SumOfShard" or architecture.spares_registers(tile):
                build = reduction_build(architecture, dtype, protocol, ranks, tile)
                yield f"reduce_scatter{suffix}-{name}-{tile.name}-{ranks}ranks", build
