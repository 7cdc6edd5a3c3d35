"""`matmul`, on the GPU where there is one."""

import functools
import itertools
import random
import shutil
import sys
import threading

import numpy as np
import pytest
import torch
from support import data
from support.launching import PROGRAMS, run

import distmm
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch import sm90_trimmed as trimmed

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def operands(a_shape, b_shape, device, dtype=BF16, make=data.integers):
    return make(a_shape, dtype, 1).to(device), make(b_shape, dtype, 2).to(device)


def check(a, b, alpha=1, bias=None, out_dtype=None, **options):
    expected = alpha * (data.exact(a) @ data.exact(b)) + (0 if bias is None else bias)
    result = distmm.matmul(a, b, alpha=alpha, bias=bias, out_dtype=out_dtype, **options)
    data.assert_same(result, expected.to(out_dtype or a.dtype))


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_strides(device, seed):
    rng = random.Random(seed)
    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
    m, n, k = (rng.choice([rng.randint(0, 9), rng.randint(1, 400), 256, 72]) for _ in range(3))
    a_batch, b_batch = ([rng.choice([size, size, 1]) for size in batch] for _ in range(2))
    a, b = operands((*a_batch, m, k), (*rng.choice([b_batch, []]), k, n), device)
    bias = data.integers((n,), BF16, seed)
    a, b, bias = (data.laid_out(x, rng.choice(data.LAYOUTS), device) for x in (a, b, bias))
    poison = torch.matmul(a.float(), b.float()).to(BF16) * torch.nan
    out = data.laid_out(poison, rng.choice(data.LAYOUTS), device, 999)
    check(a, b, alpha=rng.choice([1, -0.5]), bias=rng.choice([None, bias]), out=out)
    assert not out.isnan().any() and data.surroundings_intact(out, 999)


@pytest.mark.parametrize("k", [9, 64, 70, 200])
def test_a_nan_stays_in_its_row(device, k):
    a, b = operands((28, k), (k, 32), device)
    expected = (data.exact(a) @ data.exact(b)).to(BF16)
    a[1::2] = torch.nan
    data.assert_same(distmm.matmul(a, b)[::2], expected[::2])


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(FP16, None), (BF16, FP32), (FP32, None), (torch.float64, None), (torch.complex64, None)],
    ids=str,
)
def test_dtypes(device, dtype, out_dtype):
    a, b = operands((2, 70, 600), (600, 72), device, dtype)
    check(a, b, 2, data.integers((72,), dtype, 3).to(device), out_dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_random_data_is_as_accurate_as_torch(device, dtype):
    a, b = operands((120, 1000), (1000, 136), device, dtype, data.normal)
    data.assert_as_accurate(distmm.matmul(a, b), a @ b, a.double() @ b.double())


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_batch_invariance(device, dtype):
    n = 4096 if device.type == "cuda" else 136
    a, b = operands((2048, 520), (520, n), device, dtype, data.normal)
    whole = distmm.matmul(a, b, batch_invariant=True)
    for rows in (slice(1664), slice(37, 42), slice(100, 400), slice(2047, None)):
        data.assert_same(distmm.matmul(a[rows], b, batch_invariant=True), whole[rows])


def test_autocast_casts_the_operands(device):
    a, b = operands((20, 30), (30, 40), device, FP32, data.normal)
    with torch.autocast(device.type, BF16):
        inside = distmm.matmul(a, b)
    data.assert_same(inside, distmm.matmul(a.to(BF16), b.to(BF16)))


def test_conjugated_views(device):
    a, b = operands((9, 5), (5, 7), device, torch.complex64)
    check(a.conj(), b.mH.contiguous().mH, 1j, b[0].conj())


def test_parameters_get_gradients(device):
    a, b = operands((4, 8), (8, 8), device)
    weight = torch.nn.Parameter(b)
    result = distmm.matmul(a, weight)
    data.assert_same(result.detach(), distmm.matmul(a, b))
    result.sum().backward()
    data.assert_same(weight.grad, a.sum(0)[:, None].expand(8, 8))


def test_threads_share_a_plan(device):
    a, b = operands((4, 64, 64), (64, 64), device)
    results = {}

    def work(i):
        results[i] = torch.stack([distmm.matmul(a[i], b) for _ in range(200)])

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(4):
        assert (results[i] == (a[i].float() @ b.float()).to(BF16)).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex128])
