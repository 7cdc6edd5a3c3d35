"""What the compiler makes of BlockReducer. Needs no GPU."""

import re

import pytest
import torch
from reducer_cases import EVERY_PATH, EVERYTHING, Case, Kernel, hash_case

from distmm.errors import DistmmError
from distmm.jit import nvrtc
from distmm.jit.cache import compiled

pytestmark = pytest.mark.skipif(bool(nvrtc.missing()), reason="needs NVRTC")


def compile_case(case, threads=256, layout="whole_block", arch="sm_90a"):
    return compiled(Kernel(layout, threads, (case,)).build(), arch)


def static_bytes(code):
    return sum(map(int, re.findall(r"(\d+) bytes smem", code.log)))


@pytest.mark.parametrize(
    ("kernel", "arch"),
    [
        (Kernel("whole_block", 100, EVERYTHING), "sm_75"),
        (Kernel("two_teams", 96, EVERY_PATH), "sm_80"),
        (Kernel("whole_block", 1000, EVERYTHING), "sm_90a"),
        (Kernel("last_warps", 929, EVERY_PATH), "sm_100a"),
    ],
    ids=str,
)
def test_states_stay_in_registers(kernel, arch):
    log = compiled(kernel.build(), arch).log
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


def test_four_words_take_shuffles_and_one_entry_a_warp():
    code = compile_case(hash_case("u32", 4))
    assert "shfl.sync" in code.ptx
    assert static_bytes(code) == (256 // 32 + 1) * 16


def test_a_byte_more_takes_the_tree():
    code = compile_case(hash_case("u8", 17))
    assert "shfl.sync" not in code.ptx
    assert static_bytes(code) >= 256 * 17


def test_a_tree_too_large_for_static_memory_needs_the_callers_scratch():
    assert "shfl.sync" in compile_case(hash_case("u32", 16), 992).ptx
    assert "shfl.sync" not in compile_case(hash_case("u32", 16), 992, "last_warps").ptx


def test_one_warp_needs_no_shared_memory():
    code = compile_case(hash_case("u32", 4), 32)
    assert ".shared" not in code.ptx
    assert "bar.sync" not in code.ptx


def test_a_float_max_takes_redux():
    ptx = compile_case(Case("TakeMax", "float", torch.float32)).ptx
    assert "redux.sync.max" in ptx
    assert "shfl.sync" not in ptx


def test_a_subset_uses_only_its_own_barrier_and_scratch():
    code = compile_case(hash_case("u32", 5), layout="last_warps")
    assert static_bytes(code) == 0
    # The one is the test kernel's own.
    assert len(re.findall(r"bar\.sync\s+0;", code.ptx)) == 1
    assert "used 16 barriers" in code.log


@pytest.mark.parametrize(
    ("case", "threads", "layout", "message"),
    [
        (hash_case("u32", 2), 1025, "whole_block", "must be from 1 to 1024"),
        (hash_case("u32", 17), 64, "last_warps", "the scratch is too small"),
        (Case("TakeJoin", "float", torch.float32), 64, "whole_block", "has `void join"),
    ],
)
def test_misuse_is_a_compile_error(case, threads, layout, message):
    with pytest.raises(DistmmError, match=message):
        compile_case(case, threads, layout)
