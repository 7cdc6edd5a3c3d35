"""What NVRTC 12.6 and 13 make of the kernels. One GPU would forgive a missing fence; this doesn't.

Unless DISTMM_TEST_FULL is set, NVRTC 12 builds only one tile of each writer. NVRTC 13 then builds
only one of each writer that sends packets, and leaves out the others' small tiles.
"""

import os
import re
import sys

import pytest
from support.launching import PROGRAMS, ROOT, environment, run
from support.machine import FULL

from distmm.jit import nvrtc
from distmm.kernels.arch import sm90_tiles, sm90_trimmed

TILES, TILES_8_BIT = (
    [tile for tile in every if FULL or min(tile.rows, tile.cols) > 64]
    for every in (sm90_tiles.TILES, sm90_tiles.TILES_8_BIT)
)
CUDA_12 = ROOT / ".venv" / "cuda12"
# The local store has no cluster. Its sample is one whole tile and one trimmed.
LOCAL = len(TILES) - 1 + len(sm90_trimmed.TILES) if FULL else 2
SMALL = 6  # kernels that move no data: barriers, and those around NCCL
RANKS = [3, 8] if FULL else [8]
OPERATIONS = ("--operation", "matmul", "matmul_reduce_scatter")
SAMPLE = PROGRAMS / "compile_one_tile_each.py"
MOST = ("-m", "distmm") if FULL else (SAMPLE, "--most")


@pytest.fixture(scope="module", params=[12, 13] if FULL else [13], ids="NVRTC {}".format)
def compile_to(request, tmp_path_factory):
    major, extra = request.param, {}
    if nvrtc.version()[0] != major:
        if major == 12 and (CUDA_12.is_dir() or "CI" in os.environ):
            libraries = CUDA_12 / "nvidia" / "cuda_nvrtc" / "lib"
            extra = {
                "PYTHONPATH": f"{CUDA_12}{os.pathsep}{environment()['PYTHONPATH']}",
                "LD_LIBRARY_PATH": str(libraries),
                "LD_PRELOAD": "libnvrtc.so.12",  # else the newest one installed is found
            }
        else:
            pytest.skip(f"NVRTC {major} is not installed")

    def build(*options, program=("-m", "distmm")):
        out = tmp_path_factory.mktemp("kernels")
        command = [sys.executable, *program, "compile", "--out", out, *options]
        # A kernel from the driver's cache comes without the assembler's report.
        cold = {"CUDA_CACHE_DISABLE": "1", "DISTMM_CACHE_DIR": str(out / "cache")}
        assert f"by NVRTC {major}." in run(command, **extra, **cold)[1]
        return out

    build.major = major
    return build


@pytest.fixture(scope="module")
def hopper(compile_to):
    return compile_to("--arch", "sm_90a", "--ranks", *RANKS, *OPERATIONS, program=MOST)


def texts(folder, pattern, count):
    found = [path.read_text() for path in folder.glob(pattern)]
    assert len(found) == count
    return found


def instructions(ptx):
    """The instructions that order or move memory, and the warp's barrier, in program order."""
    names = r"cp\.async\.bulk|fence|mbarrier|bar\.warp|st\.\w+\.sys|ld\.\w+\.sys|ld\.global\.cg"
    return re.findall(rf"\b((?:{names})[\w.:]*)", ptx)


def reachable(lines, start, stop="trap"):
    """The lines that may run from that one on, up to a `stop`. Blocks may lie in any order."""
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith("$L")}
    seen, pending = set(), [start]
    while pending:
        at = pending.pop()
        if at in seen or at == len(lines):
            continue
        seen.add(at)
        if branch := re.search(r"\bbra\S*\s+(\S+);", lines[at]):
            pending.append(labels[branch[1]])
        if not re.match(rf"\s*(bra|ret|trap|{stop})\b", lines[at]):
            pending.append(at + 1)
    return seen


def check_waits_for_the_last_launch(folder):
    """The simulator can't see a load that the compiler has moved ahead of the wait."""
    found = {*folder.glob("*-*x*x*.ptx"), *folder.glob("moe_*.ptx"), *folder.glob("norm_*.ptx")}
    assert found
    for path in found:
        lines = path.read_text().splitlines()
        (entry,) = (i for i, line in enumerate(lines) if ".entry " in line)
        early = "\n".join(lines[i] for i in reachable(lines, entry, r"griddepcontrol\.wait"))
        assert "griddepcontrol.wait" in early and not re.search(r"\b(ret|call)\b", early), path.name
        for access in re.findall(r"\b(?:ldu?|st|atom|red|cp)\.[\w.:]+", early):
            local = re.search(r"\.(param|shared|prefetch)\b", access)
            assert local and (".global" not in access or local[1] == "prefetch"), path.name


