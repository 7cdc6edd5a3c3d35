"""Time distmm beside cuBLAS and the unfused pair, after checking each result."""

import argparse
import atexit
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

import distmm
from distmm.bench import (
    dense_layers,
    experts,
    held,
    host,
    latency,
    launched,
    local,
    lockstep,
    mirror,
    moe,
    report,
    slow_link,
    split,
    whole_layer,
)
from distmm.bench.collectives import COLLECTIVES
from distmm.bench.shapes import SHAPES, parse_shape
from distmm.bench.timing import Case, Row, Setup
from distmm.bench.topology import survey
from distmm.cli.options import add_device, positive

_ONE_GPU: dict[str, Any] = {
    "mirror": mirror.cases,
    "latency": latency.cases,
    "matmul": local.cases,
    "fp8": local.fp8_cases,
    "block-fp8": dense_layers.block_scaled_cases,
    "swiglu": dense_layers.swiglu_cases,
    "grouped": experts.cases,
    "moe": moe.cases,
    "moe-training": moe.training_cases,
    "moe-link": moe.link_cases,
    "whole-layer": whole_layer.cases,
    **{suite: partial(split.cases, suite) for suite in split.SUITES},
    "link": slow_link.cases,
    "held": held.cases,
    "host": host.cases,
}
_DEFAULT_FILE = Path("distmm-bench.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = (
        "mirror: the collectives on one rank of 8 with the whole GPU, and matmul, in CUDA graphs; "
        "latency: small collectives by each protocol, and through the host's memory; "
        "matmul: one GPU against cuBLAS; fp8: against torch._scaled_mm; block-fp8: with block "
        "scales, against that and DeepGEMM; swiglu: against cuBLAS and a compiled activation; "
        "grouped: experts' matmuls, against DeepGEMM and torch; moe: the whole layer, alone "
        "and on one rank of 8; moe-training: with its backward pass; moe-link: over PCIe; "
        "whole-layer: a decoder layer on one rank of 8, against compiled torch with no "
        "communication; split, all-reduce, norm, "
        "all-gather: the reduce-scatter and those operations, on concurrent ranks on shares of one "
        "GPU; link: overlap over PCIe; held: beside a kernel that holds some SMs; host: time in "
        "Python; ranks: every collective on the launched ranks. The default is ranks under a "
        "launcher or with no GPU, else the others"
    )
    parser.add_argument("--suite", nargs="+", choices=[*_ONE_GPU, "ranks"], help=suites)
    shapes = "one rank's products (default: those of common models)"
    parser.add_argument("--shape", nargs="+", type=parse_shape, metavar="MxNxK", help=shapes)
    parser.add_argument("--rounds", type=positive, default=15, help="default: %(default)s")
    operations = "run only these operations, in the suites mirror and ranks"
    parser.add_argument("--operation", nargs="+", choices=[*COLLECTIVES, "matmul"], help=operations)
    seed = "of the shapes that the suite mirror draws for matmul (default: %(default)s)"
    parser.add_argument("--seed", type=int, default=0, help=seed)
    skip = "leave out the baselines of the suite ranks whose names hold one of these words"
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help=skip)
    figures = f"write all the figures here (default with several ranks: {_DEFAULT_FILE})"
    parser.add_argument("--json", type=Path, metavar="FILE", help=figures)
    plot = "draw them in a .png or .svg (default with several ranks: a .png beside the figures)"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=plot)
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    if options.plot and not _can_draw():
        raise ValueError("--plot needs matplotlib; install distmm's plot extra")
    skip = launched.baselines_named(options.skip)
    for path in filter(None, (options.json, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    with distmm.init(device=options.device) as group:
        one_gpu = group.device.type == "cuda" and group.size == 1
        suites = options.suite or (list(_ONE_GPU) if one_gpu else ["ranks"])
        if not one_gpu and suites != ["ranks"]:
            raise ValueError(f"the suites {', '.join(_ONE_GPU)} need a GPU and plain python")
        operations = options.operation or ()
        if skip and "ranks" not in suites:
            raise ValueError("--skip is for --suite ranks")
        if operations and "ranks" not in suites and suites != ["mirror"]:
            raise ValueError("--operation is for --suite mirror or --suite ranks")
        if "matmul" in operations and "ranks" in suites:
            raise ValueError("--operation matmul is for --suite mirror, since it has no ranks")

        setup = Setup(group, options.shape or SHAPES, options.rounds, operations, options.seed)
        cases = [case for name in suites if name != "ranks" for case in _ONE_GPU[name](setup)]
        topology = ranks = None
        if "ranks" in suites:
            topology = survey(group)
            shapes = options.shape or launched.default_shapes(group, topology)
            ranks = launched.Suite(setup._replace(shapes=shapes), topology, skip)
            cases += ranks.cases(options.operation or list(COLLECTIVES))
        rows = _measure(group, cases, report.heading(setup, topology), options.json, options.plot)
        if ranks:
            ranks.close()
    status = int(any(launched.OURS in row.failed for row in rows))
    atexit.register(lockstep.exit_if_stranded, status)
    return status


def _can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _measure(
    group: distmm.Group,
    cases: list[Case],
    heading: dict[str, Any],
    figures: Path | None,
    plot: Path | None,
) -> list[Row]:
    """Every rank runs the cases, and rank 0 reports."""
    console = Console(highlight=False, markup=False, quiet=group.rank != 0)
    piped = group.size > 1 and not console.is_terminal  # as launchers do with the output
    if piped:  # rich would assume 80 columns
        console.width = max(console.width, 180)
    if group.size > 1:
        figures = figures or _DEFAULT_FILE
        plot = plot or (figures.with_suffix(".png") if _can_draw() else None)
        if not plot:
            console.print("There will be no plot, since matplotlib is not installed.")
    rows: list[Row] = []

    def save() -> None:
        if figures and group.rank == 0:
            report.write_json(figures, heading, rows, complete=len(rows) == len(cases))

    save()  # and after each case, so that a crash loses little
    with Progress(console=console, transient=True, auto_refresh=False) as progress:
        for case in progress.track(cases, description="Measuring"):
            rows.append(row := case())
            save()
            progress.refresh()
            if piped:
                console.print(f"[{len(rows)}/{len(cases)}] {row.table}, {row.case}")
            if group.device.type == "cuda":
                torch.cuda.empty_cache()
    report.show(console, rows)
    if warning := heading.get("warning"):
        console.print(warning)
    if plot and group.rank == 0:
        from distmm.bench.plot import draw

        draw(plot, rows, heading["hardware"], warning)
    for path in filter(None, (figures, plot)):
        console.print(f"Wrote {path}", soft_wrap=True)
    return rows
