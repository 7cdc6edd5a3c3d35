"""A whole decoder layer on one rank of 8, beside compiled torch with no communication."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distmm
from distmm.bench import graphs
from distmm.bench.decoder import Batch, Parts, Share, Sizes, Steps, Weights, forward
from distmm.bench.decoder_steps import AllReduce, Alone, AloneOnShard, SequenceParallel
from distmm.bench.mirror import RANKS
from distmm.bench.shapes import SHAPES
from distmm.bench.timing import Case, Row, Setup
from distmm.splits import round_up

# On 8 ranks. Qwen3 has 4 key-value heads, so two ranks hold each.
SHARES = (
    Share("Llama 70B", 8192, heads=8, kv_heads=1, inner=3584),
    Share(
        "Qwen3-235B", 4096, heads=8, kv_heads=1, inner=1536, experts=16, top_k=8, norms_heads=True
    ),
)
_TOKENS = (1, 32, 128, 2048, 8192)
_MOST_DECODED, _CACHED = 256, 4096  # sequences in a decode step, and the length of each
_LAYERS = 4  # in a graph. What one token reads of their weights fills L2 three times.
_MOST_ERROR = 0.03  # of a result's norm. Each side rounds to bfloat16 about ten times.
_ATTENTION = "attention alone"

_compiled: Any = partial(torch.compile, fullgraph=True, dynamic=False)


class Form(NamedTuple):
    """A way to share out a layer, and its two contenders' names."""

    ours: str
    torchs: str
    steps: Callable[[distmm.Group], Steps]
    alone: Callable[[Tensor], Steps]  # from all the tokens
    shards: bool


FORMS = (
    Form("all-reduce", "torch", AllReduce, lambda tokens: Alone(), False),
    Form("sequence-parallel", "torch on a shard", SequenceParallel, AloneOnShard, True),
)


def cases(setup: Setup) -> list[Case]:
    """Of a shape of the user's, only M counts."""
    hopper = torch.cuda.get_device_capability(setup.group.device) == (9, 0)
    tokens = _TOKENS if setup.shapes is SHAPES else sorted({shape.m for shape in setup.shapes})
    shares = [share for share in SHARES if hopper or not share.experts]
    return [partial(_measure, setup, _sizes(share, m)) for share in shares for m in tokens]


def _sizes(share: Share, tokens: int) -> Sizes:
    if tokens <= _MOST_DECODED:
        return Sizes(share, RANKS, tokens, 1, _CACHED)
    length = round_up(tokens, RANKS)
    return Sizes(share, RANKS, 1, length, length)


def contenders(
    form: Form, one_rank: distmm.Group, group: distmm.Group, batch: Batch, layer: Weights
) -> dict[str, Callable[[Any], object]]:
    """distmm's layer on `group`, and torch's. First both are checked against eager torch.

    A mirror's sums mean nothing, so distmm's layer is checked on a group that has none to make.
    """
    eager, parts = Parts(), Parts(*map(_compiled, Parts()))
    whole = batch
    if form.shards and batch.picks is not None:  # the one rank must have every expert
        whole = batch._replace(picks=batch.picks % len(layer.up))
    found = forward(form.steps(one_rank), parts, whole, layer)
    _check(found, forward(Alone(), eager, whole, layer), f"distmm's {form.ours} layer")

    own = batch.shard(0, group.size) if form.shards else batch
    torchs = partial(_compiled(forward), form.alone(batch.x), eager, own)
    found = torchs(layer)
    _check(found, forward(form.alone(batch.x), eager, own, layer), f"the layer in {form.torchs}")
    return {form.ours: partial(forward, form.steps(group), parts, own), form.torchs: torchs}


def _check(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], what: str) -> None:
    for result, wanted in zip(found, expected, strict=True):
        error = float((result.float() - wanted).norm() / wanted.float().norm())
        if not error <= _MOST_ERROR:
            raise distmm.DistmmError(
                f"{what} is wrong at {list(result.shape)}, by {error:.3g} of the result's norm; "
                "it is not timed"
            )


def _measure(setup: Setup, sizes: Sizes) -> Row:
    device, decodes = setup.group.device, sizes.new == 1
    forms = FORMS[:1] if decodes else FORMS
    torch.compiler.reset()  # since it compiles a function for only a few shapes
    torch.manual_seed(0)
    batch = sizes.random_batch(device, graphs.DTYPE)
    layers: list[Any] = [sizes.random_weights(device, graphs.DTYPE) for _ in range(_LAYERS)]
    with distmm.testing.mirror(RANKS, device=device) as group:
        ways: dict[str, graphs.Way] = {}
        for form in forms:
            ways |= contenders(form, setup.group, group, batch, layers[0])
        qkv = batch.x @ layers[0].qkv.T
        ways[_ATTENTION] = partial(_compiled(Parts().attend), qkv, batch)
        times = graphs.replay_times(setup, graphs.capture(device, ways, layers), len(layers))
        group.synchronize()
    pairs = {form: (times[form.ours].median, times[form.torchs].median) for form in forms}
    ours, torchs = map(min, zip(*pairs.values(), strict=True))
    ratios = {"time over torch's": ours / torchs}
    if not decodes:
        ratios |= {f"{form.ours} over {form.torchs}": x / y for form, (x, y) in pairs.items()}
    phase = "decode" if decodes else "prefill"
    table, name = f"A whole layer on mirror({RANKS}), {phase}", sizes.share.name
    details = {"sequences": sizes.sequences, "new tokens": sizes.new, "length": sizes.length}
    return Row(table, f"{name}, M = {len(qkv)}", times, ratios, name, details=details)
