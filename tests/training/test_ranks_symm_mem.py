import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as theirs
from support import data
from support.machine import DEVICE
from support.training import leaf, with_gradients
from torch.utils._pytree import tree_leaves, tree_map_only

import distmm
from distmm.symm_mem import (
    fused_all_gather_matmul,
    fused_all_gather_scaled_matmul,
    fused_matmul_reduce_scatter,
    fused_scaled_matmul_reduce_scatter,
)

FP8 = torch.float8_e4m3fn


@pytest.fixture
def name(group):
    return dist.group.WORLD.group_name


def integers(*shape):
    return data.integers(shape, torch.float32, dist.get_rank()).to(DEVICE)


@pytest.mark.parametrize("called", [x for x in distmm.symm_mem.__all__ if x.startswith("fused")])
def test_the_signatures_are_torchs(called):
    ours = getattr(distmm.symm_mem, called)
    schema = getattr(torch.ops.symm_mem, ours.__name__).default._schema
    assert [
        (x.name, x.kind == x.KEYWORD_ONLY, None if x.default is x.empty else x.default)
        for x in inspect.signature(ours).parameters.values()
    ] == [(x.name, x.kwarg_only, x.default_value) for x in schema.arguments]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_results_are_torchs(name, dim):
    a, bs = integers(4, 6, 8), [integers(8, 4), integers(8, 10)]
    for op in ("sum", "avg"):
        expected = theirs._fused_matmul_reduce_scatter_fallback(a, bs[0], op, dim, name)
        data.assert_same(fused_matmul_reduce_scatter(a, bs[0], op, dim, name), expected)
    bs = [b.repeat(dist.get_world_size(), 1) for b in bs] if dim == 2 else bs
    for keep in (True, False):
        expected = theirs._fused_all_gather_matmul_fallback(a, bs, dim, name, return_A=keep)
        data.assert_same(fused_all_gather_matmul(a, bs, dim, name, return_A=keep), expected)


@pytest.mark.parametrize("shape", [(8, 32), (8, 32, 32), (2, 4, 6, 8)], ids=str)
def test_the_strides_are_torchs(group, name, shape):
    """A compiled graph takes them from torch's operators on the meta device."""

    def strides(functions, a, dim):
        b = a.new_ones(6, a.shape[-1]).T
        tall = b.repeat(group.size, 1) if dim == a.ndim - 1 else b
        whole, products = functions.fused_all_gather_matmul(a, [tall, tall], dim, name)
        _, alone = functions.fused_all_gather_matmul(a, [tall], dim, name, return_A=False)
        shard = functions.fused_matmul_reduce_scatter(a, b, "sum", dim, name)
        return [(y.shape, y.stride()) for y in (whole, *products, *alone, shard)]

    for a in (integers(*shape), integers(*shape).transpose(0, -2)):
        for dim in range(a.ndim):
            expected = strides(torch.ops.symm_mem, a.to("meta"), dim)
            assert strides(distmm.symm_mem, a, dim) == expected, dim


def test_compiled_with_gradients(group, name):
    def function(a, b):
        shard = fused_matmul_reduce_scatter(a, b, "sum", 1, name)
        return fused_all_gather_matmul(shard, [b], 1, name)[1]

    def by_group(a, b):
        return distmm.all_gather_matmul(distmm.matmul_reduce_scatter(a, b, group), b, group)

    inputs = [leaf(2, 4, 3, seed=group.rank), leaf(3, 3, seed=group.rank)]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(by_group, inputs))


def test_the_newest_open_group_is_used_or_one_is_made(job):
    """Ranks that disagree on a shape break the group that they use, and no other."""
    ranks = dist.new_group(backend="gloo")

    def call(rows=4):
        a, b = integers(rows, 3), integers(3, 4)
        return fused_matmul_reduce_scatter(a, b, "sum", 0, ranks.group_name)

    with distmm.init(ranks, device=DEVICE) as older:
        expected = call()
        for_newer = pytest.raises(distmm.MismatchError)
        with for_newer, distmm.init(ranks, device=DEVICE) as newer:
            call(4 + 2 * dist.get_rank())
            newer.synchronize()
        data.assert_same(call(), expected)
        older.synchronize()
    data.assert_same([call(), call()], [expected] * 2)


