"""`grouped_matmul`, on the GPU where there is one."""

import random

import numpy as np
import pytest
import torch
from support import data, docs, scaled, writers
from support.activations import NAMES, activated
from support.experts import by_expert, check_bad_offsets, check_gradients, check_grouped, offsets_of
from support.training import leaf
from torch.utils.flop_counter import FlopCounterMode

import distmm
from distmm import grouped_matmul
from distmm.kernels.arch.sm90 import HOPPER

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
UNEVEN = (150, 0, 2601, 433, 0, 71)


def operands(device, counts, k=72, n=40, tail=5, dtype=BF16):
    shapes = (sum(counts) + tail, k), (len(counts), k, n)
    return *(data.integers(x, dtype, 0).to(device) for x in shapes), offsets_of(counts, device)


@pytest.mark.parametrize("seed", range(32))
def test_random_calls(device, seed):
    rng = random.Random(seed)
    name, most = rng.choice([None, None, None, "relu", "swiglu"]), rng.choice([8, 8, 70, 300])
    experts = rng.choice([1, 3, 8] if most > 8 else [5, 32, 70])
    counts = [rng.choice([0, 64, *rng.choices(range(most), k=6)]) for _ in range(experts)]
    k, n = (rng.choice([rng.randint(0, 9), rng.randint(1, 400), 256, 144]) for _ in range(2))
    dtypes = rng.choice([(BF16, BF16)] * 3 + [(BF16, FP32), (FP8, BF16), (FP16, FP16), (FP32,) * 2])
    tail = rng.choice([0, 1, 200])
    check_grouped(rng, name, counts, tail, k, n, *dtypes, device, accumulate=rng.random() < 0.15)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(dtype, tile) for dtype in (BF16, FP8) for tile in HOPPER.tiles(dtype, "grouped_matmul")],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_tile(device, force, dtype, tile):
    force(tile=tile)
    rng, forms = random.Random(0), ("blocks", "blocks", FP32)
    for counts, k in ((UNEVEN, 584), ([rng.randint(0, 8) for _ in range(70)], 136)):
        check_grouped(rng, None, counts, 300, k, 1224, dtype, BF16, device, forms=forms)
    if dtype == BF16:
        check_gradients(rng, UNEVEN, 300, 1096, 1224, dtype, device, biased=tile.cols <= 128)


@pytest.mark.parametrize(
    ("counts", "tail"), [(UNEVEN, 9), ((0, 0), 70), ((0, 0), 0), ((3,) * 40, 0)], ids=str
)
def test_gradients_ignore_the_rows_past_the_last_expert(device, counts, tail):
    check_gradients(random.Random(tail), counts, tail, 77, 136, BF16, device)


@pytest.mark.parametrize("name", [None, "gelu", "swiglu", "pair"])
def test_first_and_second_derivatives(device, name):
    offsets = offsets_of((2, 0, 3), device)

    def layer(a, b, bias):
        if name == "pair":
            b, bias = list(b.chunk(2, -1)), [None, bias[:, :2]]
        activation = "geglu" if name == "pair" else name
        return grouped_matmul(a, b, offsets, alpha=0.5, bias=bias, activation=activation)

    inputs = leaf(6, 3), leaf(3, 3, 4, seed=1), leaf(3, 4, seed=2)
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize("name", NAMES[-3:-2] + NAMES[:1])
def test_an_activations_gradients_in_bfloat16(device, name):
    a, b, offsets = operands(device, counts := (70, 0, 150), n=80)
    found, truth = (
        [x.to(dtype).detach().requires_grad_() for x in (a, b)] for dtype in (BF16, FP32)
    )
    grouped_matmul(*found, offsets, alpha=1 / 32, activation=name).sum().backward()
    activated(by_expert(*truth, counts, alpha=1 / 32), name).sum().backward()
    for x, y in zip(found, truth, strict=True):
        assert (x.grad - y.grad).norm() < 2**-7 * y.grad.norm()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_offsets_stay_within_the_tensors(device, dtype):
    check_bad_offsets(device, dtype)


def test_weights_with_the_experts_innermost_or_all_the_same(device):
    a, b, offsets = operands(device, counts := (70, 3, 9))
    for weights in (b.permute(1, 2, 0).contiguous().permute(2, 0, 1), b[:1].expand_as(b)):
        expected = by_expert(a.double(), weights.double(), counts).to(BF16)
        data.assert_same(grouped_matmul(a, weights, offsets), expected)


def test_no_experts_give_zeros(device):
    data.assert_same(grouped_matmul(*operands(device, ())).cpu(), torch.zeros(5, 40, dtype=BF16))


