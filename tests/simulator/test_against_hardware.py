"""The simulator's anchor: the Hopper kernel leaves the same bits there as on a GPU."""

import random

import pytest
import torch

from distmm.kernels.call import MatmulCall

from .machine import Machine
from .workloads import PAIRED, SMALL, TRIMMED, Output, Product, Tile, integers, kernel_class, stored

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def on_gpu(tensor):
    """With its strides and its surroundings."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).cuda()
    return storage.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "dtype", "out_dtype"),
    [
        (SMALL, BF16, BF16),
        (PAIRED, FP16, FP16),
        (Tile(128, 128, 1), E4M3, torch.float32),
        (TRIMMED._replace(cut=24), BF16, BF16),
    ],
    ids=["bf16", "fp16 in clusters", "e4m3", "short swizzled lines"],
)
def test_the_model_and_the_gpu_give_the_same_bits(compiler, tile, dtype, out_dtype):
    """The sums are exact, and alpha makes the result round. The edges are ragged."""
    sizes = (2, tile.rows * tile.cluster + 9, tile.cols + 24, 200)
    product = Product(*sizes, dtype, out_dtype, alpha=-37, bias=True)
    call = MatmulCall(**product.call_fields(0, product.k))
    for seed in range(4):
        rng = random.Random(seed)
        a, b = product.operands(rng, product.k)
        scales = product.scales(rng)
        arguments = [stored(a, dtype, seed % 2), stored(b, dtype, seed // 2)]
        arguments += [integers(rng, product.n).to(out_dtype), Output(a @ b, out_dtype).tensor]
        copies, untouched = list(map(on_gpu, arguments)), all_bytes(arguments[-1]).clone()
        kernel = kernel_class(compiler, "matmul", tile)
        kernel(call)(*copies, **{name: on_gpu(scale) for name, scale in scales.items()})
        from_gpu = all_bytes(copies[-1]).cpu()
        with Machine(compiler, seed, [2], eager=True):
            kernel(call)(*arguments, **scales)
        assert torch.equal(all_bytes(arguments[-1]), from_gpu)
        assert not torch.equal(untouched, from_gpu)
