"""The store takes its width from the epilogue, not from the tile."""

import random
from dataclasses import replace

import pytest
import torch

from distmm.kernels.call import MatmulCall

from .machine import Machine
from .workloads import PAIRED, Product, kernel_class, stored


@pytest.mark.every_architecture
def test_an_output_half_as_wide_as_the_tile(compiler):
    product = Product(2, 150, 2 * PAIRED.cols, 24)
    a, b = product.operands(random.Random(0), product.k)
    left, right = (a @ b).unflatten(-1, (2, 2, -1)).unbind(-2)
    out = torch.full(product.shape, 7.0, dtype=torch.bfloat16)
    with Machine(compiler, 0, [2], eager=True):
        call = MatmulCall(**product.call_fields(0, product.k))
        spec = kernel_class(compiler, "matmul", PAIRED).specify(call)
        build = replace(
            spec.build,
            includes=(*spec.build.includes, "kernels/narrow_epilogue.cuh"),
            prelude=spec.build.prelude.replace("LocalStore<bf16>", "NarrowStore"),
        )
        operands = stored(a, product.dtype, False), stored(b, product.dtype, True)
        spec._replace(build=build).bind()(*operands, None, out)
    written, untouched = out.chunk(2, -1)
    assert torch.equal(written, (left - 2 * right).flatten(-2).bfloat16())
    assert (untouched == 7).all()
