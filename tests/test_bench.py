"""`distmm bench`: what it checks, what it survives, and what it writes."""

import io
import json
import random
import sys

import pytest
from rich.console import Console
from support.launching import PROGRAMS, launch, run
from support.machine import FULL

from distmm.bench import layers, report, topology
from distmm.bench.timing import Row, Time
from distmm.cli.main import main
from distmm.registry import OPERATIONS

COLLECTIVES = {x.name for x in OPERATIONS.values() if x.collective and x.lead == "a"}
BENCH = ("-m", "distmm", "bench")


def by_operation(document):
    return {row["details"]["operation"]: row for row in document["rows"]}


@pytest.mark.parametrize(
    ("launcher", "baseline"), [("mpirun", "MPI"), *[("torchrun", "gloo")] * FULL]
)
def test_it_times_every_collective_and_writes_both_files(tmp_path, launcher, baseline):
    launch(launcher, 2, *BENCH, "--device", "cpu", "--shape", "63x32x16", cwd=tmp_path)
    document = json.loads((tmp_path / "distmm-bench.json").read_text())
    rows = by_operation(document)
    assert set(rows) == COLLECTIVES and document["complete"] and not document["warning"]
    assert document["topology"]["links"] == [["same host"] * 2] * 2
    assert rows["matmul_reduce_scatter"]["case"] == "64x32x16"
    for row in rows.values():
        assert list(row["times"]) == ["distmm", f"mm + {baseline}"]
        assert all(0 < t["low"] <= t["median"] <= t["high"] for t in row["times"].values())
    assert (tmp_path / "distmm-bench.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_that_go_wrong_on_one_rank(tmp_path):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    options = ["--shape", "64x32x16", "--rounds", 1, "--json", figures, "--plot", plot]
    program = PROGRAMS / "bench_with_faults.py"
    status, output = launch("torchrun", 2, program, *options, check=False, timeout=120)
    document = json.loads(figures.read_text())
    rows = by_operation(document)
    assert status != 0 and document["complete"] and "<svg" in plot.read_text(), output

    row = rows["matmul_reduce_scatter"]
    assert row["skipped"] == {"raises": "on rank 1: not on this rank"}
    assert row["failed"]["stale"].startswith("on rank 1: skewed call 0 is wrong")
    assert list(row["times"]) == ["distmm", "mm + gloo"]

    row = rows["matmul_reduce_scatter_norm"]
    assert "is wrong, by 0.00" in row["failed"]["distmm"] and not row["times"]
    assert "FAILED: distmm in matmul_reduce_scatter_norm" in output

    # gloo's ranks are out of step from the all-reduce on, but distmm's are not.
    assert rows["matmul_all_reduce"]["skipped"]["deserts"] == "on rank 1: not on this rank"
    for name in ("matmul_all_reduce", "matmul_all_reduce_norm", "all_gather_matmul"):
        assert "deserts left ranks waiting" in rows[name]["skipped"]["mm + gloo"]
        assert list(rows[name]["times"]) == ["distmm"]
    assert "Skipped mm + gloo in 3 of the cases" in output


@pytest.mark.skipif(not FULL, reason="it waits for the rank that can't start")
def test_a_backend_that_starts_on_one_rank_only(tmp_path):
    program = (
        "import os, sys; from distmm.cli.main import main; "
        "os.environ['GLOO_SOCKET_IFNAME'] = ['lo', 'absent0'][int(os.environ['RANK'])]; "
        "sys.exit(main(['bench', '--device', 'cpu', '--shape', '8x8x8']))"
    )
    launch("torchrun", 2, "-c", program, cwd=tmp_path, timeout=60)
    rows = json.loads((tmp_path / "distmm-bench.json").read_text())["rows"]
    assert len(rows) == len(COLLECTIVES)
    for row in rows:
        assert row["skipped"]["mm + gloo"].startswith("gloo didn't start: on rank 1")
        assert list(row["times"]) == ["distmm"]


def test_a_word_to_skip_must_name_a_baseline(capsys):
    assert main(["bench", "--skip", "NCLL"]) == 1
    assert "no baseline has 'NCLL' in its name; they are " in capsys.readouterr().err


def test_matmul_is_no_operation_of_the_ranks(capsys):
    assert main(["bench", "--device", "cpu", "--operation", "matmul"]) == 1
    assert "--operation matmul is for --suite mirror" in capsys.readouterr().err


def test_the_layers_that_are_drawn_follow_from_the_seed():
    first, again, other = (list(layers.draw(random.Random(x), 64, 130, 200)) for x in (0, 0, 1))
    assert first == again != other and len(first) == 200
    for (m, n, k), _ in first:
        assert 64 < m <= 130 and m != 128 and n % 8 == k % 8 == 0


def test_links_follow_each_ranks_gpu_whatever_its_index():
    gpus = ["index, uuid, name", "0, GPU-a, H100", "1, GPU-b, H100", "2, GPU-c, H100"]
    matrix = [
        "\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity",
        "GPU0\t X \tNV18\tSYS\tPIX\t0-47\t0",
        "GPU1\tNV18\t X \tPHB\tSYS\t0-47\t0",
        "GPU2\tSYS\tPHB\t X \tSYS\t48-95\t1",
        "",
        "Legend:",
    ]
    nodes = [{"ranks": [0, 1, 2], "gpus": gpus, "matrix": matrix}]
    nodes += [{"ranks": [3, 4], "gpus": ["nvidia-smi failed: absent"], "matrix": []}]
    links = topology.links(["GPU-c", "GPU-a", "GPU-b", "GPU-d", "GPU-e"], nodes)
    assert links[1] == ["SYS", "same GPU", "NV18", "network", "network"]
    assert links[0][2] == "PHB" and links[3][4] == "unknown"


def test_a_table_may_have_gaps_and_negative_figures():
    time = Time(2.0, 1.0, 3.0)
    rows = [
        Row("link", "first", {"distmm": time}, {"hidden": -0.25}),
        Row("link", "second", {"distmm": time, "cuBLAS": time}, {}),
    ]
    text = io.StringIO()
    report.show(Console(file=text, width=100), rows)
    lines = [line.split() for line in text.getvalue().splitlines()]
    assert ["first", "2.0", "±1.0", "-", "-0.250"] in lines
    assert ["second", "2.0", "±1.0", "2.0", "±1.0", "-"] in lines


@pytest.mark.gpu
@pytest.mark.parametrize(
    "suite",
    [
        "mirror",
        "latency",
        "matmul",
        "fp8",
        "block-fp8",
        "swiglu",
        "grouped",
        "moe",
        "moe-training",
        "moe-link",
        "whole-layer",
        "split",
        "all-reduce",
        "norm",
        "all-gather",
        "link",
        "held",
        "host",
    ],
)
def test_each_suite_for_one_gpu_checks_and_times(tmp_path, suite):
    figures = tmp_path / "figures.json"
    shape = "40x128x512" if suite == "block-fp8" else "40x64x64"
    options = ["--suite", suite, "--shape", shape, "--rounds", 1, "--json", figures]
    run([sys.executable, *BENCH, *options])
    document = json.loads(figures.read_text())
    rows = [row for row in document["rows"] if len(row["times"]) > 1 or suite != "grouped"]
    assert rows and all(row["ratios"] for row in rows)
    assert "topology" not in document


@pytest.mark.gpu
def test_ranks_on_one_gpu_agree_with_nccl_and_pytorchs_operations(tmp_path):
    options = ["--device", "cuda:0", "--shape", "512x1024x256", "8x264x72", "--rounds", 1]
    _, output = launch("torchrun", 2, *BENCH, *options, cwd=tmp_path)
    document = json.loads((tmp_path / "distmm-bench.json").read_text())
    assert "mean nothing" in output and "mean nothing" in document["warning"]
    assert set(by_operation(document)) == COLLECTIVES
    for row in document["rows"]:
        assert "failed" not in row and {"distmm", "cuBLAS + NCCL"} <= set(row["times"]), output
        assert {"PyTorch's fused", "cuBLAS + one-shot"} & set(row["times"]), output