def test_scales_for_each_expert_and_a_16_bit_a(device):
    a, b, offsets = operands(device, counts := (70, 3, 9), k=300)
    q, scale_a = distmm.quantize(a := a.sign() * 448)
    for shape in ((3,), (3, 40), (3, 3, 1)):
        scale = 2 ** data.integers(shape, FP32, 1).to(device)
        factors = scale.repeat_interleave(128, 1)[:, :300] if shape[2:] else scale.view(3, 1, -1)
        expected = by_expert(a.double(), b.double() * factors, counts).to(BF16)
        for rows, options in ((a, {}), (q, {"scale_a": scale_a})):
            found = grouped_matmul(rows, b.to(scaled.FP8), offsets, scale_b=scale, **options)
            data.assert_same(found, expected)


@pytest.mark.gpu
def test_a_rows_bits_depend_on_no_other_row(device):
    a, b = (data.normal(x, BF16, 0).to(device) for x in ((3255, 1096), (6, 1096, 520)))
    whole = grouped_matmul(a, b, offsets_of(UNEVEN, device), strict=True)
    alone = grouped_matmul(a[200:203], b, offsets_of((0, 0, 3, 0, 0, 0), device))
    data.assert_same(alone, whole[200:203])


@pytest.mark.gpu
def test_a_graph_follows_new_offsets(device):
    a, b, offsets = operands(device, UNEVEN)
    grouped_matmul(a, b, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = grouped_matmul(a, b, offsets)
    for counts in (UNEVEN[::-1], (0, 0, 0, 0, 0, 3260), (1, 2, 3, 0, 0, 0)):
        offsets.copy_(offsets_of(counts, device))
        graph.replay()
        data.assert_same(result, by_expert(a.double(), b.double(), counts).to(BF16))


@pytest.mark.gpu
def test_a_users_writer(device, tmp_path):
    a, b, offsets = operands(device, UNEVEN, n=200)
    result = grouped_matmul(a, b, offsets, writer=writers.narrow_writer(tmp_path, 2))
    expected = writers.narrowed(by_expert(a.double(), b.double(), UNEVEN), 2).to(BF16)
    data.assert_same(result[: sum(UNEVEN)], expected[: sum(UNEVEN)])


def test_it_compiles_whole_with_any_number_of_rows(device):
    def layer(a, b, offsets):
        hidden = grouped_matmul(a, b, offsets, activation="swiglu", alpha=1 / 8)
        return grouped_matmul(hidden, b[..., :20].mT, offsets)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts in ((3, 0, 9), (70, 5, 1)):
        a, b, offsets = operands(device, counts)
        leaves = a.requires_grad_(), b.requires_grad_()
        results = [function(a, b, offsets) for function in (compiled, layer)]
        data.assert_same(*[(y, *torch.autograd.grad(y.sum(), leaves)) for y in results])


def test_flops_count_each_row_once(device):
    a, b, offsets = operands(device, (3, 0, 9))
    with FlopCounterMode(display=False) as counter:
        grouped_matmul(a.requires_grad_(), b.requires_grad_(), offsets).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 17 * 72 * 40


def test_the_docs_example():
    names = docs.run(docs.example("experts.md", "`grouped_matmul(a, b, offsets)`"))
    torch.testing.assert_close(names["y"], by_expert(names["a"], names["b"], (20, 0, 30)))


def test_numpy_arrays():
    a, b, offsets = operands("cpu", counts := (3, 0, 9), dtype=FP32)
    result = grouped_matmul(a.numpy(), b.numpy(), offsets.numpy())
    np.testing.assert_array_equal(result, by_expert(a, b, counts).numpy())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(2, 17, 72, dtype=BF16)}, ValueError, r"a must be \[M, K\]"),
        ({"b": torch.ones(72, 40, dtype=BF16)}, ValueError, r"b must be \[E, K, N\]"),
        ({"b": torch.ones(3, 70, 40, dtype=BF16)}, ValueError, "72.*70"),
        ({"offsets": torch.ones(3)}, TypeError, "offsets has dtype float32"),
        ({"offsets": torch.arange(4)}, ValueError, r"offsets must have shape \[E\] = \[3\]"),
        ({"offsets": [3, 3, 12]}, TypeError, "offsets"),
        ({"offsets": torch.arange(3, device="meta")}, ValueError, "offsets"),
        ({"bias": torch.ones(40, dtype=BF16)}, ValueError, r"bias must have shape \[E, N\]"),
        (
            {"b": torch.ones(3, 72, 40).to(FP8), "scale_b": torch.ones(40)},
            ValueError,
            "lead with E",
        ),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    given = dict(zip(("a", "b", "offsets"), operands("cpu", (3, 0, 9)), strict=True))
    with pytest.raises(error, match=message):
        grouped_matmul(**given | change)


@pytest.mark.gpu
def test_nothing_needs_to_be_mapped_before_a_tensor(device):
    a, b, offsets = operands(device, (13, 287), n=512, tail=0)
    buffers = [a.new_zeros(64 << 20) for _ in range(4)]
    out = max(buffers, key=torch.Tensor.data_ptr)[: 300 * 512].view(300, 512)
    del buffers
    torch.cuda.empty_cache()
    grouped_matmul(a, b, offsets, out=out, accumulate=True)
    data.assert_same(out, by_expert(a.double(), b.double(), (13, 287)).to(BF16))
