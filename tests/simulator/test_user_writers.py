"""Writers from outside the tree, in the stock kernel."""

import random
from ctypes import c_uint64

import pytest
import torch
from support import writers
from support.machine import FULL

import distmm
from distmm.core.writer import code_of
from distmm.jit import nvrtc
from distmm.jit.build import Build, Struct
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm100 import BLACKWELL
from distmm.kernels.call import FP8, MatmulCall

from .machine import Machine
from .workloads import PAIRED, SMALL, Output, Product, integers, kernel_class, stored


def multiply(compiler, tile, product, writer, a, b, out, bias=None, **scales):
    call = MatmulCall(**product.call_fields(0, product.k), writer=code_of(writer))
    with Machine(compiler, 0, [2], eager=True):
        kernel = kernel_class(compiler, "matmul", tile)
        operands = stored(a, product.dtype, False), stored(b, product.dtype, True)
        kernel(call)(*operands, bias, out, params=writer.params, **scales)


@pytest.mark.every_architecture
@pytest.mark.parametrize("tile", [SMALL, PAIRED], ids=["small", "paired"])
def test_the_example_records_each_blocks_largest_magnitude(compiler, tile):
    product, rng = Product(2, 270, 330, 40, alpha=-2), random.Random(0)
    a, b = product.operands(rng, product.k)
    # Past the edge the last column's bias repeats, with nothing taken off, and must not count.
    a, b[..., -1] = a.abs(), 1
    for bias in (None, torch.cat([integers(rng, product.n - 1), torch.tensor([512.0])])):
        expected = product.alpha * (a @ b) + (0 if bias is None else bias)
        out, amax = Output(expected, torch.bfloat16), torch.full((2, 5, 6), -1.0)
        narrow = None if bias is None else bias.bfloat16()
        multiply(compiler, tile, product, writers.amax_writer(amax), a, b, out.tensor, narrow)
        out.check()
        assert torch.equal(amax, writers.block_amax(expected))


@pytest.mark.every_architecture
def test_fp8_scales_are_applied_before_the_writer(compiler):
    if FP8 not in compiler.architecture.dtypes:
        pytest.skip("this mainloop takes no FP8")
    product, rng = Product(1, 70, 100, 47, FP8, torch.float32), random.Random(1)
    a, b = integers(rng, 70, 47), integers(rng, 47, 100)
    scales = {"scale_a": 2 ** integers(rng, 70, 1), "scale_b": 2 ** integers(rng, 1, 100)}
    expected = a @ b * scales["scale_a"] * scales["scale_b"]
    out, amax = torch.empty(70, 100), torch.empty(2, 2)
    scales = {name: scale.float() for name, scale in scales.items()}
    multiply(compiler, SMALL, product, writers.amax_writer(amax), a, b, out, **scales)
    assert torch.equal(out, expected.float()) and torch.equal(amax, writers.block_amax(expected))


def test_new_values_compile_nothing_and_an_edit_takes_effect(compiler, tmp_path):
    product, rng = Product(1, 70, 72, 24), random.Random(2)
    a, b, to = integers(rng, 70, 24), integers(rng, 24, 72), torch.empty(70, 80)[:, :72]
    out, shifts = torch.empty(70, 72, dtype=torch.bfloat16), torch.arange(70, dtype=torch.int32)

    def run(offset, **changes):
        header = writers.plain_header(tmp_path, offset)
        writer = distmm.Writer(header, "mine::Plain", writers.plain_params(to, **changes))
        multiply(compiler, SMALL, product, writer, a, b, out)
        return to.double()

    assert torch.equal(run(0), a @ b)
    built = len(compiler._kernels)
    changed = run(0, shifts=shifts, factor=0.5, negate=True)
    assert torch.equal(changed, -(a @ b / 2 + shifts[:, None])) and len(compiler._kernels) == built
    assert torch.equal(run(7), a @ b + 7)


@pytest.mark.parametrize(
    ("compiler", "tile", "factor"),
    [(HOPPER, SMALL, 2), (BLACKWELL, PAIRED, 4)]
    + [(HOPPER, PAIRED, 4), (BLACKWELL, SMALL, 2)] * FULL,
    indirect=["compiler"],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_writer_narrows_the_result(compiler, tmp_path, tile, factor):
    product, rng = Product(2, 140, 300, 24, alpha=-2), random.Random(3)
    a, b = product.operands(rng, product.k)
    writer = writers.narrow_writer(tmp_path, factor)
    for bias in (None, integers(rng, product.n).bfloat16()):
        exact = product.alpha * (a @ b) + (0 if bias is None else bias)
        out = Output(writers.narrowed(exact, factor), torch.bfloat16)
        multiply(compiler, tile, product, writer, a, b, out.tensor, bias)
        out.check()


_SAME_NAMES = "exp exp2 expm1 log log2 log1p sin cos tanh erf erfc sqrt rsqrt floor ceil"
MATHS = {
    **{f"{name}f(x)": getattr(torch, name) for name in _SAME_NAMES.split()},
    **{f"__{name}f(x)": getattr(torch, name) for name in ("exp", "log", "log2", "sin", "cos")},
    "fabsf(-x)": torch.abs,
    "abs(-x)": torch.abs,
    "exp(x)": torch.exp,
    "rintf(x)": torch.round,
    "normcdff(x)": torch.special.ndtr,
    "fmaxf(x, 1)": lambda x: x.clamp(min=1),
    "min(x, 1.0f)": lambda x: x.clamp(max=1),
    "__saturatef(x - 1)": lambda x: (x - 1).clamp(0, 1),
    "powf(x, 3)": lambda x: x**3,
    "fmaf(x, 2, 3)": lambda x: 2 * x + 3,
    "__fdividef(3, x)": lambda x: 3 / x,
    "copysignf(x, -1)": torch.neg,
    "__float2int_rn(x)": torch.round,
    "__uint_as_float(__float_as_uint(x) + (1 << 23))": lambda x: 2 * x,
}


def test_cudas_maths_functions_are_there(compiler):
    class Table(Struct):
        _fields_ = (("rows", c_uint64),)

    prelude = f"""
    struct Table {{ float* rows; }};
    DISTMM_DEVICE void fill(const Table& table) {{
      float* const row = table.rows + ptx::thread_index() * {len(MATHS) + 1};
      const float x = row[0];
      {"".join(f"row[{i + 1}] = {call};" for i, call in enumerate(MATHS))}
    }}"""
    build = Build("maths", ("ptx/base.cuh",), "fill", (Table,), "4", prelude=prelude)
    nvrtc.compile_source(build.name, build.source(), "sm_90a")  # they are CUDA's own names
    x = torch.tensor([0.25, 0.75, 1.5, 2.5])
    table = x[:, None].repeat(1, len(MATHS) + 1)
    with Machine(compiler, 0) as machine:
        machine.run(build, 1, Table(table.data_ptr()))
    torch.testing.assert_close(table[:, 1:], torch.stack([f(x) for f in MATHS.values()], 1))
