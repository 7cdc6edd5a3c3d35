"""Writers from outside the tree, in the stock kernel."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from support import writers

import distmm
from distmm.core.writer import code_of
from distmm.kernels import scatter
from distmm.kernels.call import FP8, ROWS, MatmulCall

from .machine import Machine
from .workloads import (
    PAIRED,
    SMALL,
    Output,
    Product,
    Ranks,
    Scatter,
    integers,
    kernel_class,
    stored,
)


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


def test_the_reduce_scatter_writer_works_from_outside_the_tree(compiler, tmp_path, monkeypatch):
    headers = shutil.copytree(compiler.headers, tmp_path / "csrc")
    (tmp_path / "private").mkdir()
    moved = shutil.move(headers / "writers" / "reduce_scatter.cuh", tmp_path / "private")
    text, stock = code_of(distmm.Writer(moved, "ReduceScatter")).text, scatter.reduction_build

    def from_outside(*arguments):
        build = stock(*arguments)
        kept = tuple(name for name in build.includes if name != "writers/reduce_scatter.cuh")
        return replace(build, includes=kept, inlined=text)

    monkeypatch.setattr(scatter, "reduction_build", from_outside)
    with Ranks(replace(compiler, headers=headers), 0, [SMALL] * 2, [2, 2]) as ranks:
        ranks.check(Scatter(Product(1, 150, 72, 40, bias=True), ROWS))