def test_nothing_touches_global_memory_before_the_last_launch_has_ended(hopper):
    check_waits_for_the_last_launch(hopper)


def test_no_spills_and_no_serialised_wgmma(hopper):
    scatters = 1 + len(TILES) + (len(TILES) if FULL else 1)  # portable, with flags, with packets
    for log in texts(hopper, "*.log", SMALL + LOCAL + len(RANKS) * scatters):
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
        assert "Performance Loss" not in log and "warning" not in log


def test_8_bit_kernels_keep_both_sets_of_sums_in_registers(compile_to):
    folder = compile_to("--arch", "sm_90a", "--dtype", "float8_e4m3fn", *OPERATIONS, program=MOST)
    count = len(TILES_8_BIT)
    check_waits_for_the_last_launch(folder)
    for log in texts(folder, "*e4m3fn-*x*.log", 2 * count + 1 + (count if FULL else 1)):
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
        assert "Performance Loss" not in log and "warning" not in log
    assert "setmaxnreg" in texts(folder, "matmul-*-128x256x1.ptx", 1)[0]
    # The warps that sum the slots need their registers.
    for ptx in texts(folder, "reduce_scatter-*.ptx", count):
        assert ".f32.e4m3.e4m3" in ptx and "setmaxnreg" not in ptx


def test_the_matmul_uses_tma_and_wgmma(hopper):
    for ptx in texts(hopper, "matmul-*.ptx", LOCAL):
        assert "wgmma.mma_async" in ptx
        assert "cp.async.bulk.tensor.3d.shared::cluster.global" in ptx
        assert "cp.async.bulk.tensor.4d.global.shared::cta" in ptx


def test_the_local_store_has_no_barrier_between_gpus(hopper):
    for ptx in texts(hopper, "matmul-*.ptx", LOCAL):
        assert not re.search(r"\.sys\b|\bred\.|membar|globaltimer", ptx)


def test_the_local_store_passes_no_data_through_global_memory(hopper):
    roll_call = {"ld.relaxed.gpu", "st.relaxed.gpu", "atom.cas.relaxed.gpu"}
    roll_call |= {"atom.add.relaxed.gpu", "atom.add.acq_rel.gpu"}
    for path in hopper.glob("matmul-*.ptx"):
        found = set(re.findall(r"\b[\w.]+\.gpu\b|\batom\.", path.read_text()))
        assert found == roll_call


def test_the_store_warp_fences_between_each_wait_and_its_stores(hopper):
    kernels = texts(hopper, "reduce_scatter-*.ptx", len(RANKS) * len(TILES))
    for ptx in (*kernels, *texts(hopper, "matmul-*.ptx", LOCAL)):
        lines = ptx.splitlines()
        stores = {i for i, line in enumerate(lines) if ".global.shared::cta.bulk_group" in line}
        waits = [i for i, line in enumerate(lines) if "mbarrier.try_wait" in line]
        assert any(stores & reachable(lines, wait) for wait in waits)
        for wait in waits:
            assert not stores & reachable(lines, wait, "trap|fence.proxy.async.shared")


def test_a_tile_is_written_and_fenced_before_its_flag(hopper):
    for ptx in texts(hopper, "reduce_scatter-*.ptx", len(RANKS) * len(TILES)):
        stream = instructions(ptx)
        full_wait = stream.index("cp.async.bulk.wait_group")
        assert stream[full_wait : full_wait + 4] == [
            "cp.async.bulk.wait_group",
            "fence.proxy.async.global",
            "bar.warp.sync",
            "st.release.sys.global.u64",
        ]
        assert "cp.async.bulk.wait_group 0;" in ptx
        store = stream.index("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group")
        assert store < stream.index("cp.async.bulk.commit_group") < full_wait


