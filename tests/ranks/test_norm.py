"""The reductions that end in a residual add and a norm."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import data

import distmm

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

both = pytest.mark.parametrize(
    "function",
    [distmm.matmul_reduce_scatter_norm, distmm.matmul_all_reduce_norm],
    ids=["scatter", "all"],
)
kinds = pytest.mark.parametrize("norm", ["rms", "layer"])


def shares(world, function, whole, dim=-2):
    scatters = function is distmm.matmul_reduce_scatter_norm
    return world.shards(whole, dim) if scatters else [whole] * world.size


def expect(y, h, weight, norm="rms", eps=1e-6, norm_bias=None):
    """`y` is the exact norm of `h`, give or take its one rounding and the sums' error."""
    exact = (F.rms_norm if norm == "rms" else F.layer_norm)(h.double(), h.shape[-1:], eps=eps)
    exact = exact * weight + (0 if norm_bias is None else norm_bias)
    sums = 64 * torch.finfo(torch.promote_types(h.dtype, FP32)).eps
    assert y.dtype == h.dtype
    torch.testing.assert_close(
        y.double(), exact, rtol=torch.finfo(y.dtype).eps / 2 + sums, atol=sums
    )


def check(world, function, operands, norm, weight_dtype=None, **options):
    total = data.promised_sum(operands, **options)
    weight, norm_bias = (
        data.normal(total.shape[-1:], weight_dtype or total.dtype, seed).to(world.device)
        for seed in (1, 2)
    )
    residual = data.normal(total.shape, total.dtype, 3).to(world.device)
    residuals = shares(world, function, residual)
    of_norm = {"weight": weight, "norm": norm, "norm_bias": norm_bias, "eps": 0.25}
    results = world.run(
        lambda g: function(*operands[g.rank], g, residual=residuals[g.rank], **of_norm, **options)
    )
    for rank, (y, h) in results.items():
        data.assert_same(h, shares(world, function, total + residual)[rank])
        expect(y, h, **of_norm)


@both
@kinds
@pytest.mark.parametrize(("m", "n"), [(3, 8192), (9, 5), (1100, 1000), (1030, 2051)])
def test_few_rows_and_many(world, function, norm, m, n):
    m = m if world.device.type == "cuda" else min(m, 40)
    check(world, function, world.operands((m, 24), (24, n)), norm)


@both
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (FP16, {"op": "avg"}),
        (FP32, {"alpha": -2}),
        (FP64, {}),
        (BF16, {"weight_dtype": FP32}),
        (BF16, {"wire_dtype": FP32}),
        (BF16, {"wire_dtype": BF16, "out_dtype": FP32}),
    ],
    ids=str,
)
def test_dtypes(world, function, dtype, options):
    bias = data.integers((264,), dtype, 0).to(world.device)
    operands = world.operands((70, 33), (33, 264), dtype)
    check(world, function, operands, "layer", bias=bias, **options)


@both
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sample
def test_random_shapes_and_strides_in_place(world, function, seed):
    rng = random.Random(seed)
    operands = world.random_operands(rng)
    total = data.promised_sum(operands)
    dim = rng.randrange(total.ndim - 1)
    options = {"scatter_dim": dim} if function is distmm.matmul_reduce_scatter_norm else {}
    residual = data.integers(total.shape, BF16, seed).to(world.device)
    layouts = rng.choices(data.LAYOUTS, k=3)
    outs = [
        tuple(data.laid_out(share, layout, world.device, 999) for layout in layouts[:2])
        for share in shares(world, function, residual, dim)
    ]
    weight = data.laid_out(data.normal(total.shape[-1:], BF16, 0), layouts[2], world.device)

    def step(group):
        out = outs[group.rank]
        return function(
            *operands[group.rank], group, weight=weight, residual=out[1], out=out, **options
        )

    for rank, (y, h) in world.run(step).items():
        assert y is outs[rank][0] and h is outs[rank][1]
        assert data.surroundings_intact(y, 999) and data.surroundings_intact(h, 999)
        data.assert_same(h, shares(world, function, total + residual, dim)[rank])
        expect(y, h, weight)


@both
def test_a_large_mean_does_not_cancel_the_variance(world, function):
    ones = torch.ones(world.size, 1, device=world.device)
    row = data.integers((1, 512), FP32, 0).to(world.device) + 4096
    weight = torch.ones(512, device=world.device)
    results = world.run(lambda g: function(ones, row, g, weight=weight, norm="layer", op="avg"))
    for y, _ in results.values():
        exact = F.layer_norm(row.double(), (512,), eps=1e-6).expand_as(y)
        torch.testing.assert_close(y.double(), exact, rtol=0, atol=4096 * torch.finfo(FP32).eps)


def test_a_residual_on_one_rank_alone_is_a_mismatch(new_world):
    with new_world() as world:
        if world.size == 1:
            pytest.skip("needs several ranks")
        a, b = world.operands((8, 8), (8, 8))[0]

        def step(group):
            residual = None if group.rank else a
            distmm.matmul_all_reduce_norm(a, b, group, weight=a[0], residual=residual)

        with pytest.raises(distmm.MismatchError, match="differ in given"):
            world.run(step)
        for group in world.groups:
            with pytest.raises(distmm.MismatchError):
                group.check()


@both
@pytest.mark.parametrize(
    ("norm", "wire"), [("rms", None), ("layer", None), ("layer", BF16)], ids=str
)
def test_batch_invariance_and_the_same_bits_on_every_rank(new_world, function, norm, wire):
    with new_world(batch_invariant=True) as world:
        m = 1100 if world.device.type == "cuda" else 70
        a, b = world.operands((1, 72), (72, 1032), make=data.normal)[0]
        weight, seen = torch.ones(1032, device=world.device), set()
        for rows in (world.size, m):
            same_rows = a.expand(rows, 72).contiguous()
            results = world.run(
                lambda g, a=same_rows: function(
                    a, b, g, weight=weight, norm=norm, out_dtype=FP32, wire_dtype=wire
                )
            )
            for y, _ in results.values():
                assert (y == y[0]).all()
                seen.update(world.from_every_rank(hash(tuple(y[0].tolist()))))
        assert len(seen) == 1
