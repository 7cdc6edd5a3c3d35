"""The package as users get it: installed, from the command line, and in its example."""

import ast
import os
import re
import shutil
import sys

import pytest
from support import downloads
from support.launching import ROOT, environment, launch, run
from support.machine import DEVICE, HOPPER

from distmm.registry import OPERATIONS

KERNEL = {"cpu": "Cpu", "cuda": "Hopper" if HOPPER else "Portable"}[DEVICE] + "ReduceScatter"
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for name in ("distmm", "csrc", "tests"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run(["git", *step], cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(repository, tmp_path, source):
    site, wanted = tmp_path / "site", f"git+file://{repository}"
    local_only = downloads.build_options(tmp_path / "backend")
    if source == "wheel":
        run([*PIP, "wheel", *local_only, "--wheel-dir", tmp_path, repository])
        (wanted,) = tmp_path.glob("distmm-*.whl")
    run([*PIP, "install", *local_only, "--target", site, wanted])
    assert (site / "distmm" / "py.typed").exists() and not (site / "tests").exists()

    others = [path for path in environment()["PYTHONPATH"].split(os.pathsep) if path != str(ROOT)]
    options = {
        "cwd": tmp_path,
        "PYTHONPATH": os.pathsep.join([str(site), *others]),
        "DISTMM_CACHE_DIR": str(tmp_path / "cache"),
    }
    program = "from distmm.jit.build import include_directory as d; print(d())"
    assert str(site / "distmm" / "csrc") in run([sys.executable, "-c", program], **options)[1]
    command = ["compile", "--arch", "sm_80", "--operation", "matmul_reduce_scatter"]
    assert "7 kernels" in run([site / "bin" / "distmm", *command], **options)[1]
    _, output = launch("mpirun", 2, "-m", "distmm", "demo", "--device", DEVICE, **options)
    assert KERNEL in output and "PASS" in output


def test_import_touches_neither_cuda_nor_mpi():
    program = (
        "import sys, distmm, torch; maps = open('/proc/self/maps').read();"
        "assert not torch.cuda.is_initialized() and '/dev/nvidia' not in maps;"
        "assert 'mpi4py.MPI' not in sys.modules and 'cupy' not in sys.modules"
    )
    assert run([sys.executable, "-c", program])[0] == 0


def test_imports_run_one_way():
    layers = [{"errors", "splits"}, {"registry", "jit"}, {"comm"}, {"kernels", "testing"}]
    layers += [{"core"}, {"torch_ops"}, {"ops"}, {"bench", "nn", "symm_mem"}]
    layers += [{"transformers"}, {"cli"}]
    height = {name: level for level, names in enumerate(layers) for name in names}
    for path in (ROOT / "distmm").rglob("*.py"):
        own = path.relative_to(ROOT / "distmm").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("distmm."):
                used = node.module.split(".")[1]
                assert own.startswith("__") or used == own or height[used] < height[own], path
        if own == "jit" and path.stem != "streams":
            assert not re.search(r"^(import|from) torch", path.read_text(), re.M), path


def test_the_kernel_includes_no_writer_and_all_assembly_is_in_one_folder():
    for path in (ROOT / "csrc").rglob("*.cuh"):
        text, folder = path.read_text(), path.parent.name
        includes = re.findall(r'#include [<"](.*)[>"]', text)
        if folder == "ptx":
            assert not any("/" in name for name in includes), path
        else:
            assert not re.search(r"\basm\b", text), path
        if folder == "gemm":
            allowed = ("gemm/", "ptx/", "writers/output_writer.cuh")
            assert all(name.startswith(allowed) for name in includes), path


def test_info_names_the_ranks_and_the_kernels():
    _, output = launch("torchrun", 2, "-m", "distmm", "info", "--device", DEVICE)
    transport = "CUDA IPC" if DEVICE == "cuda" else "shared memory"
    assert KERNEL in output and transport in output and re.search(r"NVRTC: 1\d\.\d", output)
    assert all(f" {operation.name} " in output for operation in OPERATIONS.values())


def test_a_bad_option_is_one_line():
    status, output = run([sys.executable, "-m", "distmm", "compile", "--arch", "x"], check=False)
    assert status == 1 and output.startswith("distmm compile: --arch is x; choose from")


def test_gpt2_projection_matches_one_process():
    model, settings = downloads.gpt2()
    example = ("examples/gpt2_mlp.py", "--model", model, "--device", DEVICE)
    _, output = launch("mpirun", 3, *example, **settings)
    assert len(re.findall(rf"rank \d matches: \d+ tokens by {KERNEL}", output)) == 3
