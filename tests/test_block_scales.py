"""`quantize`, and `matmul` with block scales, on the GPU where there is one."""

import random

import pytest
import torch
from support import data, docs, scaled
from support.scaled import A_FORMS, B_FORMS, FP8, FP32, SCALE_DTYPES
from torch.utils.flop_counter import FlopCounterMode

import distmm
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch.sm90 import HOPPER

BF16, FP16, E8M0 = torch.bfloat16, torch.float16, torch.float8_e8m0fnu


def check(a, b, **options):
    """Each is what `scaled.operand` gives."""
    result = distmm.matmul(a[0], b[0], scale_a=a[1], scale_b=b[1], strict=a[0].is_cuda, **options)
    data.assert_same(result, (a[2] @ b[2]).to(result.dtype))


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_strides_and_scales(device, seed):
    rng = random.Random(seed)
    batch = rng.choice([(), (), (3,), (2, 1)])
    m, n, k = (rng.choice([rng.randint(0, 9), rng.randint(1, 500), 256, 144]) for _ in range(3))
    a = scaled.random_operand(rng, (*batch, m, k), A_FORMS, device)
    b = scaled.random_operand(rng, (*rng.choice([batch, ()]), k, n), B_FORMS, device)
    check(a, b, out_dtype=rng.choice([BF16, BF16, FP32]))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER.tiles(FP8, "matmul"), ids=lambda tile: tile.name)
def test_every_tile_reads_a_checkpoints_scales_in_place(device, force, tile):
    m, n = 2440, 4360
    out = torch.empty(m, n, dtype=BF16, device=device)
    for steps in range(2, 11):
        force(tile=tile._replace(splits=min(tiles.most_splits(tile), max(1, steps - 6))))
        k, strips = 128 * steps - 16, steps % 4 == 0 and tile.cols <= 128
        a = scaled.operand((m, k), (1, 128), steps, device, ("dense", data.LAYOUTS[steps % 2]))
        form, dtype = ((128, 1), FP32) if strips else ((128, 128), SCALE_DTYPES[steps % 3])
        b = scaled.operand((k, n), form, steps, device, ("transposed",) * 2, dtype)
        check(a, b, out=out)
        torch.cuda.reset_peak_memory_stats()
        distmm.matmul(a[0], b[0], scale_a=a[1], scale_b=b[1], out=out)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_the_docs_example():
    names = docs.run(docs.example("fp8.md", "FP8"))
    scales = names["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    exact = names["x"].double() @ (names["weight"].double() * scales).T
    assert names["y"].dtype == BF16 and (names["y"] - exact).norm() < 2**-4 * exact.norm()


def normal_operands(m, n, k, device):
    x, weight = (data.normal((rows, k), BF16, rows).to(device) for rows in (m, n))
    weight, scales = distmm.quantize(weight, (128, 128))
    return x, weight.T, scales.T


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("k", [0, 64, 300, 1024])
def test_a_16_bit_a_is_quantised(device, dtype, k):
    x, b, scale_b = normal_operands(70, 200, k, device)
    x = x.to(dtype)
    q, scale_a = distmm.quantize(x)
    expected = distmm.matmul(q, b, scale_a=scale_a, scale_b=scale_b, out_dtype=dtype)
    data.assert_same(distmm.matmul(x, b, scale_b=scale_b), expected)


def test_a_rows_bits_depend_neither_on_m_nor_on_the_form_of_the_scales(device):
    x, b, scale_b = normal_operands(1100, 4096 if device.type == "cuda" else 136, 1024, device)
    options = {"batch_invariant": True, "out_dtype": FP32}
    whole = distmm.matmul(x, b, scale_b=scale_b, **options)
    strips = scale_b.repeat_interleave(128, 1)[:, : b.shape[1]]
    for rows in (slice(1), slice(37, 142), slice(100, 900)):
        for scale in (scale_b, strips):
            data.assert_same(distmm.matmul(x[rows], b, scale_b=scale, **options), whole[rows])


def test_the_ends_of_e8m0(device):
    scale_b = torch.tensor([[0, 1, 254, 255]], dtype=torch.uint8, device=device).view(E8M0)
    a, b = (torch.ones(shape, device=device).to(FP8) for shape in ((1, 1), (1, 512)))
    result = distmm.matmul(a, b, scale_b=scale_b, out_dtype=FP32)
    data.assert_same(
        result[0, ::128].cpu(), torch.tensor([2.0**-127, 2.0**-126, 2.0**127, torch.nan])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 256, 4096])
def test_as_accurate_as_scaled_mm(device, m):
    x, b, scale_b = normal_operands(m, 2048, 8192, device)
    a, scale_a = distmm.quantize(x)
    exact_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    truth = a.double() * scale_a.repeat_interleave(128, 1) @ exact_b
    torchs = torch._scaled_mm(a, b, scale_a.T.contiguous().T, scale_b, out_dtype=FP32)
    ours = distmm.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=FP32)
    # The order of the fp32 additions moves the error by far less than this.
    assert (ours - truth).norm() <= 1.001 * (torchs - truth).norm()


