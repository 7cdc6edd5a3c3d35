"""What NVRTC 13 makes of the Blackwell kernels, which no test runs on a GPU."""

import re

import pytest
from support.launching import PROGRAMS
from support.machine import FULL
from test_machine_code import compile_to  # noqa: F401

from distmm.kernels.arch.sm100_tiles import TILES


@pytest.fixture(scope="module")
def kernels(compile_to):  # noqa: F811
    """The PTX and the assembler's log of each kernel that has a mainloop, by its file's name."""
    if compile_to.major == 12:
        pytest.skip("NVRTC 12.6 is older than Blackwell")
    options = ("--arch", "sm_100a", "--dtype", "bfloat16", "float8_e4m3fn")
    if FULL:
        folder = compile_to(*options, "float16")
    else:
        folder = compile_to(*options, program=[PROGRAMS / "compile_one_tile_each.py"])
    found = {
        path.stem: (path.read_text(), path.with_suffix(".log").read_text())
        for path in folder.glob("*.ptx")
        if re.search(r"-\d+x\d+x\d", path.stem)
    }
    assert len(found) >= 2 * len(TILES)
    return found


def test_no_spills(kernels):
    for name, (_, log) in kernels.items():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, name
        assert "warning" not in log, name


def test_each_form_has_its_own_instructions(kernels):
    for name, (ptx, _) in kernels.items():
        blocks = re.search(r"-\d+x\d+x(\d)", name)[1]
        group, paired = f"cta_group::{blocks}", blocks == "2"
        kind = "f8f6f4" if "float8" in name else "f16"
        assert set(re.findall(r"tcgen05\.[\w.:]+", ptx)) == {
            f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32",
            f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned",
            f"tcgen05.dealloc.{group}.sync.aligned.b32",
            f"tcgen05.mma.{group}.kind::{kind}",
            f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster"
            f"{'.multicast::cluster' * paired}.b64",
            "tcgen05.ld.sync.aligned.16x256b.x2.b32",
            "tcgen05.wait::ld.sync.aligned",
            "tcgen05.fence::before_thread_sync",
            "tcgen05.fence::after_thread_sync",
        }, name
        load = f"{4 if 'outer' in name else 3}d{'.cta_group::2' * paired}"
        assert f"cp.async.bulk.tensor.{load}.shared::cluster.global" in ptx
        assert "cp.async.bulk.tensor.4d.global.shared::cta" in ptx and "wgmma" not in ptx


def test_an_accumulator_is_read_and_fenced_before_its_release(kernels):
    for name, (ptx, _) in kernels.items():
        stream = " ".join(re.findall(r"tcgen05\.(ld|wait::ld|fence::\w+)", ptx))
        assert not re.search(r"(?<!:)ld (?!ld |wait::ld)", stream), name
        stream = " ".join(re.findall(r"tcgen05\.(?:wait|fence)::\w+|mbarrier\.arrive", ptx))
        assert "wait::ld tcgen05.fence::before_thread_sync mbarrier.arrive" in stream, name
