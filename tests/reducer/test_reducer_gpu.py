"""BlockReducer's results. Each kernel is compiled and launched once, for all the tests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reducer_cases import (
    ARG_MAX,
    EVERY_PATH,
    EVERYTHING,
    MOMENTS,
    SOFTMAX,
    Arrays,
    Kernel,
)

from distmm.jit.cache import compiled
from distmm.jit.driver import gpu
from distmm.jit.launch import Launch

pytestmark = pytest.mark.gpu

TEAMS = 2
ROUNDS = 12
FULL = [Kernel("whole_block", threads, EVERYTHING) for threads in (31, 256, 1000)]
KERNELS = [
    *FULL,
    *(Kernel("whole_block", threads, EVERY_PATH) for threads in (1, 33, 100, 1024)),
    *(Kernel("last_warps", threads, EVERY_PATH) for threads in (32, 256, 929)),
    Kernel("two_teams", 96, EVERY_PATH),
]


def floats(threads, random):
    """[team, round, thread], with a round for each special value."""
    x = random.normal(size=(TEAMS, ROUNDS, threads))
    x[:, 0, -1] = np.nan
    x[:, 1, 0] = -np.nan
    x[:, 2, threads // 2] = np.inf
    x[:, 3, threads // 3] = -np.inf
    x[:, 4] = -np.abs(x[:, 4])
    x[:, 5] = np.abs(x[:, 5])
    x[:, 6] = np.copysign(0, x[:, 6])
    x[:, 7] = -0.0
    x[:, 8] = -np.inf
    x[:, 9] = 1 + x[:, 9] * 1e-9  # doubles that differ only in the low word
    return x


def make_input(case, threads, random):
    """[team, round, thread, part]."""
    shape = (TEAMS, ROUNDS, threads)
    if case in (MOMENTS, SOFTMAX, ARG_MAX):
        x = floats(threads, random)
        present = np.ones(shape, bool)
        present[:, 10:] = random.random(present[:, 10:].shape) < 0.3
        present[:, 10:, -1] = True
        if case == ARG_MAX:
            x[:, 0, 0] = np.nan
            indices = np.where(present, random.permuted(np.indices(shape)[2], axis=2), -1)
            pairs = [np.round(x).astype(np.float32).view(np.int32), indices]
        else:
            x[:, 5] += 1000  # too large for a sum of squares, and for exp
            x[:, 11] = 1e30 if case == MOMENTS else x[:, 11] - 1000
            pairs = [x, present]
        return torch.from_numpy(np.stack(pairs, -1)).to(case.dtype)
    if case.dtype.is_floating_point:
        return torch.from_numpy(floats(threads, random).reshape(*shape, 1)).to(case.dtype)
    dtype = torch.empty(0, dtype=case.dtype).numpy().dtype
    limits = np.iinfo(dtype)
    x = random.integers(limits.min, limits.max, (*shape, case.parts), dtype, endpoint=True)
    if case.parts > 1:
        x[..., 0] |= 1  # an even scale would wipe out the earlier threads
    else:
        x[:, 0] >>= 4 * dtype.itemsize
        x[:, 1] = limits.min
        x[:, 2] = limits.max
    return torch.from_numpy(x)


def run(kernels, inputs):
    """Each kernel's outputs, by case."""
    device = gpu(torch.cuda.current_device())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: compiled(kernel.build(), device.arch), kernels))
    outputs = {}
    for kernel in kernels:
        arrays = {
            case: x.contiguous().view(torch.uint8).cuda() for case, x in inputs[kernel].items()
        }
        parameters = Arrays(tuple(array.data_ptr() for array in arrays.values()), ROUNDS)
        with device.current():
            launch = Launch(device, kernel.build(), parameters)
            launch.queue(TEAMS // kernel.teams, torch.cuda.current_stream().cuda_stream)
        outputs[kernel] = {case: array.cpu().view(case.dtype) for case, array in arrays.items()}
    return outputs


@pytest.fixture(scope="module")
def results():
    """(input, output) by kernel and case."""
    random = np.random.default_rng(0)
    inputs = {k: {case: make_input(case, k.threads, random) for case in k.cases} for k in KERNELS}
    outputs = run(KERNELS, inputs)
    return {k: {case: (inputs[k][case], outputs[k][case]) for case in k.cases} for k in KERNELS}


def taken(results, kernel, *takes):
    """The matching cases, with their inputs and thread 0's outputs."""
    found = [
        (c, x, y[:, :, 0]) for c, (x, y) in results[kernel].items() if c.take.startswith(takes)
    ]
    assert found
    return found


def assert_same_floats(found, expected, case):
    torch.testing.assert_close(
        found, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{case}: {text}"
    )
    assert (found.signbit() == expected.signbit())[~expected.isnan()].all(), case


def pairwise_sum(x):
    if x.shape[2] == 1:
        return x[:, :, 0]
    paired = x.shape[2] // 2 * 2
    return pairwise_sum(torch.cat([x[:, :, 0:paired:2] + x[:, :, 1::2], x[:, :, paired:]], 2))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_every_thread_gets_the_same_bits(results, kernel):
    for case, (_, output) in results[kernel].items():
        as_bytes = output.view(torch.uint8).numpy()
        assert (as_bytes == as_bytes[:, :, :1]).all(), case


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_integers_wrap_and_floats_add_pairwise(results, kernel):
    for case, x, found in taken(results, kernel, "TakeSum"):
        if case.dtype.is_floating_point:
            wide = x.to(torch.promote_types(case.dtype, torch.float32))
            assert_same_floats(found, pairwise_sum(wide).to(case.dtype), case)
        else:
            expected = x.numpy().sum(2, dtype=x.numpy().dtype)
            np.testing.assert_array_equal(found.numpy(), expected, str(case))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_max_and_min(results, kernel):
    for case, x, found in taken(results, kernel, "TakeMax", "TakeMin"):
        best = np.max if case.take == "TakeMax" else np.min
        if case.dtype.is_floating_point:
            wide = x.double().numpy()
            # The best sign settles which zero wins.
            expected = np.copysign(best(wide, 2), best(np.copysign(1, wide), 2))
            assert_same_floats(found.double(), torch.from_numpy(expected), case)
        else:
            np.testing.assert_array_equal(found.numpy(), best(x.numpy(), 2), str(case))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_states_join_in_thread_order(results, kernel):
    for case, x, found in taken(results, kernel, "TakeJoin"):
        states = x.numpy()
        expected = states[:, :, 0].copy()
        for thread in range(1, kernel.threads):
            expected *= states[:, :, thread, :1]
            expected[..., 1:] += states[:, :, thread, 1:]
        np.testing.assert_array_equal(found.numpy(), expected, str(case))


def rows(results, kernel, case):
    """Each reduction's inputs, and its result."""
    x, y = results[kernel][case]
    return zip(x.flatten(0, 1), y[:, :, 0].flatten(0, 1), strict=True)


@pytest.mark.parametrize("kernel", FULL, ids=str)
def test_welford(results, kernel):
    for x, (mean, variance) in rows(results, kernel, MOMENTS):
        values = x[x[:, 1] != 0, 0].double()
        if values.isfinite().all():
            assert mean.item() == pytest.approx(values.mean().item(), rel=1e-6, abs=1e-6)
            centred = values - values[0]
            assert variance.item() == pytest.approx(centred.var(correction=0).item(), rel=1e-3)
        else:
            assert variance.isnan() and not mean.isfinite()


@pytest.mark.parametrize("kernel", FULL, ids=str)
def test_arg_max_takes_nan_and_then_the_lowest_index(results, kernel):
    for x, found in rows(results, kernel, ARG_MAX):
        present = x[x[:, 1] >= 0]
        by_index = present[present[:, 1].argsort()].numpy()
        assert found.tolist() == by_index[by_index[:, 0].view(np.float32).argmax()].tolist()


@pytest.mark.parametrize("kernel", FULL, ids=str)
def test_online_softmax(results, kernel):
    for x, (log_sum_exp, probability) in rows(results, kernel, SOFTMAX):
        expected = x[x[:, 1] != 0, 0].double().logsumexp(0)
        torch.testing.assert_close(log_sum_exp, expected.float(), equal_nan=True)
        torch.testing.assert_close(
            probability, (1 - expected).exp().float(), rtol=1e-5, atol=0, equal_nan=True
        )