def test_slots_are_read_only_after_an_acquire(hopper):
    for ptx in texts(hopper, "reduce_scatter-*.ptx", len(RANKS) * len(TILES)):
        lines = ptx.splitlines()
        reads = {i for i, line in enumerate(lines) if "ld.global.cg.v4.u32" in line}
        acquires = [i for i, line in enumerate(lines) if "ld.acquire.sys.global.u64" in line]
        # One acquire for the headers and one for the flags.
        assert reads and sum(reads <= reachable(lines, i) for i in acquires) >= 2
        assert not re.search(r"\b(atom|red)\.[\w.]*sys", ptx)  # PCIe peers may lack them


@pytest.mark.parametrize("compile_to", [12, 13], ids="NVRTC {}".format, indirect=True)
def test_the_other_writers_spill_nothing_and_fence_their_flags(compile_to):
    names = ("matmul_all_reduce", "matmul_all_reduce_norm", "all_gather_matmul")
    options = ("--arch", "sm_90a", "--operation", *names)
    folder = compile_to(*options, program=[SAMPLE])
    check_waits_for_the_last_launch(folder)
    for log in texts(folder, "*.log", 10):
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
        assert "Performance Loss" not in log and "warning" not in log
    gathers = texts(folder, "all_gather-*.ptx", 2)  # with a whole tile, and with a trimmed one
    for ptx in texts(folder, "reduce_scatter_*.ptx", 3) + gathers:
        stream = " ".join(instructions(ptx))
        fence = "fence.acq_rel" if "release 12.6" in ptx else "fence.acquire"
        assert stream.count(f"{fence}.sys bar.warp.sync") == stream.count(f"{fence}.sys") > 0
    # One is the loader's, and one precedes the NaNs of a fault.
    assert all(instructions(ptx).count("fence.proxy.async.global") >= 2 for ptx in gathers)


@pytest.mark.parametrize("compile_to", [12], ids="NVRTC {}".format, indirect=True)
def test_the_oldest_nvrtc_builds_the_remaining_kinds_of_kernel(compile_to):
    options = ("--arch", "sm_90a", "--dtype", "float8_e4m3fn", *OPERATIONS, "grouped_matmul")
    folder = compile_to(*options, program=[SAMPLE, "--untiled"])
    for pattern in ("matmul-*", "grouped-*", "*_scatter-*", "scatter-*", "network-post", "meet"):
        logs = [path.read_text() for path in folder.glob(f"{pattern}.log")]
        assert logs and all(" 0 bytes spill stores" in log for log in logs), pattern


@pytest.mark.parametrize("compile_to", [12, 13], ids="NVRTC {}".format, indirect=True)
def test_the_experts_kernels_wait_for_the_last_launch_and_keep_their_registers(compile_to):
    options = ("--arch", "sm_90a", "--operation", "moe", "--dtype", "bfloat16", "float8_e4m3fn")
    folder = compile_to(*options, program=[SAMPLE, "--untiled"])
    check_waits_for_the_last_launch(folder)
    gathers = texts(folder, "moe_in*-bfloat16-*.log", 1) + texts(folder, "moe_in*fn-64x*.log", 1)
    for log in gathers + texts(folder, "moe_combine*.log", 2):
        assert " 0 bytes spill stores" in log and "Performance Loss" not in log
    # Beside FP8's tiles of 128 rows, the load warp has 32 registers, and spills between tiles.
    (log,) = texts(folder, "moe_in*fn-128x*.log", 1)
    assert int(re.findall(r"(\d+) bytes stack frame", log)[0]) <= 32
    assert "Performance Loss" not in log


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120a"])
def test_the_portable_kernel_builds_for_other_gpus(compile_to, arch):
    if arch == "sm_120a" and compile_to.major == 12:
        pytest.skip("NVRTC 12.6 is older than Blackwell")
    folder = compile_to("--arch", arch, *OPERATIONS)
    (ptx,) = texts(folder, "scatter-*.ptx", 1)
    assert f".target {arch}" in ptx and "st.release.sys" in ptx and "ld.acquire.sys" in ptx
    assert all(" 0 bytes spill stores" in log for log in texts(folder, "*.log", SMALL + 1))


def test_the_oldest_gpu_sums_the_experts_results_in_packets(compile_to):
    folder = compile_to("--arch", "sm_75", "--operation", "moe_all_reduce")
    assert all("st.relaxed.sys" in ptx for ptx in texts(folder, "scatter_in_packets*.ptx", 2))
