"""The disk cache gives the right kernel whatever state it is in."""

import multiprocessing
import os
import shutil
import signal
import stat
import time
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import distmm
from distmm.comm.control import Call
from distmm.comm.device_link import BARRIER
from distmm.core import prepare
from distmm.jit import build, cache, launch, nvrtc

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Counts the compiles of this process and its children."""
    tally, real = tmp_path / "tally", nvrtc.compile_source
    tally.touch()

    def counted(*arguments):
        with tally.open("a") as file:
            file.write("x")
        return real(*arguments)

    monkeypatch.setattr(nvrtc, "compile_source", counted)
    return lambda: len(tally.read_text())


def load(arch="sm_90a"):
    code = cache.compiled(BARRIER, arch)
    assert code.cubin.startswith(b"\x7fELF") and f".target {arch}" in code.ptx
    return code


def test_eight_cold_processes_compile_once(compiles):
    processes = [FORK.Process(target=load) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 8
    assert compiles() == 1


def test_a_process_killed_mid_compile_holds_nobody_up(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "compile_source", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        victim = FORK.Process(target=load)
        victim.start()
        victim.join(120)
    assert victim.exitcode == -signal.SIGKILL
    start = time.monotonic()
    load()
    assert time.monotonic() - start < cache._LOCK_SECONDS


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:200] + bytes([x[200] ^ 1]) + x[201:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_corrupt_entry_is_replaced(folder, compiles, damage):
    good = load()
    (entry,) = folder.glob("*.zip")
    entry.write_bytes(damage(entry.read_bytes()))
    assert load().cubin == load().cubin == good.cubin
    assert compiles() == 2


def test_a_cache_that_cannot_be_written(folder, compiles):
    folder.touch()  # not even root can make a folder here
    assert load().cubin == load().cubin
    assert compiles() == 2


def test_entries_are_private(folder):
    load()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_the_key_covers_the_architecture_and_every_header(tmp_path, monkeypatch, compiles):
    load(), load("sm_80"), load()
    assert compiles() == 2
    headers = shutil.copytree(build.include_directory(), tmp_path / "csrc")
    with (headers / "ptx" / "clock.cuh").open("a") as file:
        file.write("// changed\n")
    monkeypatch.setattr(cache, "include_directory", lambda: headers)
    load()
    assert compiles() == 3


def test_prepare_begins_with_the_kernels_that_compile_longest(monkeypatch):
    name, begun, loaded = "all_gather_matmul", [], []
    kernel = distmm.select(name, distmm.Device("gpu", "cuda", "sm_90a"))
    builds = set(kernel.builds(name, torch.bfloat16, 8))
    monkeypatch.setattr(prepare, "_COMPILE_THREADS", 1)
    monkeypatch.setattr(cache, "compiled", lambda build, arch: begun.append(build.label))
    monkeypatch.setattr(launch, "load", lambda gpu, build: loaded.append(build))
    prepare._load(SimpleNamespace(arch="sm_90a"), builds)
    assert [key for key, _ in groupby("trimmed" in label for label in begun)] == [True, False]
    assert len(loaded) == len(builds) and set(loaded) == builds


def test_a_mirror_that_differs_from_its_struct_does_not_compile():
    swapped = (*Call._fields_[:3], Call._fields_[4], Call._fields_[3], Call._fields_[5])
    wrong = type("Wrong", (build.Struct,), {"cpp": "Call", "_fields_": swapped})
    with pytest.raises(distmm.DistmmError, match="static assertion failed"):
        cache.compiled(replace(BARRIER, parameters=(wrong,)), "sm_90a")
