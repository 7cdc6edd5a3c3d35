"""`activation` and `accumulate` on `matmul`, on the GPU where there is one."""

import random

import numpy as np
import pytest
import torch
from support import data
from support.activations import (
    GATED,
    NAMES,
    activated,
    assert_rounded_once,
    check_matmul,
)
from torch.utils.flop_counter import FlopCounterMode

import distmm
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.arch.sm90 import HOPPER

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("seed", range(48))
def test_random_calls(device, seed):
    rng, name = random.Random(seed), (*NAMES, None)[seed % 8]
    batch = rng.choice([(), (), (3,)])
    m, n, k = (rng.choice([rng.randint(0, 9), rng.randint(1, 400), 256, 144]) for _ in range(3))
    dtypes = rng.choice(
        [(BF16, BF16), (BF16, BF16), (BF16, FP32), (FP8, BF16), (FP16, FP16), (FP32, FP32)]
    )
    shapes = (*batch, m, k), (*rng.choice([batch, ()]), k, n)
    check_matmul(rng, name, *shapes, *dtypes, device, accumulate=name is None or rng.random() < 0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER.tiles(BF16, "matmul"), ids=lambda tile: tile.name)
def test_every_tile(device, force, tile):
    gates = not tile.down or tile in trimmed.offered("matmul", True)
    rng, name = random.Random(tile.name), "swiglu" if gates else "gelu_tanh"
    for k in (72, 584, 333, 64, 200, 136):
        force(
            tile=tile._replace(
                down=tile.down and 2440 // (tile.rows - 20), sharing=(1, 1 + bool(tile.down))
            )
        )
        check_matmul(rng, name, (2440, k), (k, 2184), BF16, BF16, device)
        if not tile.down:
            check_matmul(rng, name, (2440, k), (k, 2184), BF16, BF16, device, accumulate=True)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 40, 136, 300, 1100])
def test_a_layers_weights_are_read_in_place(device, m):
    """At the sizes where K is split, and where tiles are trimmed."""
    a, weight = (data.integers((rows, 4096), BF16, rows).to(device) for rows in (m, 3584))
    inputs, out = a.double() @ weight.double().T / 256, a.new_empty(m, 1792)
    for b in (weight.T, [x.T.clone() for x in weight.chunk(2)], weight.T.contiguous()):
        torch.cuda.reset_peak_memory_stats()
        distmm.matmul(
            a, b, alpha=1 / 256, activation="swiglu", out=out.fill_(torch.nan), strict=True
        )
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        assert_rounded_once(out, inputs, "swiglu")


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_extreme_inputs(device, name):
    x = torch.tensor(
        [-1e30, -200, -90, -20, -1e-30, 0, 1e-30, 20, 200, 1e30, torch.nan], dtype=BF16
    )
    a = x[:, None].to(device)
    result = distmm.matmul(a, a.new_ones(1, 1), activation=name)
    torch.testing.assert_close(
        result, activated(a.double(), name).to(BF16), rtol=0, atol=1e-37, equal_nan=True
    )


def test_accumulating_rounds_once(device):
    """The product is 257, which bfloat16 would round to 256."""
    a, out = (
        torch.ones(1, 257, dtype=BF16, device=device),
        torch.ones(1, 1, dtype=BF16, device=device),
    )
    assert distmm.matmul(a, a.T, out=out, accumulate=True).item() == 258


def test_a_float32_weight_gradient_adds_up_over_steps(device):
    total, expected = torch.zeros(200, 136, device=device), 0
    for step in range(3):
        g, x = (data.integers((320, n), BF16, step + n).to(device) for n in (200, 136))
        distmm.matmul(g.T, x, out=total, accumulate=True)
        expected += g.T.float() @ x.float()
    data.assert_same(total, expected)


def test_batch_invariance(device):
    a, b = (data.normal((rows, 200), BF16, rows).to(device) for rows in (300, 2 * 77))
    options = {"activation": "swiglu", "batch_invariant": True, "out_dtype": FP32}
    whole = distmm.matmul(a, b.T, **options)
    for rows in (slice(1), slice(37, 42), slice(100, 299)):
        data.assert_same(distmm.matmul(a[rows], b.T, **options), whole[rows])


def leaves(device, dtype, listed, m=5, n=3, k=4):
    shapes = [(2, m, k), *[(n, k), (n,)] * 2] if listed else [(2, m, k), (2 * n, k), (2 * n,)]
    return [data.normal(x, dtype, i).to(device).requires_grad_() for i, x in enumerate(shapes)]


def ours(name, a, *parameters):
    b, bias = [weight.T for weight in parameters[::2]], list(parameters[1::2])
    b, bias = (b, bias) if len(b) == 2 else (*b, *bias)
    return distmm.matmul(a, b, alpha=0.5, bias=bias, activation=name)


def torchs(name, a, *parameters):
    return activated(0.5 * a @ torch.cat(parameters[::2]).T + torch.cat(parameters[1::2]), name)


FORMS = [(name, False) for name in NAMES] + [(name, True) for name in GATED]


@pytest.mark.parametrize(("name", "listed"), FORMS)
def test_first_and_second_derivatives(device, name, listed):
    inputs = leaves(device, FP64, listed)
    assert torch.autograd.gradcheck(lambda *x: ours(name, *x), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: ours(name, *x), inputs, fast_mode=True)


