"""Gradients against finite differences of the whole job, and in the dtypes of training."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import data
from support.machine import DEVICE
from support.training import Collectives, leaf, with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import distmm

BF16, FP32, FP64, C128 = torch.bfloat16, torch.float32, torch.float64, torch.complex128


class Sum(torch.autograd.Function):
    """Over the ranks, by gloo. Either the values are summed or the gradients are."""

    @staticmethod
    def forward(ctx, x, of_values):
        ctx.of_values = of_values
        total = x.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if of_values:
            dist.all_reduce(total)
        return total.to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        return Sum.apply(gradient, not ctx.of_values), None


def check_job(group, function, own, same=(), dtype=FP64, replicated=False, check=gradcheck):
    """Every rank differentiates one function, of all ranks' inputs to all their outputs.

    `own(rank)` gives the shapes of a rank's own inputs, whose gradients are summed over the ranks.
    Those in `same` must have their whole gradient on each rank.
    """
    shapes = [own(rank) for rank in range(group.size)]
    sizes = [[math.prod(shape) for shape in of_rank] for of_rank in shapes]

    def job(flat, *shared):
        mine = Sum.apply(flat, False).split([sum(x) for x in sizes])[group.rank]
        shards = zip(mine.split(sizes[group.rank]), shapes[group.rank], strict=True)
        outputs = function(*(shard.view(shape) for shard, shape in shards), *shared)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        joined = torch.cat([y.flatten() for y in outputs])
        if replicated:
            return joined
        room = 1024
        padding = (group.rank * room, (group.size - group.rank) * room - len(joined))
        assert len(joined) <= room
        return Sum.apply(torch.nn.functional.pad(joined, padding), True)

    inputs = [(sum(map(sum, sizes)),), *same]
    torch.manual_seed(0)
    inputs = [leaf(*shape, dtype=dtype, seed=i) for i, shape in enumerate(inputs)]
    assert check(job, inputs, fast_mode=True, atol=1e-8, rtol=1e-5)


def alpha_for(dtype):
    return 0.5 - 2j if dtype.is_complex else -1.5


def lopsided(length, ranks):
    return [0, *[1] * (ranks - 2), length - ranks + 2]


DTYPES = pytest.mark.parametrize("dtype", [FP64, C128], ids=str)
SPLIT_DTYPES = pytest.mark.parametrize(
    "dtype", [pytest.param(FP64, marks=pytest.mark.empty_shards), C128], ids=str
)
# The batch dimensions of a and of b.
BATCHES = [((), ()), ((2,), ()), ((2,), (2,)), ((), (3,)), ((2, 1), (3,)), ((2,), (1, 1))]
EVERY_BATCH = pytest.mark.parametrize(("of_a", "of_b"), BATCHES, ids=str)


@DTYPES
@EVERY_BATCH
def test_matmul(of_a, of_b, dtype):
    def function(a, b, bias):
        return distmm.matmul(a, b.mT, alpha=alpha_for(dtype), bias=bias)

    inputs = [leaf(*shape, dtype=dtype) for shape in ((*of_a, 3, 2), (*of_b, 4, 2), (4,))]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@SPLIT_DTYPES
@EVERY_BATCH
def test_reduce_scatter(group, of_a, of_b, dtype):
    product = (*torch.broadcast_shapes(of_a, of_b), 5, 3)
    for dim, length in enumerate(product):
        options = {"scatter_dim": dim, "alpha": alpha_for(dtype), "op": ("sum", "avg")[dim % 2]}
        if length > 2 and dtype == FP64:
            options["counts"] = lopsided(length, group.size)

        def function(a, b, bias, options=options):
            return distmm.matmul_reduce_scatter(a, b, group, bias=bias, **options)

        check_job(group, function, lambda k: [(*of_a, 5, 2 * k), (*of_b, 2 * k, 3)], [(3,)], dtype)


@DTYPES
@EVERY_BATCH
def test_all_reduce(group, of_a, of_b, dtype):
    def function(a, b, bias):
        return distmm.matmul_all_reduce(a, b.mT, group, op="avg", alpha=alpha_for(dtype), bias=bias)

    check_job(
        group, function, lambda k: [(*of_a, 5, k + 1), (*of_b, 3, k + 1)], [(3,)], dtype, True
    )


@SPLIT_DTYPES
@EVERY_BATCH
def test_all_gather(group, of_a, of_b, dtype):
    whole = (*of_a, 5, 3)
    for dim, length in enumerate(whole):
        counts = group.counts(length)

        def own(rank, dim=dim, counts=counts):
            a = (*whole[:dim], counts[rank], *whole[dim + 1 :])
            return [a, (*of_b, 3, rank + 1), (2, 3), (rank + 1,)]

        def function(a, first, second, bias, dim=dim, counts=counts):
            options = {"gather_dim": dim, "counts": counts, "alpha": alpha_for(dtype)}
            results = distmm.all_gather_matmul(
                a, [first, second.T], group, bias=[bias, None], return_gathered=dim % 2, **options
            )
            return [*results[0], results[1]] if dim % 2 else results

        check_job(group, function, own, dtype=dtype)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("norm", [pytest.param("rms", marks=pytest.mark.empty_shards), "layer"])
def test_norms(group, norm, used):
    def call(operation, a, b, residual, weight, norm_bias, bias):
        named = {"weight": weight, "norm_bias": norm_bias, "residual": residual, "bias": bias}
        outputs = operation(a, b, group, norm=norm, eps=0.1, op="avg", alpha=3.0, **named)
        return [outputs[i] for i in used]

    operands, vectors = [(2, 5, 3), (3, 4)], [(4,)] * 2
    scatter = partial(call, distmm.matmul_reduce_scatter_norm)
    rows = group.counts(5)
    check_job(group, scatter, lambda rank: [*operands, (2, rows[rank], 4), *vectors], [(4,)])
    reduce = partial(call, distmm.matmul_all_reduce_norm)
    check_job(group, reduce, lambda _: operands, [(2, 5, 4), *vectors, (4,)], replicated=True)


def test_the_operator_gathers_again_if_it_kept_nothing(group):
    def function(a, b):
        return torch.ops.distmm.all_gather_matmul(a, [b], group.name)

    check_job(group, function, lambda _: [(2, 3), (3, 4)])


def test_second_derivatives(group):
    for operation in (distmm.matmul_reduce_scatter, distmm.all_gather_matmul):
        function = partial(operation, group=group, alpha=2.0)
        check_job(group, function, lambda _: [(5, 3), (3, 4)], check=gradgradcheck)
    a, b, vector = leaf(4, 3), leaf(3, 4), leaf(4)
    for result in (
        distmm.matmul_all_reduce(a, b, group),
        distmm.matmul_reduce_scatter(a, b, group, bias=vector),
        distmm.matmul_reduce_scatter_norm(a, b, group, weight=vector)[0],
    ):
        with pytest.raises(NotImplementedError, match="create_graph is set"):
            torch.autograd.grad(result.sum(), a, create_graph=True)


@pytest.mark.parametrize("wanted", ["a", "b", "bias"])
def test_each_backward_is_one_dual_call(group, wanted):
    """And a gradient is the same whichever others are wanted."""
    for operation, dual in [
        (distmm.matmul_reduce_scatter, {"all_gather_matmul": 1}),
        (distmm.all_gather_matmul, {"matmul_reduce_scatter": 1} if wanted == "a" else {}),
        (distmm.matmul_all_reduce, {}),
    ]:
        given = {"a": leaf(8, 3, seed=group.rank), "b": leaf(3, 4), "bias": leaf(4)}
        (expected,) = torch.autograd.grad(operation(group=group, **given).sum(), given[wanted])
        given = {name: x if name == wanted else x.detach() for name, x in given.items()}
        loss = operation(group=group, **given).sum()
        with Collectives() as seen:
            loss.backward()
        assert seen.counts == dual
        torch.testing.assert_close(given[wanted].grad, expected)


def test_ranks_may_use_different_results(group):
    a, weights = leaf(2, 3), [leaf(3, 4, seed=i) for i in range(2)]
    results = distmm.all_gather_matmul(a, weights, group)
    results[group.rank % 2].sum().backward()
    expected = sum(weights[rank % 2].sum(1) for rank in range(group.size))
    torch.testing.assert_close(a.grad, expected.expand(2, 3))
    assert weights[1 - group.rank % 2].grad is None


def test_a_real_bias_of_a_complex_product(group):
    a, b, bias = leaf(4, 3, dtype=C128), leaf(3, 2, dtype=C128), leaf(2)
    assert gradcheck(lambda x: distmm.matmul_all_reduce(a, b, group, bias=x), bias)


@pytest.mark.parametrize("out_dtype", [None, FP32], ids=str)
def test_bfloat16_is_exact_on_small_integers(group, out_dtype):
    rows, size = 16, group.size

    def integers(*shape, seed):
        return data.integers(shape, BF16, seed).sign().to(DEVICE).requires_grad_()

    xs = [integers(2, rows, 32, seed=rank) for rank in range(size)]
    ws = [integers(24, 32, seed=10 + rank) for rank in range(size)]
    bias = integers(24, seed=20)
    x, w, wide = xs[group.rank], ws[group.rank], partial(torch.Tensor.to, dtype=FP64)

    def check(result, results, inputs):
        arriving = [integers(*y.shape, seed=30 + rank).detach() for rank, y in enumerate(results)]
        ours = torch.autograd.grad(result, inputs, arriving[group.rank].to(result.dtype))
        expected = torch.autograd.grad(results, inputs, [wide(g) for g in arriving])
        assert result.dtype == (out_dtype or BF16) and ours[1].stride() == w.stride()
        data.assert_same(ours, expected)

    total = sum(wide(a) @ wide(b).T for a, b in zip(xs, ws, strict=True)) + bias
    result = distmm.matmul_reduce_scatter(x, w.T, group, bias=bias, out_dtype=out_dtype)
    check(result, total.chunk(size, 1), [x, w, bias])
    result = distmm.all_gather_matmul(x, w.T, group, out_dtype=out_dtype)
    check(result, [wide(torch.cat(xs, 1)) @ wide(b).T for b in ws], [x, w])


def layer(group, x, up, down, bias, weight):
    hidden = distmm.all_gather_matmul(x, up.T, group)
    named = {"bias": bias, "weight": weight, "residual": x}
    return distmm.matmul_reduce_scatter_norm(hidden.tanh(), down.T, group, **named)


def layer_inputs(group, dtype=FP32):
    shapes = [(2, 8, 16), (24, 16), (16, 24), (16,), (16,)]
    return [leaf(*shape, dtype=dtype, seed=group.rank * (len(shape) > 1)) for shape in shapes]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing(group, reentrant, autocast):
    def gradients(function):
        inputs = layer_inputs(group)
        with torch.autocast(DEVICE, BF16, enabled=autocast):
            y, h = function(group, *inputs)
        with Collectives() as seen:
            (y * h).sum().backward()
        return [x.grad for x in inputs], seen.counts

    again, counts = gradients(partial(checkpoint, layer, use_reentrant=reentrant))
    assert counts["matmul_reduce_scatter_norm"] == 1
    data.assert_same(again, gradients(layer)[0])


def test_selective_checkpointing_can_save_a_collective(group):
    saved = [torch.ops.distmm.all_gather_matmul.default]
    policy = partial(create_selective_checkpoint_contexts, saved)
    function, inputs = partial(layer, group), layer_inputs(group)
    with Collectives() as seen:
        selective = partial(checkpoint, function, use_reentrant=False, context_fn=policy)
        found = with_gradients(selective, inputs)
    assert seen.counts["all_gather_matmul"] == seen.counts["matmul_reduce_scatter_norm"] == 2
    data.assert_same(found, with_gradients(function, inputs))


@pytest.mark.parametrize(
    "name", ["matmul", "matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul"]
)
def test_autocast_is_a_cast_of_the_operands(group, name):
    operation = partial(getattr(distmm, name), **({} if name == "matmul" else {"group": group}))
    inputs = [leaf(*shape, dtype=FP32) for shape in ((8, 16), (16, 24), (24,))]

    def by_hand(a, b, bias):
        return operation(a.to(BF16), b.to(BF16), bias=bias.to(BF16))

    @torch.autocast(DEVICE, BF16)
    def automatic(a, b, bias=None, **options):
        return operation(a, b, bias=bias, **options)

    expected = with_gradients(by_hand, inputs)
    data.assert_same(with_gradients(automatic, inputs), expected)
    a, b, bias = (x.detach() for x in inputs)
    data.assert_same(automatic(a.to(BF16), b, bias), expected[0])
    assert automatic(a, b, bias, out_dtype=np.float32).dtype == FP32
    assert automatic(a.double(), b.double()).dtype == FP64
    unrounded = operation(a, b)
    data.assert_same(automatic(a, b, out=torch.empty_like(unrounded)), unrounded)


def test_autocast_keeps_a_float32_residual(group):
    x, up, down, bias, weight = layer_inputs(group)
    with torch.autocast(DEVICE, BF16):
        y, h = layer(group, x, up, down, bias, weight)
    hidden = distmm.all_gather_matmul(x.to(BF16), up.T.to(BF16), group).tanh()
    named = {"bias": bias, "out_dtype": FP32, "wire_dtype": BF16}
    expected = distmm.matmul_reduce_scatter(hidden, down.T.to(BF16), group, **named) + x
    assert y.dtype == FP32
    data.assert_same(h, expected)


@pytest.mark.parametrize("name", ["a", "b", "scale_a", "bias"])
def test_fp8_has_no_gradients(group, name):
    ones = partial(torch.ones, device=DEVICE)
    a, b = (ones(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    given = {"a": a, "b": b, "scale_a": ones(()), "bias": ones(16, dtype=BF16)}
    given[name].requires_grad_()
    for operation in (
        distmm.matmul,
        partial(distmm.matmul_reduce_scatter, group=group),
        partial(distmm.all_gather_matmul, group=group),
    ):
        with pytest.raises(ValueError, match=f"^{name} requires gradients, but .* float8_e4m3fn"):
            operation(**given)


@pytest.mark.parametrize(
    ("kind", "message", "change"),
    [
        (TypeError, "scatter_dim must be an integer", {"scatter_dim": "rows"}),
        (ValueError, "scatter_dim is 2", {"scatter_dim": 2}),
        (ValueError, "op must be", {"op": None}),
        (ValueError, "norm must be", {"norm": 1}),
        (TypeError, "eps must be a real number", {"eps": "small"}),
        (TypeError, "alpha must be a real number", {"alpha": [1]}),
        (TypeError, "wire_dtype must be a torch or NumPy dtype", {"wire_dtype": "wide"}),
        (TypeError, "weight must be a plain torch tensor", {"weight": None}),
        (TypeError, "bias is a NumPy array", {"bias": np.ones(4)}),
    ],
)
def test_bad_arguments_are_named_with_gradients_too(group, kind, message, change):
    with pytest.raises(kind, match=message):
        distmm.matmul_reduce_scatter_norm(
            leaf(4, 3), leaf(3, 4), group, **{"weight": leaf(4)} | change
        )


def test_a_backward_pass_after_close(job):
    with distmm.init(device=DEVICE) as group:
        result = distmm.matmul_reduce_scatter(leaf(4, 3), leaf(3, 4), group)
    with pytest.raises(ValueError, match="group is closed"):
        result.sum().backward()
