"""Activations and block scales in the collectives."""

import random

import pytest
import torch
from support import data, scaled
from support.activations import activated, assert_rounded_once, random_layer, random_rows
from support.scaled import A_FORMS, B_FORMS, FP8

import distmm

BF16, FP32 = torch.bfloat16, torch.float32


def warmed(world, step):
    """Ranks' kernels may differ here, and one thread can't load any while its first rank waits."""
    if len(world.groups) > 1:
        world.each(lambda group: step(group, group.prepare))
    return world.run(lambda group: step(group, lambda function, *x, **named: function(*x, **named)))


def check_gather(world, rng, name, dtype, m, k, forms=(None, None), weights=1):
    batch, device = rng.choice([(), (), (2,)]), world.device
    a, scale_a, exact = random_rows(
        rng, (*batch, m, k), dtype, device, forms[0] or rng.choice(["rows", "blocks"])
    )
    cuts = sorted(rng.randint(0, m) for _ in range(world.size - 1))
    shards, scales = (
        a.tensor_split(cuts, -2),
        scale_a is not None and scale_a.tensor_split(cuts, -2),
    )
    counts, returns = [shard.shape[-2] for shard in shards], rng.random() < 0.5
    widths = [
        [rng.choice([128, 200, 0 if rank == 1 else 56]) for _ in range(weights)]
        for rank in range(world.size)
    ]
    layers = [
        [random_layer(rng, name, (k, n), dtype, BF16, device, forms[1], FP32) for n in own]
        for own in widths
    ]

    def step(group, call):
        own = layers[group.rank]
        b, options = own[0].b, dict(own[0].options)
        if weights > 1:
            b = [layer.b for layer in own]
            options |= {key: [x.options[key] for x in own] for key in ("bias", "scale_b")}
        options |= {"counts": counts, "return_gathered": returns}
        options["scale_a"] = scales[group.rank] if scales else None
        return call(distmm.all_gather_matmul, shards[group.rank], b, group, **options)

    for rank, found in warmed(world, step).items():
        if returns:
            found, gathered = found
            data.assert_same(gathered.float(), a.float())
        alpha = layers[rank][0].options["alpha"]
        for result, layer in zip(found if weights > 1 else [found], layers[rank], strict=True):
            assert_rounded_once(result, alpha * exact @ layer.exact + layer.bias, name)


@pytest.mark.parametrize(
    ("name", "dtype", "weights"),
    [("swiglu", BF16, 1), ("relu", BF16, 2), ("swiglu", FP8, 1), (None, FP8, 1), (None, FP8, 3)],
    ids=str,
)
@pytest.mark.sample
def test_gathers(world, name, dtype, weights):
    rng = random.Random(f"{name} {dtype} {weights}")
    for m, k in ((9, 256), (40, 300), (60, 64), (50, 8448 if weights == 1 else 512)):
        check_gather(
            world, rng, name, dtype, m, k, (None, "blocks" if weights == 1 else None), weights
        )


def test_a_gather_of_many_scaled_rows(world):
    check_gather(world, random.Random(0), None, FP8, 1100, 640, ("blocks", "blocks"))


def fp8_layer(world, n, k):
    weight, scales = distmm.quantize(data.normal((n, k), BF16, 0).to(world.device), (128, 128))
    return weight.T, scales.T


@pytest.mark.parametrize("way", ["rows", "returned", "along K", "mixed"])
def test_a_16_bit_a_is_gathered_for_an_fp8_weight(world, way):
    dim, k = (1, 96 * world.size) if way == "along K" else (0, 384)
    whole = data.normal((8 * world.size, k), BF16, 1).to(world.device)
    (b, scale_b), shards = fp8_layer(world, 200, k), whole.chunk(world.size, dim)
    weights, scales = ([b, b.to(BF16)], [scale_b, None]) if way == "mixed" else ([b], [scale_b])
    options = {"scale_b": scales, "gather_dim": dim, "return_gathered": way == "returned"}
    expected = distmm.matmul(whole, b, scale_b=scale_b)
    world.run(lambda g: distmm.all_gather_matmul(shards[g.rank], weights, g, **options))
    before = world.epoch()
    found = world.run(lambda g: distmm.all_gather_matmul(shards[g.rank], weights, g, **options))
    for results in found.values():
        if way == "returned":
            results, gathered = results
            data.assert_same(gathered, whole)
        torch.testing.assert_close(results[0], expected, rtol=2**-7, atol=1e-4)  # K may be split
    if way == "rows" and world.device.type == "cuda":
        assert world.epoch() == before + 1, "the scales took a launch of their own"