def test_bad_arguments(name):
    a = integers(4, 4)
    with pytest.raises(ValueError, match="reduce_op must be"):
        fused_matmul_reduce_scatter(a, a, "max", 0, name)
    with pytest.raises(ValueError, match="group_name is 'nobody'"):
        fused_matmul_reduce_scatter(a, a, "sum", 0, "nobody")
    with pytest.raises(TypeError, match="group_name must be"):
        fused_all_gather_matmul(a, [a], 0, dist.group.WORLD)
    with pytest.raises(TypeError, match="Bs must be a list"):
        fused_all_gather_matmul(a, a, 0, name)
    with pytest.raises(TypeError, match="must be a plain torch tensor"):
        fused_matmul_reduce_scatter(None, a, "sum", 0, name)


@pytest.fixture(params=["functions", "operators"])
def scaled(request):
    """Ours, or torch's operators with ours behind them."""
    if request.param == "operators":
        distmm.symm_mem.install()
    yield distmm.symm_mem if request.param == "functions" else torch.ops.symm_mem
    distmm.symm_mem.uninstall()


def whole_numbers(seed, *shape):
    return data.integers(shape, torch.float32, seed).to(DEVICE)


def powers(seed, *shape):
    return torch.tensor([0.5, 1.0, 2.0], device=DEVICE)[whole_numbers(seed, *shape).long() % 3]


def layout_on_meta(operator, *arguments):
    on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
    return layout(operator(*on_meta))


def layout(results):
    return [(x.shape, x.stride(), x.dtype) for x in tree_leaves(results)]


@pytest.mark.parametrize("out_dtypes", [[torch.bfloat16] * 2, [None, torch.float32]], ids=str)
@pytest.mark.parametrize("scale", ["tensor", "own rows", "all rows"])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_scaled_gather(group, name, scaled, dim, scale, out_dtypes):
    """A scale for the tensor is this rank's, whichever rank a row comes from."""
    rank, by_rows = group.rank, scale != "tensor"
    shards = [whole_numbers(r, 2, 8, 16) for r in range(group.size)]
    scales = [powers(r, 2, 8, 1) for r in range(group.size)]
    of_all = torch.cat(scales, dim) if by_rows else torch.tensor(2.0**-rank, device=DEVICE)
    widths = (16, 32)
    bs = [whole_numbers(10 + rank, n, 16).to(FP8).T for n in widths]
    of_bs = [powers(rank, 1, n) if by_rows else powers(n, 1) for n in widths]
    biases = [None, whole_numbers(rank, 32).bfloat16()]
    arguments = (shards[rank].to(FP8), bs, scales[rank] if scale == "own rows" else of_all, of_bs)
    arguments += (dim, name, biases, [None] * 2, out_dtypes, [False, True])
    whole, products = results = scaled.fused_all_gather_scaled_matmul(*arguments)

    data.assert_same(whole.float(), torch.cat(shards, dim))
    for product, b, of_b, bias, dtype in zip(products, bs, of_bs, biases, out_dtypes, strict=True):
        exact = (whole.double() * of_all) @ (b.double() * of_b) + (0 if bias is None else bias)
        data.assert_same(product.float(), exact.float().to(dtype or FP8).float())
    operator = torch.ops.symm_mem.fused_all_gather_scaled_matmul
    assert layout(results) == layout_on_meta(operator, *arguments)


@pytest.mark.parametrize(("op", "by_rows"), [("sum", False), ("sum", True), ("avg", True)])
@pytest.mark.parametrize(("rows", "dim"), [((32,), 0), ((32,), 1), ((4, 8), 1)], ids=str)
def test_the_scaled_scatter(group, name, scaled, rows, dim, op, by_rows):
    """Each rank has its own bias. An `A` of 32 rows stands for a flattened one of 4 x 8."""

    def operands(rank):
        a, b = whole_numbers(rank, *rows, 16), whole_numbers(10 + rank, 16, 16).T
        of_a, of_b = (powers(rank, *rows, 1), powers(rank, 1, 16))
        scales = (of_a, of_b) if by_rows else (powers(rank, 1), powers(rank + 1, 1))
        return a, b, *scales, whole_numbers(rank, 16)

    a, b, of_a, of_b, bias = operands(group.rank)
    arguments = (a.to(FP8), b.to(FP8), of_a, of_b, op, dim, 0, name, [4, 8, 16], bias.half())
    arguments += (None, torch.float16)
    shard = scaled.fused_scaled_matmul_reduce_scatter(*arguments)

    everyone = map(operands, range(group.size))
    total = sum(
        (a * of_a).double() @ (b * of_b).double() + bias for a, b, of_a, of_b, bias in everyone
    )
    total = total.view(4, 8, 16) / (group.size if op == "avg" else 1)
    data.assert_same(shard, total.chunk(group.size, dim)[group.rank].half())
    operator = torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter
    assert layout(shard) == layout_on_meta(operator, *arguments)
    if not by_rows:  # which is all that torch multiplies on a CPU
        data.assert_same(shard, theirs._fused_scaled_matmul_reduce_scatter_fallback(*arguments))


