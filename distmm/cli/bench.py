"""Time distmm beside cuBLAS and the unfused pair, after checking each result."""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

import distmm
from distmm.bench import host, launched, local, report, slow_link, split
from distmm.bench.shapes import SHAPES, parse_shape
from distmm.bench.timing import Row, Setup
from distmm.cli.options import add_device, positive

_ONE_GPU: dict[str, Any] = {
    "matmul": local.cases,
    "fp8": local.fp8_cases,
    **{suite: partial(split.cases, suite) for suite in split.SUITES},
    "link": slow_link.cases,
    "host": host.cases,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = (
        "matmul: one GPU against cuBLAS; fp8: against torch._scaled_mm; split, all-reduce, norm, "
        "all-gather: the reduce-scatter and those operations, on concurrent ranks on shares of one "
        "GPU; link: overlap over PCIe; host: time in Python; ranks: the launched ranks. The "
        "default is ranks under a launcher or with no GPU, else the others"
    )
    parser.add_argument("--suite", nargs="+", choices=[*_ONE_GPU, "ranks"], help=suites)
    shapes = "one rank's products (default: those of common models)"
    parser.add_argument("--shape", nargs="+", type=parse_shape, metavar="MxNxK", help=shapes)
    parser.add_argument("--rounds", type=positive, default=15, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all the figures here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them in a .png or .svg")
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install distmm's plot extra")
    for path in filter(None, (options.json, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    with distmm.init(device=options.device) as group:
        on_gpu = group.device.type == "cuda"
        one_gpu = on_gpu and group.size == 1
        suites = options.suite or (list(_ONE_GPU) if one_gpu else ["ranks"])
        if not one_gpu and suites != ["ranks"]:
            raise ValueError(f"the suites {', '.join(_ONE_GPU)} need a GPU and plain python")
        shapes = options.shape or (SHAPES if on_gpu else launched.CPU_SHAPES)
        setup = Setup(group, shapes, options.rounds)
        cases = [case for name in suites for case in _ONE_GPU.get(name, launched.cases)(setup)]

        console = Console(highlight=False, markup=False, quiet=group.rank != 0)
        rows: list[Row] = []
        with Progress(console=console, transient=True, auto_refresh=False) as progress:
            for case in progress.track(cases, description="Measuring"):
                rows.append(case())
                progress.refresh()
                if on_gpu:
                    torch.cuda.empty_cache()
        if group.rank == 0:
            report.show(console, rows)
            if options.json:
                report.write_json(options.json, rows, setup)
            if options.plot:
                from distmm.bench.plot import draw

                draw(options.plot, rows, report.hardware(group.device))
    return 0