def partials(world, rng, m, n):
    """K is each rank's own, and may lie within one block."""
    operands = []
    for rank in range(world.size):
        k = (384, 64, 200)[rank % 3]
        a = scaled.random_operand(rng, (m, k), A_FORMS, world.device, "blocks")
        operands.append(
            (a, scaled.random_operand(rng, (k, n), B_FORMS, world.device, "blocks", FP32))
        )
    total = sum((a[2] @ b[2]).to(BF16).float() for a, b in operands).to(BF16)
    return [((a[0], b[0]), {"scale_a": a[1], "scale_b": b[1]}) for a, b in operands], total


def reduce(world, function, operands, **options):
    def step(group, call):
        tensors, scales = operands[group.rank]
        return call(function, *tensors, group, **scales, **options)

    return warmed(world, step)


@pytest.mark.sample
def test_reductions(world):
    operands, total = partials(world, random.Random(0), 37, 328)
    for result in reduce(world, distmm.matmul_all_reduce, operands).values():
        data.assert_same(result, total)
    for dim in (0, 1):
        found = reduce(world, distmm.matmul_reduce_scatter, operands, scatter_dim=dim)
        for rank, result in found.items():
            data.assert_same(result, world.shards(total, dim)[rank])


def test_a_reduction_in_windows(new_world):
    with new_world(max_workspace_bytes=2 << 20) as world:
        operands, total = partials(world, random.Random(0), 64, 9000)
        for rank, result in reduce(world, distmm.matmul_reduce_scatter, operands).items():
            data.assert_same(result, world.shards(total)[rank])


@pytest.mark.parametrize("name", ["matmul_all_reduce_norm", "matmul_reduce_scatter_norm"])
@pytest.mark.sample
def test_a_norm_emits_fp8(world, name):
    function = getattr(distmm, name)
    for shape, norm in (((5, 1024), "rms"), ((2, 20, 203), "layer"), ((700, 520), "rms")):
        *rows, n = shape
        operands = world.operands((*rows, 24), (24, n))
        weight, shift = (data.normal((n,), BF16, seed).to(world.device) for seed in (1, 2))
        options = {"weight": weight, "norm": norm, "norm_bias": shift if norm == "layer" else None}
        plain = world.run(lambda g, x=operands, o=options: function(*x[g.rank], g, **o))
        expected = {rank: scaled.quantized(y) for rank, (y, _) in plain.items()}
        outs = {
            rank: ((scaled.as_bytes(q.float().zero_().to(FP8), "offset", q.device), -scales), None)
            for rank, (q, scales) in expected.items()
        }
        for given in (dict.fromkeys(outs), outs):

            def step(group, x=operands, options=options, given=given):
                return function(
                    *x[group.rank], group, quantize=True, out=given[group.rank], **options
                )

            for rank, (pair, h) in world.run(step).items():
                scaled.assert_same_pair(pair, expected[rank])
                data.assert_same(h, plain[rank][1])
                assert given[rank] is None or pair[1] is given[rank][0][1]


def test_the_gradients_of_a_gated_gather(world):
    if len(world.groups) > 1:
        pytest.skip("one thread's backward pass would wait for its other ranks")
    (group,), m = world.groups, 24
    whole = data.normal((m * world.size, 72), BF16, 0).to(world.device)
    weights = data.normal((world.size, 2, 72, 136), BF16, 1).to(world.device) / 8

    def reference(dtype):
        x, w = (y.to(dtype).detach().requires_grad_() for y in (whole, weights))
        y = activated(x @ torch.cat(w.unbind(1), -1), "swiglu")
        of_x, of_w = torch.autograd.grad(y.square().sum(), (x, w))
        return y[group.rank], of_x.split(m)[group.rank], of_w[group.rank]

    def layer(x, w, listed):
        b = list(w.unbind()) if listed else torch.cat(w.unbind(), -1)
        return distmm.all_gather_matmul(x, b, group, activation="swiglu")

    for listed in (False, True):
        x, w = (
            y.detach().requires_grad_() for y in (whole.split(m)[group.rank], weights[group.rank])
        )
        y = layer(x, w, listed)
        found = y, *torch.autograd.grad(y.square().sum(), (x, w))
        for each in zip(found, reference(BF16), reference(torch.float64), strict=True):
            data.assert_as_accurate(*each)
