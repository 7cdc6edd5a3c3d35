"""`testing.mirror` on a GPU. The operands are small integers, so every result is exact."""

from functools import partial

import pytest
import torch
from support import data, mirrors

import distmm
from distmm.jit import driver
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.slots import ONE_STEP_BYTES
from distmm.testing.partitions import partitions

pytestmark = pytest.mark.gpu

RANKS, N, K = 8, 1032, 32
# Empty, short and even shards, within a cell, astride cells and of whole cells.
ROWS = (1, 5, 8, 20, 100, 128, 600, 1024, 1100)
dtypes = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32], ids=["fused", "portable"]
)


@pytest.fixture
def group():
    with distmm.testing.mirror(RANKS, timeout=5) as group:
        yield group


def draw(*shape, dtype=torch.bfloat16):
    """Eight sums of K products of these are whole numbers that bfloat16 holds."""
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def operands(m, dtype=torch.bfloat16):
    a, b = draw(1, m, K, dtype=dtype), draw(N, K, dtype=dtype).T
    return a, b, a.double() @ b.double()


def all_reduced(product, group, dtype=torch.bfloat16):
    steps = 1 if RANKS * product.numel() * dtype.itemsize <= ONE_STEP_BYTES else 2
    return mirrors.all_reduced(product, group.counts(product.shape[1]), steps)


def check(result, exact, tolerance=0):
    known = ~exact.isnan()
    assert result.shape == exact.shape
    torch.testing.assert_close(result[known].double(), exact[known], rtol=tolerance, atol=tolerance)


@dtypes
def test_reductions(group, dtype):
    assert (group.rank, group.size) == (0, RANKS)
    weight = draw(N, dtype=dtype)
    for m in ROWS:
        a, b, product = operands(m, dtype)
        shard, total = (
            mirrors.shard_sum(product, group.counts(m)),
            all_reduced(product, group, dtype),
        )
        check(distmm.matmul_reduce_scatter(a, b, group), shard)
        check(distmm.matmul_all_reduce(a, b, group), total)
        for function, exact in (
            (distmm.matmul_reduce_scatter_norm, shard),
            (distmm.matmul_all_reduce_norm, total),
        ):
            residual = draw(*exact.shape, dtype=dtype)
            y, h = function(a, b, group, weight=weight, residual=residual)
            check(h, exact + residual)
            check(y, torch.rms_norm(exact + residual, [N], weight.double(), 1e-6), 2**-7)


@pytest.mark.parametrize(
    ("axis", "counts"),
    [(0, [2] * 7 + [1]), (1, [0, 9] * 4), (1, [3, 200] * 4), (2, [129] * 8)],
)
def test_other_shards(group, axis, counts):
    shape = [2, 40, N]
    shape[axis] = sum(counts)
    a, b = draw(*shape[:2], K), draw(shape[0], K, shape[2])
    shard = distmm.matmul_reduce_scatter(a, b, group, scatter_dim=axis, counts=counts)
    check(shard, mirrors.shard_sum(a.double() @ b.double(), counts, axis))


@dtypes
def test_all_gather(group, dtype):
    for m in ROWS:
        counts = group.counts(m)
        own, b, product = operands(counts[0], dtype)
        gather = partial(distmm.all_gather_matmul, own, b, group, counts=counts)
        check(gather(), mirrors.gathered(product, m))
        check(gather(return_gathered=True)[1], mirrors.gathered(own, m).double())
    with pytest.raises(ValueError, match="put the largest count first"):
        distmm.all_gather_matmul(own[:, :1], b, group, counts=[1, 2] * 4)


@pytest.mark.parametrize("tile", trimmed.offered("all_gather_matmul"), ids=lambda tile: tile.name)
def test_all_gather_on_every_trimmed_tile(group, force, tile):
    """In every cluster and both layouts, with more tiles than SMs."""
    own, b = draw(1, 301, 1000), draw(1000, 16 * tile.cols - 24)
    exact = mirrors.gathered((own.double() @ b.double()).bfloat16().double(), RANKS * 301)
    for i, sharing in enumerate(trimmed.SHARINGS):
        force(tile=tile._replace(down=2 * (1204 // tile.rows + 1 + i), sharing=sharing))
        check(distmm.all_gather_matmul(own, b.T.contiguous().T if i % 2 else b, group), exact)


def test_prepared_calls_replay_in_a_graph_on_new_values(group):
    (a, b, _), weight = operands(256), draw(N)
    group.prepare(distmm.matmul_reduce_scatter, a, b, group)
    group.prepare(distmm.matmul_all_reduce_norm, a, b, group, weight=weight)
    group.prepare(distmm.all_gather_matmul, a[:, :32], b, group)
    choice = distmm.explain(distmm.matmul_reduce_scatter, a, b, group)
    assert "mirror" in choice.transport and not choice.fallback

    graph, results = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for m in (1, 20, 201, 256):
            counts = group.counts(m)
            results[m] = (
                distmm.matmul_reduce_scatter(a[:, :m], b, group),
                distmm.matmul_all_reduce_norm(a[:, :m], b, group, weight=weight)[1],
                distmm.all_gather_matmul(a[:, : counts[0]], b, group, counts=counts),
            )
    for _ in range(3):
        product = a.copy_(draw(*a.shape)).double() @ b.double()
        graph.replay()
        group.synchronize()
        for m, (shard, h, gathered) in results.items():
            counts = group.counts(m)
            check(shard, mirrors.shard_sum(product[:, :m], counts))
            check(h, all_reduced(product[:, :m], group))
            check(gathered, mirrors.gathered(product[:, : counts[0]], m))
        distmm.matmul_all_reduce(*operands(4096)[:2], group)  # outgrows the graph's workspace


def test_calls_in_parts_end():
    a, b, _ = operands(2100)
    with distmm.testing.mirror(RANKS, timeout=5, max_workspace_bytes=2 << 20) as group:
        distmm.matmul_reduce_scatter(a, b, group)
        distmm.matmul_all_reduce(a, b, group)
        own = draw(1, 512, 512)
        _, rows = distmm.all_gather_matmul(own, draw(512, 0), group, return_gathered=True)
        check(rows, mirrors.gathered(own, 512 * RANKS).double())
        group.synchronize()
        assert group.workspace_bytes == 2 << 20


def test_a_mirror_of_one_is_a_group_of_one():
    a, b, product = operands(100)
    with distmm.testing.mirror(1) as group:
        check(distmm.matmul_all_reduce(a, b, group), product)


def test_a_split_of_k_on_a_stream_with_fewer_sms():
    """The tile is chosen for the whole GPU, with a larger cluster than such a stream may offer."""
    a, b = (data.integers(shape, torch.bfloat16, 0).cuda() for shape in ((8, 4096), (4096, 128)))
    exact = (a.double() @ b.double()).bfloat16()
    _, streams = partitions(driver.gpu(0), 8)
    with distmm.testing.mirror(1) as group:
        for stream in (streams[0], torch.cuda.current_stream()):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for function in (distmm.all_gather_matmul, distmm.matmul_reduce_scatter):
                    data.assert_same(function(a, b, group), exact)


def test_trimmed_tiles_share_less_on_a_stream_with_fewer_sms(force):
    force(tile=trimmed.offered("all_gather_matmul")[-1]._replace(down=4, sharing=(2, 4)))
    a, b = draw(500, 200), draw(200, 1024)
    _, streams = partitions(driver.gpu(0), 8)
    with distmm.testing.mirror(1) as group:
        for stream in (streams[0], torch.cuda.current_stream(), streams[1]):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                check(distmm.all_gather_matmul(a, b, group), a.double() @ b.double())
