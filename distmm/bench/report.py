"""The figures as tables and as JSON, with what they were measured on."""

import importlib.metadata
import json
import platform
import re
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import distmm
from distmm.bench.timing import Row, Setup
from distmm.jit import driver, nvrtc


def tables(rows: Sequence[Row]) -> dict[str, list[Row]]:
    grouped: dict[str, list[Row]] = {}
    for row in rows:
        grouped.setdefault(row.table, []).append(row)
    return grouped


def show(console: Console, rows: Sequence[Row]) -> None:
    for title, members in tables(rows).items():
        first = members[0]
        table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("case", overflow="fold", min_width=16)
        for name in (*(f"{name} µs" for name in first.times), *first.ratios):
            table.add_column(name, justify="right", overflow="fold")
        for row in members:
            times = (f"{t.median:.1f} ±{(t.high - t.low) / 2:.1f}" for t in row.times.values())
            table.add_row(row.case, *times, *(f"{ratio:.3f}" for ratio in row.ratios.values()))
        table.add_section()
        for summary, means in _geometric_means(members):
            blanks = [""] * len(first.times)
            table.add_row(f"mean, {summary}", *blanks, *(f"{mean:.3f}" for mean in means))
        console.print(table)
    if any(row.times for row in rows):
        console.print("Times are medians ± half the interquartile range. Means are geometric.")


def write_json(path: Path, rows: Sequence[Row], setup: Setup) -> None:
    document = {
        "hardware": hardware(setup.group.device),
        "versions": versions(),
        "commit": _commit(),
        "rounds": setup.rounds,
        "rows": [
            {**asdict(row), "times": {name: time._asdict() for name, time in row.times.items()}}
            for row in rows
        ],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return driver.gpu(device.index).model
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def versions() -> dict[str, str]:
    found = {"distmm": distmm.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    for package in ("cuda-bindings", "mpi4py"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    found["NVRTC"] = "not installed" if nvrtc.missing() else ".".join(map(str, nvrtc.version()))
    found["CUDA driver"] = "no GPU"
    if torch.cuda.is_available():
        number = driver.version()
        found["CUDA driver"] = f"{number // 1000}.{number % 1000 // 10}"
    return found


def _geometric_means(rows: Sequence[Row]) -> Iterator[tuple[str, list[float]]]:
    for summary in dict.fromkeys(row.summary for row in rows if row.summary):
        columns = zip(*(row.ratios.values() for row in rows if row.summary == summary), strict=True)
        yield summary, [statistics.geometric_mean(column) for column in columns]


def _commit() -> str | None:
    """Of the checkout that distmm runs from, if it does."""
    root = Path(distmm.__file__).resolve().parent.parent
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return None
