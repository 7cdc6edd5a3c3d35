"""What a user of mpi4py with NumPy or CuPy relies on. tests/test_mpi.py runs it on four ranks.

The arrays are CuPy's if DISTMM_TEST_ARRAYS says so.
"""

import importlib
import os

import numpy as np
import pytest
from mpi4py import MPI
from support import docs

import distmm

xp = importlib.import_module(os.environ.get("DISTMM_TEST_ARRAYS", "numpy"))
DEVICE = "cpu" if xp is np else None
WORLD = MPI.COMM_WORLD


@pytest.fixture(scope="module")
def group():
    with distmm.init(WORLD, device=DEVICE, timeout=120) as opened:
        yield opened


def integers(shape, dtype, *seed):
    real, imaginary = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def operands(ranks, dtype, seed=0):
    return [
        (integers((24, 16), dtype, seed, r, 0), integers((16, 40), dtype, seed, r, 1))
        for r in ranks
    ]


def assert_same(result, expected):
    assert type(result) is xp.ndarray and result.dtype == expected.dtype
    np.testing.assert_array_equal(result if xp is np else result.get(), expected)


def check_operations(group, ranks, dtype, order):
    pairs, bias = operands(ranks, dtype), integers((40,), dtype, 9)
    a, b = (xp.asarray(x, order=order) for x in pairs[group.rank])
    options = {"bias": xp.asarray(bias), "alpha": 2j if bias.dtype.kind == "c" else 2}
    own, total = pairs[group.rank], sum(options["alpha"] * (x @ y) for x, y in pairs) + bias
    shard = np.split(total, group.size)[group.rank]
    whole = np.concatenate([x for x, _ in pairs])
    for function, arguments, expected in [
        (distmm.matmul, (a, b), options["alpha"] * (own[0] @ own[1]) + bias),
        (distmm.matmul_reduce_scatter, (a, b, group), shard),
        (distmm.matmul_all_reduce, (a, b, group), total),
        (distmm.all_gather_matmul, (a, b, group), options["alpha"] * (whole @ own[1]) + bias),
    ]:
        assert_same(function(*arguments, **options), expected)
        out = xp.zeros(expected.shape, dtype, order=order)
        assert function(*arguments, **options, out=out) is out
        assert_same(out, expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_each_dtype_in_each_order(group, dtype, order):
    check_operations(group, range(group.size), dtype, order)


def test_split_communicators(group):
    for colour in (WORLD.rank % 2, WORLD.rank // 2):
        comm = WORLD.Split(colour, -WORLD.rank)
        with distmm.init(comm, device=DEVICE, timeout=120) as half:
            assert (half.rank, half.size) == (comm.rank, comm.size)
            ranks = comm.allgather(WORLD.rank)
            comm.Free()
            check_operations(half, ranks, "float64", "C")
            check_operations(group, range(group.size), "float64", "C")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("scatters", [True, False])
def test_the_norms_in_place(group, scatters, order):
    pairs = operands(range(group.size), "float64")
    total = sum(a @ b for a, b in pairs)
    h = (np.split(total, group.size)[group.rank] if scatters else total) + 1
    function = distmm.matmul_reduce_scatter_norm if scatters else distmm.matmul_all_reduce_norm
    residual, y = xp.ones(h.shape, order=order), xp.empty(h.shape, order=order)
    a, b = map(xp.asarray, pairs[group.rank])
    results = function(a, b, group, weight=xp.ones(40), eps=0, residual=residual, out=(y, residual))
    assert results[0] is y and results[1] is residual
    assert_same(residual, h)
    expected = h / np.sqrt((h * h).mean(-1, keepdims=True))
    np.testing.assert_allclose(np.array(y.tolist()), expected, rtol=1e-14)


def test_several_weights_and_the_gathered_rows(group):
    pairs = operands(range(group.size), "complex128")
    a, b = map(xp.asarray, pairs[group.rank])
    group.prepare(distmm.all_gather_matmul, a, [b, b.conj()], group, return_gathered=True)
    results, gathered = distmm.all_gather_matmul(a, [b, b.conj()], group, return_gathered=True)
    whole = np.concatenate([x for x, _ in pairs])
    assert_same(gathered, whole)
    assert_same(results[1], whole @ pairs[group.rank][1].conj())


def test_numpy_dtypes_and_scalars_serve_as_arguments(group):
    pairs = operands(range(group.size), "float64")
    a, b = map(xp.asarray, pairs[group.rank])
    options = {"out_dtype": np.float32, "wire_dtype": a.dtype, "alpha": np.float32(2)}
    result = distmm.matmul_reduce_scatter(a, b, group, counts=np.full(4, 6), **options)
    total = 2 * sum(x @ y for x, y in pairs)
    assert_same(result, np.split(total, 4)[group.rank].astype(np.float32))


def address(array):
    return array.ctypes.data if xp is np else array.data.ptr


@pytest.mark.parametrize("order", "CF")
def test_the_kernel_gets_the_callers_own_memory(registry, order):
    seen = []

    @distmm.register("matmul", type="cpu" if xp is np else "gpu", model=_model())
    class Spy:
        def __init__(self, call):
            pass

        def __call__(self, a, b, bias, out):
            seen[:] = [x.data_ptr() for x in (a, b, out)]

    a, b = (xp.asarray(x, order=order) for x in operands([0], "complex128")[0])
    result = distmm.matmul(a, b)
    assert seen == [address(x) for x in (a, b, result)]
    out = xp.empty_like(result)
    distmm.matmul(a, b, out=out)
    assert seen[2] == address(out)


def _model():
    x = xp.ones((1, 1))
    return distmm.explain(distmm.matmul, x, x).device.model


if xp is not np:

    def test_work_is_queued_on_cupys_current_stream(group):
        loop = "for (long long start = clock64(); clock64() - start < 400000000;);"
        spin = xp.RawKernel(f'extern "C" __global__ void spin() {{ {loop} }}', "spin")
        pairs = operands(range(group.size), "float64")
        late, b = map(xp.asarray, pairs[group.rank])
        a = xp.zeros_like(late)
        with xp.cuda.Stream(non_blocking=True) as stream:
            xp.cuda.Device().synchronize()
            for delayed in (False, True):  # the first round loads every kernel, which may wait
                a.fill(0)
                spin((1,), (1,), ())
                a += late
                doubled = 2 * distmm.matmul_all_reduce(a, b, group)
                assert not (delayed and stream.done), "the call waited for the GPU"
                stream.synchronize()
                assert_same(doubled, 2 * sum(x @ y for x, y in pairs))

    def test_a_numpy_array_is_refused_by_a_gpus_group(group):
        with pytest.raises(ValueError, match="a is on device cpu"):
            distmm.matmul_all_reduce(np.ones((4, 4)), np.ones((4, 4)), group)


def test_the_example_in_the_docs():
    """With fewer rows, of which each rank has its own number."""
    source = docs.example("mpi.md", "MPI with NumPy and CuPy")
    source = source.replace("100_000", str(100 + WORLD.rank))
    if xp is np:
        source = source.replace("cupy", "numpy").replace("WORLD)", 'WORLD, device="cpu")')
    found = docs.run(source)
    assert type(found["gram"]) is xp.ndarray
    rows, gram = (found[name] if xp is np else found[name].get() for name in ("rows", "gram"))
    np.testing.assert_allclose(gram, WORLD.allreduce(rows.T @ rows), rtol=1e-12)
