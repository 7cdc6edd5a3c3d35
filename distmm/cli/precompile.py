"""Build the built-in kernels, or check and build a writer's, into the cache. Needs no GPU."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from rich.progress import track

from distmm.cli.options import DTYPES
from distmm.comm import nccl_transport
from distmm.comm.device_link import BARRIER, DEPART
from distmm.comm.faults import MAX_RANKS
from distmm.core.writer import Writer
from distmm.errors import DistmmError
from distmm.jit import cache, driver, nvrtc
from distmm.jit.build import Build
from distmm.kernels.user_writer import PEERS_HEADER
from distmm.registry import OPERATIONS, REGISTRY, Device

_DTYPES = {**DTYPES, "float8_e4m3fn": torch.float8_e4m3fn}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [operation.name for operation in OPERATIONS.values()]
    add("--arch", help="such as sm_90a (default: this machine's GPU, else sm_90a)")
    add("--out", type=Path, metavar="DIR", help="also write each .cubin, .ptx and .log here")
    sizes, text = range(1, MAX_RANKS + 1), f"group sizes, from 1 to {MAX_RANKS} (the default)"
    add("--ranks", type=int, nargs="+", choices=sizes, default=[MAX_RANKS], metavar="W", help=text)
    add("--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"], help="default: bfloat16")
    text = f"of {', '.join(names)} (default: all)"
    add("--operation", nargs="+", choices=names, default=names, metavar="NAME", help=text)
    text = "build this writer's kernels, in place of the built-in ones"
    add("--writer", nargs=2, metavar=("HEADER", "TYPE"), help=text)


def run(options: argparse.Namespace) -> int:
    if reason := nvrtc.missing():
        raise DistmmError(reason)
    arch = _check_arch(options.arch)
    found = (_writer_builds if options.writer else _builds)(arch, options)
    builds = {build.label: build for build in found}
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    results = track(cache.compile_all(builds.values(), arch), "Compiling", len(builds))
    for name, code in zip(builds, results, strict=True):
        if options.writer and (spill := re.search(r"\b[1-9]\d* bytes spill stores", code.log)):
            print(f"{name} runs out of registers, which may slow it: {spill[0]}")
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
        choices = ", ".join(map(driver.arch_name, known))
        raise ValueError(f"--arch is {given}; choose from {choices}")
    return driver.arch_name(int(match[1]))


def _builds(arch: str, options: argparse.Namespace) -> Iterator[Build]:
    yield from (BARRIER, DEPART, *nccl_transport.BUILDS)
    for name, operation, ranks in product(options.dtype, options.operation, options.ranks):
        for entry in REGISTRY.candidates(operation, Device("gpu", "cuda", arch)):
            fused = getattr(entry.kernel, "architecture", None)
            if entry.builtin and (fused is None or _DTYPES[name] in fused.dtypes):
                yield from entry.kernel.builds(operation, _DTYPES[name], ranks)


def _writer_builds(arch: str, options: argparse.Namespace) -> list[Build]:
    """For the chosen operations that take its kind of writer."""
    code = replace(Writer(*options.writer)._code, described=False)
    sends = f'#include "{PEERS_HEADER}"' in code.text or f"<{PEERS_HEADER}>" in code.text
    takers = [
        operation.name
        for operation in OPERATIONS.values()
        if "writer" in operation.arguments and sends == (operation.name == "matmul_reduce_scatter")
    ]
    builds: list[Build] = []
    for name, operation, ranks in product(options.dtype, takers, options.ranks):
        for entry in REGISTRY.candidates(operation, Device("gpu", "cuda", arch)):
            fused = entry.builtin and getattr(entry.kernel, "architecture", None)
            if fused and operation in options.operation and _DTYPES[name] in fused.dtypes:
                try:
                    builds += entry.kernel.writer_builds(code, _DTYPES[name], ranks)
                except TypeError as error:  # a broken contract
                    raise DistmmError(str(error)) from None
    if not builds:
        raise ValueError(
            f"no kernel takes that --writer with this --arch, --dtype and --operation. It is for "
            f"{' and '.join(takers)}, on sm_90a or sm_100a, with 16-bit or FP8 operands"
        )
    return builds