def test_numpy_in_numpy_out(dtype):
    a, b = (np.arange(r * c).reshape(r, c).astype(dtype) for r, c in ((3, 4), (4, 5)))
    b.flags.writeable = False
    result = distmm.matmul(np.asfortranarray(a), b[::-1])
    assert isinstance(result, np.ndarray) and result.dtype == dtype
    np.testing.assert_array_equal(result, a @ b[::-1])
    out = np.zeros((3, 5), dtype)
    assert distmm.matmul(a, b, out=out[::-1]).base is out
    np.testing.assert_array_equal(out[::-1], a @ b)
    with distmm.init(device="cpu") as group:
        np.testing.assert_array_equal(
            distmm.matmul_reduce_scatter(a, b, group, wire_dtype=dtype), a @ b
        )


@pytest.mark.gpu
def test_cupy_in_cupy_out_on_its_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a = cupy.asarray(np.arange(64 * 8).reshape(64, 8) % 5, dtype=np.float16, order="F")
        result = distmm.matmul(a, a.T)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), a.get() @ a.get().T)


@pytest.mark.gpu
def test_cupy_threads_on_their_own_default_streams():
    """One thread's padded operands must not be lent to the other while its kernel is queued."""
    cupy = pytest.importorskip("cupy")
    queued, results = threading.Event(), {}

    def work(value):
        with cupy.cuda.Stream.ptds:
            a = cupy.full((300, 301), value, dtype=np.float16)
            if value == 1:
                distmm.matmul(a, a.T)
                with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.Stream.ptds.ptr)):
                    torch.cuda._sleep(10**9)
            else:
                queued.wait(60)
            result = distmm.matmul(a, a.T)
            queued.set()
            if value == 2:
                kept = [distmm.matmul(a, a.T) for _ in range(8)]
                cupy.cuda.runtime.deviceSynchronize()
                result = cupy.stack(kept)
            results[value] = result.get()

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results[1] == 301).all() and (results[2] == 4 * 301).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tile", tiles.TILES + trimmed.TILES, ids=str)
def test_every_tile_in_every_layout_with_no_copy(device, force, tile):
    force(tile=tile)
    bias = data.integers((4360,), BF16, 3).to(device)
    for steps in range(1, 10):
        a, b = operands((2440, 64 * steps - 8), (64 * steps - 8, 4360), device)
        a = data.laid_out(a, "transposed" if steps & 1 else "dense", device)
        b = data.laid_out(b, "transposed" if steps & 2 else "dense", device)
        check(a, b, bias=bias if steps & 4 else None, strict=True)
        out = a.new_empty(2440, 4360)
        torch.cuda.reset_peak_memory_stats()
        distmm.matmul(a, b, out=out)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [t for t in tiles.TILES if tiles.most_splits(t) > 1], ids=str)
def test_every_split_of_k(device, force, tile):
    """With few tiles, and with many for each cluster."""
    for splits in range(2, tiles.most_splits(tile) + 1):
        force(tile=tile._replace(splits=splits))
        for m, n, k in ((3, 200, 128 * splits - 120), (41, 520, 3000), (1100, 2008, 1160)):
            a, b = operands((m, k), (k, n), device)
            b = data.laid_out(b, "transposed" if splits % 2 else "dense", device)
            check(a, b, out_dtype=FP32 if m == 41 else None, strict=True)


@pytest.mark.gpu
def test_a_split_of_k_gives_the_same_bits_every_time_and_in_a_graph(device):
    a, b = operands((24, 8192), (8192, 1024), device, BF16, data.normal)
    run = functools.partial(distmm.matmul, a, b, out_dtype=FP32)
    first = run()
    assert not torch.equal(first, run(batch_invariant=True))  # so K is split
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    for _ in range(100):
        graph.replay()
        assert torch.equal(run(), first) and torch.equal(replayed, first)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", trimmed.TILES, ids=str)