@pytest.mark.parametrize("seed", range(24))
def test_quantize(device, seed):
    rng = random.Random(seed)
    shape = (
        *rng.choice([(), (2,), (2, 3)]),
        rng.randint(0, 140),
        rng.choice([0, 77, 136, 256, 1000]),
    )
    dtype, block = (
        rng.choice([BF16, BF16, FP16, FP32]),
        rng.choice([(1, 128)] * 3 + [(128, 128), (128, 1), (3, 50)]),
    )
    x = data.normal(shape, FP32, seed) * data.normal(shape[:-1], FP32, 0).mul(2).exp()[..., None]
    x = data.laid_out(x.to(dtype), rng.choice(data.LAYOUTS), device)
    scaled.assert_same_pair(distmm.quantize(x, block), scaled.quantized(x, block))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_quantize_rounds_as_a_division_at_every_exponent(device, dtype):
    """Values of 16 bits make many quotients that lie close to a tie."""
    rows = 20_000 if device.type == "cuda" else 300
    sizes = torch.logspace(-45, 38, rows, dtype=torch.float64)[:, None]
    x = (data.normal((rows, 1024), BF16, 0) * sizes).to(device, dtype)
    scaled.assert_same_pair(distmm.quantize(x), scaled.quantized(x))


def test_quantize_keeps_zeros_and_nans_to_their_blocks(device):
    x = torch.ones(5, 256, device=device)
    x[0, :128], x[1, 5], x[2, :128], x[3, :128], x[4, 7] = 0, torch.nan, 1e-44, 9e-43, torch.inf
    q, scales = distmm.quantize(torch.nn.Parameter(x))
    scaled.assert_same_pair((q, scales), scaled.quantized(x))
    assert not scales.requires_grad and (q[:, 128:].float() == 448).all()
    assert (q[0, :128].float() == 0).all() and scales[0, 0] == 0 and scales[1, 0].isnan()


def test_a_compiled_graph_gives_the_same(device):
    def layer(x, b, scale_b):
        q, scale_a = distmm.quantize(x)
        gated = distmm.matmul(x, b, scale_b=scale_b, activation="swiglu")
        return distmm.matmul(q, b, scale_a=scale_a, scale_b=scale_b), gated

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (7, 70):
        operands = normal_operands(m, 256, 384, device)
        data.assert_same(compiled(*operands), layer(*operands))


X, ONES = torch.ones(6, 300, dtype=BF16), torch.ones(1, 1)
Q, W = X.to(FP8), torch.ones(300, 200).to(FP8)


@pytest.mark.parametrize(
    ("a", "options", "error", "message"),
    [
        (
            Q,
            {"scale_a": ONES.expand(3, 6)},
            ValueError,
            r"\[3, 6\].*one element.*\[6, 1\].*\[6, 3\]",
        ),
        (
            Q,
            {"scale_b": ONES.expand(2, 3)},
            ValueError,
            r"\[1, 200\].*\[3, 2\].*\[3, 200\].*transpose",
        ),
        (Q, {"scale_b": ONES.half()}, TypeError, "must be float32, bfloat16 or float8_e8m0fnu"),
        (X, {"scale_a": ONES}, TypeError, "scale_a is for an FP8 a"),
        (X.float(), {}, TypeError, "a has dtype float32, but b has float8_e4m3fn"),
        (X.clone().requires_grad_(), {}, ValueError, "a requires gradients"),
    ],
)
def test_a_bad_argument_is_named(a, options, error, message):
    with pytest.raises(error, match=message):
        distmm.matmul(a, W, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Q,), TypeError, "x must be .* not one of float8_e4m3fn"),
        (([1.0],), TypeError, "x must be .* not list"),
        ((X[0],), ValueError, r"x must be \[..., M, K\]"),
        ((X, 128), TypeError, "block must be a pair of integers"),
        ((X, (0, 128)), ValueError, "its sides must be positive"),
    ],
)
def test_a_bad_argument_of_quantize_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        distmm.quantize(*arguments)


def test_a_list_may_mix_fp8_and_16_bit_weights_under_an_operator():
    a, (b, scale, exact) = torch.ones(3, 8).bfloat16(), scaled.operand((8, 4), (None, 1), 0, "cpu")
    with distmm.init(device="cpu") as group, FlopCounterMode(display=False):
        found = distmm.all_gather_matmul(448 * a, [b, a.T], group, scale_b=[scale, None])
    data.assert_same(found, [(448 * a.double() @ x).bfloat16() for x in (exact, a.T.double())])