@pytest.mark.parametrize(("name", "listed"), [("gelu", False), ("swiglu", False), ("swiglu", True)])
@pytest.mark.parametrize("m", [3, 700])
def test_gradients_in_bfloat16_are_as_accurate_as_torchs(device, name, listed, m):
    inputs = leaves(device, BF16, listed, m, 1100 if device.type == "cuda" else 44, 72)

    def everything(function, tensors):
        y = function(name, *tensors)
        return y, *torch.autograd.grad(y, tensors, data.normal(y.shape, BF16, 9).to(y))

    exact = everything(torchs, [x.detach().double().requires_grad_() for x in inputs])
    for each in zip(everything(ours, inputs), everything(torchs, inputs), exact, strict=True):
        data.assert_as_accurate(*each)


def test_a_compiled_graph_gives_the_same(device):
    def step(total, *inputs):
        distmm.matmul(inputs[0][0].detach(), inputs[1].detach().T, out=total, accumulate=True)
        with torch.no_grad():
            plain = ours("geglu", *inputs)
        return ours("swiglu", *inputs), plain

    inputs, found = leaves(device, FP32, True), []
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        total = torch.ones(5, 3, device=device)
        y, plain = function(total, *inputs)
        found.append((y, plain, total, *torch.autograd.grad(y.sum(), inputs)))
    data.assert_same(*found)


def test_flops_autocast_numpy_and_explain(device):
    a, b = (data.integers(shape, FP32, 0) for shape in ((5, 8), (8, 6)))
    expected = activated(a @ b, "swiglu")
    torch.testing.assert_close(
        torch.from_numpy(distmm.matmul(a.numpy(), np.hsplit(b.numpy(), 2), activation="swiglu")),
        expected,
    )
    a, b = a.to(device), b.to(device)
    with FlopCounterMode(display=False) as counter:
        out = distmm.matmul(a, b.chunk(2, 1), activation="swiglu")
        distmm.matmul(a, b, activation="swiglu", out=out, accumulate=True)
    assert counter.get_total_flops() == 2 * (2 * 5 * 8 * 6)
    torch.testing.assert_close(out.cpu(), 2 * expected)
    with torch.autocast(device.type, BF16):
        assert distmm.matmul(a, b.chunk(2, 1), activation="swiglu").dtype == BF16
    assert distmm.explain(distmm.matmul, a, b, out=out, activation="geglu", accumulate=True).kernel


def test_a_kernel_class_gets_only_the_calls_that_it_asks_for(registry):
    seen = []

    @distmm.register("matmul", type="cpu")
    class Older(distmm.select("matmul", distmm.Device("cpu"))):
        def __call__(self, a, b, bias, out):
            seen.append("plain")

    a = torch.ones(2, 2)
    assert distmm.matmul(a, -a, activation="relu").tolist() == [[0, 0], [0, 0]]
    assert distmm.matmul(a, a, out=a.clone(), accumulate=True).tolist() == [[3, 3], [3, 3]]
    assert not seen
    distmm.matmul(a, a)
    assert seen


A, B = torch.ones(2, 4), torch.ones(4, 6)


@pytest.mark.parametrize(
    ("b", "options", "error", "message"),
    [
        (B, {"activation": "tanh"}, ValueError, "activation must be \"relu\" or .* not 'tanh'"),
        (B, {"activation": torch.relu}, ValueError, "activation must be"),
        (B[:, :5], {"activation": "swiglu"}, ValueError, "b has 5 columns, but swiglu takes two"),
        ([B] * 3, {"activation": "geglu"}, ValueError, r"b has 3 entries.*\[gate, up\]"),
        ([B, B[:, :5]], {"activation": "swiglu"}, ValueError, "gate and up differ in shape"),
        ([B, B.double()], {"activation": "swiglu"}, TypeError, "b has float64"),
        ([B, B], {"activation": "relu"}, TypeError, "b may be a list only with a gated"),
        ([B, B], {"activation": "swiglu", "bias": B[0]}, TypeError, "bias must be a list"),
        (
            B,
            {"activation": "swiglu", "bias": B[0, :3]},
            ValueError,
            r"bias must have shape .*\[6\]",
        ),
        (B, {"activation": "swiglu", "out": A @ B}, ValueError, r"the result has \[2, 3\]"),
        (B, {"accumulate": True}, ValueError, "accumulate needs an out"),
        (B[:, :4], {"accumulate": True, "out": A}, ValueError, "out overlaps a"),
        (B, {"accumulate": True, "out": (A @ B).long()}, TypeError, "the dtype of out is int64"),
        (B, {"accumulate": [1]}, ValueError, "accumulate needs an out"),
        (B, {"accumulate": True, "out": (A @ B).requires_grad_()}, ValueError, "require gradients"),
    ],
)
def test_a_bad_argument_is_named(b, options, error, message):
    with pytest.raises(error, match=message):
        distmm.matmul(A, b, **options)


def test_an_operator_refuses_a_list_that_is_not_a_gated_pair():
    with pytest.raises(ValueError, match="b must be one weight"):
        torch.ops.distmm.matmul_activated(A, [B, B], activation="relu")


def test_complex_numbers_accumulate_but_have_no_activation():
    a, b = A * 1j, B * 1j
    assert (distmm.matmul(a, b, out=a @ b, accumulate=True) == -8).all()
    with pytest.raises(TypeError, match="an activation takes real numbers"):
        distmm.matmul(a, b, activation="relu")
