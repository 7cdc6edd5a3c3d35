"""The documentation's C++, and its calls that need a GPU's kernels."""

import re
from ctypes import c_uint64
from functools import partial

import pytest
import torch
from support import data, docs, mirrors, writers

import distmm
from distmm.comm.group import communicator
from distmm.comm.memory import DeviceMemory
from distmm.jit import nvrtc
from distmm.jit.build import Build, Struct
from distmm.kernels.architecture import Architecture
from distmm.testing.mirrors import MirrorFabric

from .machine import Machine
from .public import RANKS, local, mirror
from .workloads import SMALL

BF16 = torch.bfloat16
A, B, BIAS = (data.integers(shape, BF16, shape[0]) for shape in ((12, 8), (8, 144), (144,)))
PRODUCT = A.double() @ B.double()


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Puts a header in the working directory, under the name in its first line."""
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / re.match(r"// (\S+)\n", text)[1]).write_text(text)


def test_the_leaky_writer(compiler, save):
    save(docs.example("writers.md", "Writers", "cpp"))
    with local(compiler, SMALL):
        found = docs.run(docs.example("writers.md", "Writers"), distmm=distmm, a=A, b=B, bias=BIAS)
        built = len(compiler._kernels)
        steeper = distmm.matmul(A, B, bias=BIAS, writer=found["writer"])
    assert len(compiler._kernels) == built
    for result, slope in ((found["y"], 0.01), (steeper, 0.2)):
        expected = torch.nn.functional.leaky_relu((PRODUCT + BIAS).float(), slope)
        data.assert_same(result, expected.to(BF16))


def test_the_gated_writer(compiler, save):
    save(docs.example("writers.md", "Narrowing the result", "cpp"))
    source = docs.example("writers.md", "Narrowing the result")
    with local(compiler, SMALL):
        found = docs.run(source, distmm=distmm, a=A, b=B)
    expected = torch.nn.functional.silu(PRODUCT[:, ::2]) * PRODUCT[:, 1::2]
    torch.testing.assert_close(found["y"], expected.to(BF16), rtol=2**-7, atol=0)


def test_a_copy_of_the_built_in_writer(compiler, save):
    text = writers.BUILT_IN.read_text().replace("ReduceScatter", "Sending")
    save("// mine.cuh\n" + text.replace("distmm {", "mine {\nusing namespace distmm;"))
    source = docs.example("writers.md", "Writers that send to peers")
    with mirror(compiler, SMALL) as (_, group):
        found = docs.run(source, distmm=distmm, a=A, b=B, group=group)
    data.assert_same(found["shard"].double(), mirrors.shard_sum(PRODUCT[None], [4] * RANKS)[0])


def test_a_mirror(compiler, monkeypatch):
    """The simulator's mirror stands in for the example's, since its kernels are built already."""
    source = docs.example("interface.md", "One rank of many on one GPU")
    with mirror(compiler, SMALL) as (_, group):
        monkeypatch.setattr(distmm.testing, "mirror", lambda n: group)
        found = docs.run(source, distmm=distmm, a=A, b=B)
    data.assert_same(found["total"], (RANKS * PRODUCT).to(BF16))


def test_the_explanation_on_an_h200(compiler, monkeypatch, capsys):
    call, shown = docs.example("interface.md", "Which kernel runs", "").split("\n", 1)
    hopper = compiler.architecture
    monkeypatch.setattr(MirrorFabric, "name", DeviceMemory.name)
    with mirror(compiler, SMALL) as (_, group), monkeypatch.context() as patch:
        patch.setattr(hopper, "declines", partial(Architecture.declines, hopper))
        communicator(group).target = distmm.Device("gpu", "cuda", hopper.arch, "NVIDIA H200")
        docs.run(call.removeprefix(">>> "), distmm=distmm, a=A, b=B, group=group)
    assert capsys.readouterr().out == shown


def test_the_block_reducer(compiler):
    """The page's fragments in one kernel, whose first two warps stand for a writer's."""

    class Table(Struct):
        _fields_ = (("rows", c_uint64),)

    head, calls = docs.example("block-reducer.md", "The block reducer", "cpp").split("\n\n", 1)
    subset = docs.example("block-reducer.md", "On some of a block's warps", "cpp")
    scratch, in_writer = subset.split("// In write_batched:")
    prelude = f"""{docs.example("block-reducer.md", "States", "cpp")}{scratch}
    struct TwoWarps {{ static constexpr int warps = 2; }};
    struct Table {{ float* rows; }};
    DISTMM_DEVICE void fill(const Table& table) {{
      float* const row = table.rows + ptx::thread_index() * 6;
      const float x = row[0], magnitude = fabsf(x);
      {calls}
      Affine map{{-1, x}};
      reducer.generic(map);
      row[1] = total, row[2] = variance, row[3] = map.scale, row[4] = map.shift;
      if (ptx::thread_index() < TwoWarps::warps * kWarpSize) {{
        auto& c_tiles = ptx::dynamic_shared<CTiles<TwoWarps>>();
        {in_writer}
        row[5] = largest;
      }}
    }}"""
    shared = "sizeof(CTiles<TwoWarps>)"
    build = Build("manual", (), "fill", (Table,), "256", shared, prelude=prelude, inlined=head)
    nvrtc.compile_source(build.name, build.source(), "sm_90a")

    table = torch.zeros(256, 6)
    x = table[:, 0].copy_(data.integers((256,), torch.float32, 0) * torch.arange(256))
    expected = table.clone()
    expected[:, 1:5] = torch.tensor([x.sum(), x.var(correction=0), 1, (x[1::2] - x[::2]).sum()])
    expected[:64, 5] = x[:64].abs().max()
    with Machine(compiler, 0) as machine:
        machine.run(build, 1, Table(table.data_ptr()))
    torch.testing.assert_close(table, expected, rtol=1e-5, atol=0)
