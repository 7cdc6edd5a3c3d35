"""`matmul_reduce_scatter(..., writer=)` in one process.

tests/ranks/test_ranks_writers.py and tests/simulator/test_peer_writers.py have several ranks.
"""

import itertools
import os
import re
import sys

import pytest
import torch
from support import docs, writers
from support.launching import ROOT, environment, run
from support.machine import HOPPER

import distmm
from distmm.core.writer import code_of, identity_of
from distmm.jit import cache, nvrtc
from distmm.kernels.arch import ARCHITECTURES
from distmm.kernels.call import FP8, ROWS
from distmm.kernels.exchange import CPP_TYPES, Protocol
from distmm.kernels.slots import SlotLayout
from distmm.kernels.user_writer import UserWriter
from distmm.registry import Device, select

BF16 = torch.bfloat16
REDUCTION = Protocol(False, 1, (BF16,) * 3, 8)
CPP_WORDS = "auto bool const float for int namespace return static struct template typename class"
CPP_WORDS += " using void"


def test_the_built_in_writer_uses_only_what_the_guide_makes_public():
    text = re.sub(r"//.*", "", writers.BUILT_IN.read_text())
    public = (ROOT / "docs" / "writers.md").read_text()
    assert re.findall(r'#include "(.*)"', text) == ["comm/peers.cuh"]
    assert not re.search(r"\b(params|c_tiles)\.", text)
    own = {"ReduceScatter", "Base", "i", *CPP_WORDS.split()}
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", public))))
    assert set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r"#.*", "", text))) - own <= quoted


def test_the_example_halves_the_bytes_and_spills_nothing():
    code = code_of(writers.fp8_partials().WRITER)
    kernel = select("matmul_reduce_scatter", Device("gpu", "cuda", "sm_90a"))
    log = cache.compiled(next(kernel.writer_builds(code, BF16, 8)), "sm_90a").log
    assert " 0 bytes stack frame" in log
    writer, split = UserWriter(code, REDUCTION, "sm_90a"), ((1, 512, 1024), ROWS, [64] * 8)
    sent = SlotLayout.of(*split, writer.itemsize, writer.extra_bytes).slot_bytes
    assert sent == SlotLayout.of(*split, 2).slot_bytes // 2 * 129 // 128


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("static void send", "static void post", "lacks a static send("),
        ("int* tags;", "int* tags; void* more;", "a member after tags"),
    ],
)
def test_a_broken_contract_is_named(tmp_path, old, new, message):
    writer = writers.largest_writer(tmp_path, writers.LARGEST.replace(old, new))
    with pytest.raises(TypeError, match=re.escape(message)):
        UserWriter(code_of(writer), REDUCTION, "sm_90a")


@pytest.mark.parametrize("arch", ARCHITECTURES.values(), ids=lambda x: x.arch)
def test_every_tile_leaves_a_writer_its_16_kib(arch):
    lines = [f'#include "{x}"' for x in ("gemm/kernel.cuh", arch.header, "comm/peers.cuh")]
    lines.append("""using namespace distmm;
    template <class Base> struct Roomy : Base {
      template <class S> struct CTiles : Base::template CTiles<S> { u8 x[16384]; };
    };""")
    for dtype, wire in itertools.product((BF16, FP8), (FP8, BF16, torch.float32)):
        writer = f"Roomy<PeerWriter<{REDUCTION.cpp}, {CPP_TYPES[wire]}>>"
        for tile in arch.tiles(dtype, "matmul_reduce_scatter"):
            row_bytes = tile.cols * wire.itemsize
            if row_bytes % 128 == 0 and tile.rows * row_bytes <= arch.largest_bytes:
                config = f"Config<{arch.mainloop(dtype, tile)}, {writer}>"
                lines.append(f"static_assert(sizeof({config}::Shared) > 16384);")
    nvrtc.compile_source("roomy", "\n".join(lines), arch.arch)


def test_a_writer_of_the_other_kind_is_named():
    with pytest.raises(TypeError, match="only matmul_reduce_scatter takes it"):
        UserWriter(code_of(writers.fp8_partials().WRITER), BF16, "sm_90a")
    with pytest.raises(TypeError, match="derives from PeerWriter<Reduction>"):
        UserWriter(code_of(writers.amax_writer(None)), REDUCTION, "sm_90a")


def test_ranks_compare_a_writers_text_and_not_its_folder(tmp_path):
    def identity(folder, offset):
        (tmp_path / folder).mkdir(exist_ok=True)
        header = writers.plain_header(tmp_path / folder, offset)
        return identity_of(code_of(distmm.Writer(header, "mine::Plain")))

    assert identity("here", 1) == identity("there", 1) != identity("here", 2)


def test_where_no_kernel_runs_writers_the_error_says_why(device, tmp_path):
    x, writer = torch.ones(4, 4, device=device), writers.fp8_partials().WRITER
    reason = "not float32" if HOPPER else "doesn't set takes_writer"
    with distmm.init(device=device) as group:
        with pytest.raises(distmm.DistmmError, match=f"{reason}.*Hopper or Blackwell"):
            distmm.matmul_reduce_scatter(x, x, group, writer=writer)
        assert (
            distmm.explain(distmm.matmul_reduce_scatter, x, x, group, writer=writer).kernel is None
        )
        with pytest.raises(ValueError, match="writer has a narrowing"):
            distmm.matmul_reduce_scatter(x, x, group, writer=writers.narrow_writer(tmp_path, 2))
        with pytest.raises(ValueError, match="writer can't be used with tensors that require"):
            distmm.matmul_reduce_scatter(x.clone().requires_grad_(), x, group, writer=writer)
        assert (distmm.matmul_reduce_scatter(x, x, group) == 4).all()


@pytest.mark.gpu
def test_the_installed_example_runs_its_readme(tmp_path):
    writers.install(writers.FP8_PACKAGE, tmp_path / "site")
    program = docs.example("examples/fp8_partials/README.md", "FP8 partials")
    program += "print(distmm_fp8_partials.HEADER)"
    path = os.pathsep.join([str(tmp_path / "site"), environment()["PYTHONPATH"]])
    _, output = run([sys.executable, "-c", program], cwd=tmp_path, PYTHONPATH=path)
    error, header = output.split()[-2:]
    assert 0.02 < float(error) < 0.03 and header.startswith(str(tmp_path))
