"""`moe` on one device."""

import random

import numpy as np
import pytest
import torch
from support import data, docs, moe
from support.activations import NAMES
from support.machine import HOPPER as ON_HOPPER
from support.moe import BF16, FP32, FP64, check_gradients, check_moe
from support.scaled import B_FORMS, FP8
from torch.utils.flop_counter import FlopCounterMode

import distmm
from distmm.kernels.arch.sm90 import HOPPER


def small(device, dtype=BF16, name="swiglu", count=9, seed=0, **options):
    rng = random.Random(seed)
    layer = moe.random_layer(rng, name, (4, 24, 16), dtype, device, **options)
    return moe.random_tokens(rng, count, 2, 24, range(4), dtype, device), layer


def random_sizes(rng):
    hidden, inner = (rng.choice([rng.randint(1, 300), 8 * rng.randint(1, 40)]) for _ in range(2))
    return (
        (rng.choice([1, 3, 8, 70]), hidden, inner),
        rng.randint(1, 150),
        rng.choice([1, 2, 8, 37]),
    )


@pytest.mark.parametrize("seed", range(14))
def test_random_layers(device, seed):
    rng, dtype = random.Random(seed), (BF16, BF16, torch.half, BF16, FP32, FP64)[seed % 6]
    for name in (NAMES[seed % 7], "relu"):
        check_moe(rng, name, *random_sizes(rng), dtype, device)
    check_gradients(rng, NAMES[seed % 7], *random_sizes(rng), dtype, device)


@pytest.mark.parametrize("form", B_FORMS)
def test_fp8(device, form):
    rng = random.Random(form)
    for sizes in ((5, 384, 256), (3, 72, 203), (2, 140, 2200 if ON_HOPPER else 40)):
        check_moe(rng, "swiglu", sizes, 40, 3, BF16, device, form)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(dtype, tile) for dtype in (BF16, FP8) for tile in HOPPER.tiles(dtype, "grouped_matmul")],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_tile(device, force, dtype, tile):
    force(tile=tile)
    rng, fp8, skewed = random.Random(0), "blocks" * (dtype == FP8), [0, 2, 2, 2, 2, 2, 3, 5, -1]
    with distmm.record() as calls:
        check_moe(rng, "swiglu", (6, 1096, 640), 900, 4, BF16, device, fp8, skewed)
        check_moe(rng, "swiglu", (70, 584, 128), 30, 8, BF16, device, fp8)
        for layout in ("dense", "transposed") * (not fp8):
            check_gradients(
                rng, "swiglu", (6, 584, 328), 700, 4, BF16, device, skewed, layout=layout
            )
    assert {entry.kernel.__name__ for entry in calls} == {"HopperMoe"}


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [2880, 8192])
def test_wide_tokens(device, hidden):
    check_moe(random.Random(0), "relu", (16, hidden, 256), 15, 8, BF16, device)


@pytest.mark.gpu
def test_more_than_2_to_the_31_values_come_back(device):
    rng = random.Random(0)
    layer = moe.random_layer(rng, "relu", (4, 8192, 64), BF16, device)
    few = moe.random_tokens(rng, 100, 8, 8192, range(4), BF16, device)
    result = distmm.moe(**{name: x.repeat(330, 1) for name, x in few.items()}, **layer.given)
    moe.assert_right(result[-100:], moe.promised(few, layer), layer)