def in_blocks(rank, columns):
    """Operands with ragged last blocks, their scales, and what both stand for."""
    a, b = whole_numbers(rank, 2, 8, 272), whole_numbers(10 + rank, 144, 272).T
    of_a, of_b = powers(rank, 2, 8, 3), powers(rank + 1, 3, -(-144 // columns))
    each_of_a = of_a.repeat_interleave(128, -1)[..., :272]
    each_of_b = of_b.repeat_interleave(128, 0).repeat_interleave(columns, 1)[:272, :144]
    return a.to(FP8), b.to(FP8), of_a, of_b, (a * each_of_a).double(), (b * each_of_b).double()


@pytest.mark.parametrize(
    ("columns", "dim", "replicated"), [(128, 0, False), (128, 1, True), (1, 1, False)]
)
def test_block_scales(group, name, scaled, columns, dim, replicated):
    everyone = [in_blocks(rank, columns) for rank in range(group.size)]
    a, b, of_a, of_b, _, true_b = everyone[group.rank]
    all_a, of_all, true_a = (torch.cat([x[i].double() for x in everyone], dim) for i in (0, 2, 4))
    scale, options = (
        of_all.float() if replicated else of_a,
        ([None], [None], [torch.float32], [False]),
    )
    with distmm.record() as calls:
        whole, (product,) = scaled.fused_all_gather_scaled_matmul(
            a, [b], scale, [of_b], dim, name, *options
        )
        shard = scaled.fused_scaled_matmul_reduce_scatter(
            a, b, of_a, of_b, "sum", dim, 0, name, [2, 8, 144], out_dtype=torch.float32
        )
    assert [entry.name for entry in calls] == ["all_gather_matmul", "matmul_reduce_scatter"]
    data.assert_same((whole.double(), product.double()), (all_a, true_a @ true_b))
    total = sum(x[4] @ x[5] for x in everyone)
    data.assert_same(shard.double(), total.chunk(group.size, dim)[group.rank])


def test_bad_scaled_arguments(name):
    a, one = integers(4, 16).to(FP8), torch.ones((), device=DEVICE)
    good = {"A": a, "A_scale": one, "group_name": name}
    scatter = good | {"B": a.T, "B_scale": one, "reduce_op": "sum", "output_shape": [4, 4]}
    scatter |= {"orig_scatter_dim": 0, "scatter_dim_after_maybe_reshape": 0}
    for wrong, error in [
        ({"A": a.float()}, ValueError),
        ({"A_scale": 1.0}, TypeError),
        ({"B_scale": one.expand(2, 4)}, ValueError),
        ({"output_shape": [6, 4]}, ValueError),
        ({"result_scale": one}, ValueError),
        ({"out_dtype": torch.int8}, TypeError),
    ]:
        with pytest.raises(error, match=f"^{next(iter(wrong))} "):
            fused_scaled_matmul_reduce_scatter(**scatter | wrong)
    gather = good | {"Bs": [a.T], "B_scales": [one], "gather_dim": 0, "use_fast_accum": [False]}
    gather |= {key: [None] for key in ("biases", "result_scales", "out_dtypes")}
    for wrong, error in [
        ({"biases": None}, TypeError),
        ({"B_scales": []}, ValueError),
        ({"A_scale": one.expand(3, 1)}, ValueError),
        ({"gather_dim": 2}, ValueError),
    ]:
        with pytest.raises(error, match=f"^{next(iter(wrong))} "):
            fused_all_gather_scaled_matmul(**gather | wrong)