def test_every_height_of_a_trimmed_tile_in_every_layout(device, force, tile):
    """It has the bits of a whole tile, in any cluster."""
    bias = data.integers((4 * tile.cols - 56,), BF16, 3).to(device)
    for step, layouts in itertools.product(range(8), range(4)):
        m, sharing = (
            max(1, 4 * (tile.rows - 8 * step) - 11),
            trimmed.SHARINGS[(step + layouts) % len(trimmed.SHARINGS)],
        )
        laid = [("dense", "transposed")[layouts >> i & 1] for i in range(2)]
        a, b = map(
            data.laid_out, operands((m, 3000), (3000, len(bias)), device), laid, [device] * 2
        )
        results, a, b = [], a.normal_(), b.normal_()
        for chosen in (tile._replace(down=4, sharing=sharing), tiles.Tile(64, 64, 1)):
            force(tile=chosen)
            results.append(distmm.matmul(a, b, alpha=0.3, bias=bias, strict=True))
        assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", trimmed.TILES, ids=str)
def test_every_cut_of_a_trimmed_tile(device, force, tile):
    """Into a view, with more tiles than SMs."""
    for i, cut in enumerate(range(8, 64, 8)):
        force(tile=tile._replace(down=2, sharing=trimmed.SHARINGS[i % 5], cut=cut))
        m, n = 2 * tile.rows - 11 * i, 72 * (tile.cols - cut) - 8 * (i % 2)
        a, b = operands((m, 200), (200, n), device)
        b = data.laid_out(b, "dense" if i == 3 else "transposed", device)
        out = torch.full((m + 1, n + 64), 999, dtype=BF16, device=device)
        check(a, b, bias=b[0].clone(), out=out[:m, :n], strict=True)
        assert (out[m] == 999).all() and (out[:, n:] == 999).all()


@pytest.mark.gpu
def test_one_plan_takes_a_weight_in_either_layout(device):
    """N = 5120 gets a cut tile, which one layout goes without."""
    a, b = operands((8, 2048), (2048, 5120), device, BF16, data.normal)
    weights = b, b.T.contiguous().T
    first, *others = (distmm.matmul(a, x, batch_invariant=True) for x in weights * 2)
    assert all(torch.equal(first, other) for other in others)
    data.assert_as_accurate(first, a @ b, a.double() @ b.double())


@pytest.mark.gpu
def test_each_launch_of_a_chain_sees_the_last_ones_result(device):
    """A launch starts before the last has ended, and overwrites what that one reads."""
    for m, n in ((8, 5120), (166, 3584), (512, 4096)):
        x, shift = data.integers((m, n), BF16, 1).to(device), torch.eye(n).roll(67, 0)
        shift, pair = shift.to(x).T, (x.clone(), torch.zeros_like(x))
        distmm.matmul(x, shift, out=pair[1])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for i in range(100):
                distmm.matmul(pair[i % 2], shift, out=pair[1 - i % 2])
        graph.replay()
        assert torch.equal(pair[0], x.roll(100 * 67, 1))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    a, b = operands((2**16 + 256, 16), (16, 2**15), device)
    data.assert_same(distmm.matmul(a, b)[-300:], (a[-300:].float() @ b.float()).to(BF16))
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_strict_refuses_the_portable_kernel(device):
    a, b = operands((8, 8), (8, 8), device, FP32)
    assert "not float32" in str(distmm.explain(distmm.matmul, a, b))
    with pytest.raises(distmm.FallbackError, match="not float32"):
        distmm.matmul(a, b, strict=True)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
    sanitizer += ["--kernel-name", "kns=distmm", "--target-processes", "all"]
    sanitizer += [
        "--report-api-errors",
        "no",
    ]  # cuda-bindings asks for functions that may not exist
    command = [*sanitizer, "launch/mpirun.sh", 3, PROGRAMS / "ragged_calls.py"]
    # Without torch's pooling, an access just outside a tensor is outside an allocation.
    _, output = run(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1", PYTHON=sys.executable)
    assert output.count("all right") == 3 and "ERROR SUMMARY: 0 errors" in output
