"""`matmul` on e4m3 operands, on the GPU where there is one."""

import random

import pytest
import torch
from support import data

import distmm
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch.sm90 import HOPPER

FP8, BF16, FP32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32


def integers(shape, seed, device, layout="dense"):
    """Laid out as bytes, with NaN all round."""
    raw = data.integers(shape, FP32, seed).to(FP8).view(torch.uint8)
    return data.laid_out(raw, layout, device, 0x7F).view(FP8)


def scale(shape, seed, device):
    """Odd multiples of a half, whose products with small integers are exact."""
    return (data.integers(shape, FP32, seed) + 0.5).to(device)


def check(a, b, scale_a=None, scale_b=None, alpha=1, bias=None, out_dtype=BF16):
    expected = alpha * (a.double() @ b.double())
    for factor in (scale_a, scale_b):
        expected = expected if factor is None else expected * factor
    options = {"alpha": alpha, "bias": bias, "out_dtype": out_dtype, "strict": a.is_cuda}
    result = distmm.matmul(a, b, scale_a=scale_a, scale_b=scale_b, **options)
    data.assert_same(result, (expected if bias is None else expected + bias).to(out_dtype))


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_strides_and_scales(device, seed):
    rng = random.Random(seed)
    batch = rng.choice([(), (), (3,)])
    b_batch = rng.choice([batch, ()])
    m, n, k = (rng.choice([rng.randint(0, 9), rng.randint(1, 400), 256, 144]) for _ in range(3))
    a = integers((*batch, m, k), 1, device, rng.choice(data.LAYOUTS))
    b = integers((*b_batch, k, n), 2, device, rng.choice(data.LAYOUTS))
    scale_a = scale(rng.choice([(), (m, 1), (*batch, m, 1), (*batch, 1, 1)]), 3, device)
    scale_b = scale(rng.choice([(), (1, n), (*b_batch, 1, n)]), 4, device)
    out_dtype = rng.choice([BF16, BF16, FP32, torch.float16])
    bias = rng.choice([None, data.integers((n,), out_dtype, 5).to(device)])
    scales = (rng.choice([x, x, x, None]) for x in (scale_a, scale_b))
    check(a, b, *scales, rng.choice([1, -0.5]), bias, out_dtype)


def test_batch_invariance(device):
    n = 4096 if device.type == "cuda" else 136
    a, b = (data.normal((rows, 2000), FP8, rows).to(device) for rows in (2048, n))
    whole = distmm.matmul(a, b.T, batch_invariant=True)
    for rows in (slice(1664), slice(37, 42), slice(100, 400), slice(2047, None)):
        data.assert_same(distmm.matmul(a[rows], b.T, batch_invariant=True), whole[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER.tiles(FP8, "matmul"), ids=lambda tile: tile.name)
def test_every_tile_with_no_copy(device, force, tile):
    m, n = 2440, 4360
    scales = scale((m, 1), 3, device), scale((1, n), 4, device)
    bias, out = (
        data.integers((n,), BF16, 5).to(device),
        torch.empty(m, n, dtype=BF16, device=device),
    )
    for steps in range(1, 10):
        split = tile._replace(splits=min(tiles.most_splits(tile), max(1, steps - 6)))
        force(tile=split)
        k = 128 * steps - 5
        a, b = (integers((rows, k + 5), rows, device)[:, :k] for rows in (m, n))
        check(a, b.T, *scales, bias=bias if steps % 2 else None)
        torch.cuda.reset_peak_memory_stats()
        distmm.matmul(a, b.T, scale_a=scales[0], scale_b=scales[1], out=out)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("signed", [True, False], ids=["signed", "positive"])
@pytest.mark.parametrize("m", [16, 256, 4096])
def test_as_accurate_as_scaled_mm(device, m, signed):
    """In fp32, where the error is all the tensor cores'. Fast accumulation must fail the bar."""
    a, b = (data.normal((rows, 8192), FP32, rows).to(device) for rows in (m, 2048))
    a, b = ((x if signed else x.abs()).to(FP8) for x in (a, b))
    one, truth = torch.ones((), device=device), a.double() @ b.T.double()
    default, fast = (
        (torch._scaled_mm(a, b.T, one, one, out_dtype=FP32, use_fast_accum=flag) - truth).norm()
        for flag in (False, True)
    )
    # The order of the fp32 additions moves the error by far less than this.
    bar = 1.001 * default
    assert (distmm.matmul(a, b.T, out_dtype=FP32) - truth).norm() <= bar < fast