@pytest.mark.parametrize(
    "sizes", [(0, 2, 4, 8, 8), (5, 0, 4, 8, 8), (5, 2, 4, 0, 8), (5, 2, 4, 8, 0)]
)
def test_empty_sides(device, sizes):
    rng, (count, top_k, *sides) = random.Random(0), sizes
    check_moe(rng, "relu", sides, count, top_k, BF16, device, biased=True)
    check_gradients(rng, "swiglu", sides, count, top_k, BF16, device, biased=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_bad_id_spoils_only_its_own_token(device, dtype):
    tokens, layer = small(device, name="relu")
    limits, ids = torch.iinfo(dtype), tokens["expert_ids"].to(dtype).contiguous()
    ids[1, 0], ids[4, 1], ids[6, 0], ids[7, 1] = 4, limits.max, limits.min, limits.max // 2 + 1
    tokens["expert_ids"] = ids
    expected = moe.promised(tokens, layer)
    expected[[1, 4, 7]] = torch.nan
    moe.assert_right(distmm.moe(**tokens, **layer.given), expected, layer)


def test_an_expert_dimension_that_is_innermost(device):
    tokens, layer = small(device, name="relu")
    moved = {x: layer.given[x].movedim(0, -1).contiguous().movedim(-1, 0) for x in moe.EXPERTS[:2]}
    result = distmm.moe(**tokens, **layer.given | moved)
    moe.assert_right(result, moe.promised(tokens, layer), layer)


def test_gradients_are_exact_and_repeat(device):
    tokens, layer = small(device, FP64, biased=True, count=3)
    given = tokens | layer.given | {"expert_weights": tokens["expert_weights"].double()}

    def call(*leaves):
        return distmm.moe(**given | dict(zip(moe.LEAVES, leaves, strict=True)))

    leaves = [given[name].clone().requires_grad_() for name in moe.LEAVES]
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    given, arriving, found = check_gradients(
        random.Random(0), "swiglu", (3, 72, 40), 500, 4, BF16, device, biased=True
    )
    data.assert_same(moe.gradients(lambda x: distmm.moe(**x), given, arriving), found)


def test_only_the_gradients_that_are_needed_are_computed(device):
    tokens, layer = small(device, biased=False, layout="transposed")
    given, flops = tokens | layer.given, []
    for name in ("x", "w_out"):
        leaf = given[name].detach().requires_grad_()
        with FlopCounterMode(display=False) as counter:
            (found,) = torch.autograd.grad(distmm.moe(**given | {name: leaf}).sum(), leaf)
        flops.append(counter.get_total_flops() // (2 * 9 * 2 * 24 * 16))
    assert flops == [3 + 5, 3 + 6] and found.stride() == leaf.stride()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(distmm.moe(**given | {name: leaf}).sum(), leaf, create_graph=True)


def test_it_compiles_whole_with_any_number_of_tokens(device):
    torch.compiler.reset()
    layer = torch.compile(
        lambda x: distmm.moe(**x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for count in (9, 14):
        tokens, weights = small(device, count=count, biased=True, layout="transposed")
        given = {name: x.contiguous() for name, x in tokens.items()} | weights.given
        data.assert_same(layer(given), distmm.moe(**given))
        each = (layer, lambda x: distmm.moe(**x))
        data.assert_same(*(moe.gradients(f, given, given["x"]) for f in each))


def test_one_compilation_serves_every_max_tokens(device):
    torch.compiler.reset()
    (tokens, layer), graphs = small(device), []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda x, _: graphs.append(x) or x)
    def compiled(most):
        return distmm.moe(**tokens, **layer.given, group=group, max_tokens=most)

    with distmm.init(device=device) as group:
        data.assert_same(compiled(10), compiled(11))
    assert len(graphs) == 1


def test_autocast_and_numpy(device):
    tokens, layer = small(device, FP32, "relu", biased=True)
    with torch.autocast(device.type, BF16):
        result = distmm.moe(**tokens, **layer.given)
    moe.assert_right(result, moe.promised(tokens | {"x": tokens["x"].to(BF16)}, layer), layer)
    given = tokens | layer.given | {"expert_weights": tokens["expert_weights"].float()}
    arrays = {name: x if isinstance(x, str) else x.cpu().numpy() for name, x in given.items()}
    np.testing.assert_array_equal(distmm.moe(**arrays), moe.promised(tokens, layer).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, "blocks"])
def test_one_graph_serves_every_routing(device, fp8):
    rng = random.Random(0)
    layer = moe.random_layer(rng, "swiglu", (8, 256, 128), BF16, device, fp8)
    tokens = moe.random_tokens(rng, 70, 4, 256, range(8), BF16, device)
    distmm.moe(**tokens, **layer.given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = distmm.moe(**tokens, **layer.given)
    for _ in range(100):
        new = moe.random_tokens(rng, 70, 4, 256, rng.choices(range(-1, 8), k=3), BF16, device)
        for name, x in new.items():
            tokens[name].copy_(x)
        graph.replay()
        data.assert_same(
            result[:9], distmm.moe(**{n: x[:9] for n, x in new.items()}, **layer.given)
        )
    moe.assert_right(result, moe.promised(tokens, layer), layer)


BAD = [
    ("x", lambda x: x[None], ValueError, r"x must be \[T, H\]"),
    ("x", lambda x: x.int(), TypeError, "x has dtype int32"),
    ("x", lambda x: [1], TypeError, "x must be a plain torch tensor"),
    ("expert_ids", lambda x: x.float(), TypeError, "expert_ids has dtype float32"),
    ("expert_ids", lambda x: x[1:], ValueError, r"expert_ids must be \[T, k\] = \[9, 2\]"),
    ("expert_ids", lambda x: x.to("meta"), ValueError, "expert_ids is on device meta, but x is"),
    ("expert_weights", lambda x: x.int(), TypeError, "expert_weights has dtype int32"),
    ("expert_weights", lambda x: x[:, :1], ValueError, "expert_weights must be"),
    ("w_in", lambda x: x.mT, ValueError, r"w_in must be \[E, H, 2I\].*\.mT"),
    ("w_in", lambda x: x[..., 1:], ValueError, r"w_in must be \[E, H, 2I\]"),
    ("w_in", lambda x: x.half(), TypeError, "w_in has dtype float16"),
    ("w_out", lambda x: x[1:], ValueError, r"w_out must be \[E, I, H\] = \[4, 16, 24\]"),
    (
        "w_out",
        lambda x: x.to(FP8),
        TypeError,
        "w_out has dtype float8_e4m3fn, but must be bfloat16",
    ),
    ("bias_in", lambda x: x[0], ValueError, "bias_in must have shape"),
    ("bias_out", lambda x: x.float(), TypeError, "bias_out has dtype float32"),
    ("scale_in", lambda _: 2.0, TypeError, "scale_in is for float8_e4m3fn"),
    ("activation", lambda _: None, ValueError, "activation must be"),
    ("max_tokens", lambda _: 8, ValueError, "x has 9 tokens, but max_tokens is 8"),
    ("max_tokens", lambda _: 2**64, ValueError, "max_tokens must fit in int64"),
    ("max_tokens", lambda _: 9.5, TypeError, "max_tokens must be an integer"),
    ("group", lambda _: "all", TypeError, "group must be what distmm.init returns"),
]


@pytest.mark.parametrize(("name", "change", "error", "message"), BAD)
def test_a_bad_argument_is_named(device, name, change, error, message):
    tokens, layer = small(device, biased=True)
    given = tokens | layer.given
    with pytest.raises(error, match=message):
        distmm.moe(**given | {name: change(given.get(name))})


def test_bad_scales_and_outs_are_named(device):
    tokens, layer = small(device, fp8="blocks")
    given = tokens | layer.given
    with pytest.raises(ValueError, match=r"scale_out has shape \[4, 2, 3\].*each block"):
        distmm.moe(**given | {"scale_out": torch.ones(4, 2, 3, device=device)})
    with pytest.raises(ValueError, match="scale_in must lead with E = 4"):
        distmm.moe(**given | {"scale_in": torch.ones(3, device=device)})
    with pytest.raises(ValueError, match="out overlaps x"):
        distmm.moe(**given, out=given["x"])
    with pytest.raises(ValueError, match="x requires gradients"):
        distmm.moe(**given | {"x": given["x"].clone().requires_grad_()})


def test_the_docs_example():
    names = docs.run(docs.example("experts.md", "Experts"))
    weights = {"w_in": names["gate_up"].mT.double(), "w_out": names["down"].mT.double()}
    expected = moe.by_loop(names | weights | {"x": names["x"].double(), "activation": "swiglu"})
    assert (names["y"] - expected).norm() < 2**-7 * expected.norm()
