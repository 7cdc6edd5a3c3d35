"""Draws a call with all its options from a seed, makes it, and checks every result."""

import random
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import pairwise, product

import torch
import torch.nn.functional as F

import distmm
from support import data
from support.machine import SEED
from support.thresholds import (
    BF16,
    FP8,
    FP32,
    GATHER,
    LAYOUTS,
    MATMUL,
    NORMS,
    REDUCTIONS,
    RESULTS,
    SCALES,
    SCATTERS,
    Setting,
)

FILLER = 448  # which every dtype holds


@dataclass(frozen=True)
class Case:
    """One call, as plain data. Sizes are the whole product's."""

    operation: str
    dtype: torch.dtype
    m: int
    n: int
    k: int
    a_batch: tuple
    b_batch: tuple
    out_dtype: torch.dtype | None
    wire_dtype: torch.dtype | None
    alpha: complex
    bias: str | None
    out: bool
    scale_a: str
    scale_b: str
    seed: int  # of the values and the layouts
    layout: str | None = None  # of every array, in place of drawn ones
    dim: int = -2  # scattered or gathered
    counts: tuple | None = None
    own_sizes: tuple | None = None  # the ranks' K in turn, or in a gather their N
    op: str = "sum"
    widths: tuple | None = None  # if `b` is a list
    return_gathered: bool = False
    norm: str = "rms"
    eps: float = 1e-6
    residual: str | None = None
    norm_bias: bool = False
    wide_weights: bool = False
    batch_invariant: bool = False
    max_workspace_bytes: int | None = None
    side: str = field(default="", compare=False)

    def __str__(self):
        shown = (f for f in fields(self) if getattr(self, f.name) not in (f.default, None))
        return ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in shown)

    @property
    def result_dtype(self):
        return self.out_dtype or _default_result(self.dtype)

    @property
    def wide(self):
        """The dtype of the sums."""
        return FP32 if self.dtype == FP8 else torch.promote_types(self.dtype, FP32)

    @property
    def settings(self):
        """Those of its group that are not the defaults."""
        names = () if self.operation == MATMUL else ("batch_invariant", "max_workspace_bytes")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def divided_shape(self):
        """Of the tensor that `dim` and `counts` refer to."""
        if self.operation == GATHER:
            return (*self.a_batch, self.m, self.k)
        return (*torch.broadcast_shapes(self.a_batch, self.b_batch), self.m, self.n)


def _default_result(dtype):
    return BF16 if dtype == FP8 else dtype


def draw(threshold, operation, dtype, ranks, on_gpu, thrifty):
    """A case for each side of the threshold. Every rank draws the same."""
    rng = random.Random(f"{SEED} {threshold.sides.__name__} {operation} {dtype}")
    choices = (None,) if thrifty else (None, None, *RESULTS[dtype])
    out, wire = rng.choice(choices), rng.choice(choices) if operation in REDUCTIONS else None
    result = out or _default_result(dtype)
    setting = Setting(operation, dtype, result, wire or result, ranks, on_gpu, thrifty)
    for side, fixed in threshold.sides(setting):
        yield _complete(rng, setting, {"side": side, "out_dtype": out, "wire_dtype": wire} | fixed)


def _complete(rng, setting, fixed):
    operation, dtype, ranks = setting.operation, setting.dtype, setting.ranks
    either = (False, True)
    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
    a_batch, b_batch = (tuple(rng.choice([size, size, 1]) for size in batch) for _ in range(2))
    drawn = {
        "a_batch": a_batch,
        "b_batch": rng.choice([(), b_batch]),
        "alpha": rng.choice([1, 1, -0.5, 2 - 1j if dtype.is_complex else 3]),
        "bias": rng.choice([None, "same", "narrow"]),
        "out": rng.choice(either),
        "scale_a": rng.choice(SCALES) if dtype == FP8 else "none",
        "scale_b": rng.choice(SCALES) if dtype == FP8 else "none",
        "seed": rng.getrandbits(32),
    }
    if operation in REDUCTIONS:
        drawn["op"] = rng.choice(["sum", "avg"])
    if operation in NORMS:
        drawn |= {
            "norm": rng.choice(["rms", "layer"]),
            "eps": rng.choice([1e-6, 0.25]),
            "residual": rng.choice([None, "apart", "in place"]),
            "norm_bias": rng.choice(either),
            "wide_weights": rng.choice(either),
        }
    if operation == GATHER:
        drawn["return_gathered"] = rng.choice(either)
        # A second weight takes a tile of its own.
        if not setting.thrifty or fixed["m"] < 256:
            drawn["widths"] = rng.choice([None, None, (fixed["n"],), (8, fixed["n"], 0)])
    even, dim = fixed.pop("even", False), fixed.pop("dim", None)
    case = Case(operation, dtype, **drawn | fixed)
    if operation not in (*SCATTERS, GATHER):
        return case

    shape = case.divided_shape
    if dim is None:
        dim = rng.choice([-2, rng.randrange(-len(shape), -1 if operation in NORMS else 0)])
    length, counts = shape[dim], case.counts
    if counts is None and not even and rng.random() < 0.5:
        cuts = sorted(rng.randint(0, length) for _ in range(ranks - 1))
        counts = tuple(end - start for start, end in pairwise([0, *cuts, length]))
    elif counts is None and operation == GATHER and length % ranks:
        counts = _chunks(length, ranks)
    if operation == GATHER and dim == -1:
        case = replace(case, scale_a="none")
    if operation == GATHER and case.own_sizes:
        case = replace(case, out=False, widths=None)  # `prepare` leaves `out` aside
    return replace(case, dim=rng.choice([dim, dim + len(shape)]), counts=counts)


def _chunks(length, ranks):
    each = -(-length // ranks)
    return tuple(max(0, min(each, length - rank * each)) for rank in range(ranks))


class _Arrays:
    """Makes a case's arrays. The ranks' values differ, but not their layouts."""

    def __init__(self, case, device):
        self.case, self.device = case, device

    def _seed(self, *names):
        return random.Random(f"{self.case.seed} {names}").getrandbits(32)

    def placed(self, name, tensor):
        layout = self.case.layout or ("dense", *LAYOUTS)[self._seed(name) % (1 + len(LAYOUTS))]
        if layout == "reversed":  # the first dimension is innermost
            backwards = list(range(tensor.ndim))[::-1]
            dense = data.laid_out(tensor.permute(backwards), "dense", self.device, FILLER)
            return dense.permute(backwards)
        return data.laid_out(tensor, layout, self.device, FILLER)

    def integers(self, name, shape, dtype, rank=None):
        return self.placed(name, data.integers(shape, dtype, self._seed(name, rank)))

    def normal(self, name, shape, dtype):
        return self.placed(name, data.normal(shape, dtype, self._seed(name, None)))

    def blank(self, name, like):
        return self.placed(name, torch.full_like(like, torch.nan))

    def bias(self, name, n, rank=None):
        dtype = BF16 if self.case.result_dtype == FP32 else self.case.result_dtype
        if self.case.bias == "same" or dtype.itemsize > 2:
            dtype = self.case.result_dtype if self.case.bias == "same" else FP32
        return self.case.bias and self.integers(name, (n,), dtype, rank)

    def scaled(self, name, operand, form, rank):
        """The scale's argument, and the operand's values with it applied."""
        if operand.dtype != FP8:
            return None, operand
        *batch, rows, cols = operand.shape
        sides = (rows, 1) if name == "scale_a" else (1, cols)
        shape = {
            "one": (1,),
            "vector": (sides[0] * sides[1],),
            "matrix": sides,
            "batched": (*batch, *sides),
            "per batch": (*batch, 1, 1),
        }.get(form, ())
        scale = 2 ** data.integers(shape, FP32, self._seed(name, rank)).sign()
        if form in ("none", "number"):
            number = None if form == "none" else float(scale)
            return number, operand.float() * (number or 1)
        scale = self.placed(name, scale) if shape else scale.to(self.device)
        return scale, operand.float() * (scale.reshape(sides) if form == "vector" else scale)


def check(world, case):
    """Makes the call on the world's ranks. A failure names the case."""
    try:
        (_check_gather if case.operation == GATHER else _check_sum)(world, case)
        limit = case.max_workspace_bytes
        assert limit is None or all(group.workspace_bytes <= limit for group in world.groups)
    except Exception as error:
        raise AssertionError(f"seed {SEED}, {world.size} ranks: {case}\n{error!r}") from error


def _run(world, case, calls):
    """`calls` has each rank's arguments, made beforehand as `split_gpu` requires."""
    function = getattr(distmm, case.operation)
    shared = {"alpha": case.alpha, "out_dtype": case.out_dtype}
    if case.operation == MATMUL:
        shared["batch_invariant"] = case.batch_invariant

    def arguments(group):
        return shared | calls[group.rank] | ({} if case.operation == MATMUL else {"group": group})

    if len(world.groups) > 1:
        _load_copy_kernels(world.device)
    if case.own_sizes:
        world.run(lambda group: group.prepare(function, **arguments(group)))
    return world.run(lambda group: function(**arguments(group)))


@cache
def _load_copy_kernels(device):
    """A rank whose shard is the first with elements, or with odd strides, is the first to copy."""
    for source, target in product([*RESULTS, torch.uint8], repeat=2):
        if source == target or not ({source, target} & {FP8, torch.uint8} or source.is_complex):
            x, y = (torch.zeros(32, 32, dtype=dtype, device=device) for dtype in (source, target))
            y.copy_(x), y.copy_(x.mT), y.view(-1)[1:].copy_(x.view(-1)[1:]), y[:, 1:].zero_()


def _check_sum(world, case):
    """`matmul` is a sum of one partial, which it doesn't round."""
    arrays, calls, operands = _Arrays(case, world.device), [], []
    bias = arrays.bias("bias", case.n)
    for rank in range(world.size):
        k = case.own_sizes[rank % len(case.own_sizes)] if case.own_sizes else case.k
        a = arrays.integers("a", (*case.a_batch, case.m, k), case.dtype, rank)
        b = arrays.integers("b", (*case.b_batch, k, case.n), case.dtype, rank)
        scale_a, true_a = arrays.scaled("scale_a", a, case.scale_a, rank)
        scale_b, true_b = arrays.scaled("scale_b", b, case.scale_b, rank)
        operands.append((true_a, true_b))
        calls.append({"a": a, "b": b, "bias": bias, "scale_a": scale_a, "scale_b": scale_b})

    options = {"alpha": case.alpha, "bias": bias, "out_dtype": case.result_dtype}
    if case.operation == MATMUL:
        shared, total = {}, data.promised_product(*operands[0], **options)
    else:
        shared = {"op": case.op, "wire_dtype": case.wire_dtype}
        total = data.promised_sum(operands, **options, **shared)
    shards = [total] * world.size
    if case.operation in SCATTERS:
        shared |= {"scatter_dim": case.dim, "counts": case.counts}
        shards = total.split(case.counts or _chunks(total.shape[case.dim], world.size), case.dim)
    calls = [call | shared for call in calls]
    if case.operation in NORMS:
        return _check_norm(world, case, arrays, calls, shards)

    for call, shard in zip(calls, shards, strict=True):
        call["out"] = arrays.blank("out", shard) if case.out else None
    for rank, result in _run(world, case, calls).items():
        _check_result(result, shards[rank], calls[rank]["out"])


def _check_norm(world, case, arrays, calls, shards):
    dtype = case.wide if case.wide_weights else case.result_dtype
    weight = arrays.normal("weight", (case.n,), dtype)
    norm_bias = arrays.normal("norm_bias", (case.n,), dtype) if case.norm_bias else None
    sums = []
    for call, shard in zip(calls, shards, strict=True):
        residual = case.residual and arrays.normal("residual", shard.shape, shard.dtype)
        sums.append(shard if residual is None else shard + residual)
        call |= {"weight": weight, "norm_bias": norm_bias, "residual": residual, "out": None}
        call |= {"norm": case.norm, "eps": case.eps}
        if case.residual == "in place":
            call["out"] = arrays.blank("y", shard), residual
        elif case.out:
            call["out"] = arrays.blank("y", shard), arrays.blank("h", shard)
    for rank, (y, h) in _run(world, case, calls).items():
        y_out, h_out = calls[rank]["out"] or (None, None)
        _check_result(h, sums[rank], h_out)
        _check_out(y, y_out)
        assert (y.shape, y.dtype) == (h.shape, h.dtype)
        if y.numel():
            _check_normed(case, y, h, weight, norm_bias)


def _check_normed(case, y, h, weight, norm_bias):
    """Within twice torch's own error in that dtype, and a few roundings of the sums."""

    def by_torch(dtype):
        norm = F.rms_norm if case.norm == "rms" else F.layer_norm
        normed = norm(h.to(dtype).contiguous(), (case.n,), weight.to(dtype), eps=case.eps)
        return (normed if norm_bias is None else normed + norm_bias.to(dtype)).double()

    truth, x = by_torch(torch.float64), h.double()
    centred = x - x.mean(-1, keepdim=True) if case.norm == "layer" else x
    # The mean's rounding counts for as much as the row is larger than its spread.
    largest = (x.abs() / (centred.square().mean(-1, keepdim=True) + case.eps).sqrt()).max()
    roundings = 8 * torch.finfo(case.wide).eps * (largest * weight.abs().max() + truth.abs().max())
    allowed = 2 * (by_torch(y.dtype) - truth).abs().max() + roundings
    error = (y.double() - truth).abs().max()
    assert error <= allowed, f"y is off by {error:.3g}, and may be by {allowed:.3g}"


def _check_gather(world, case):
    arrays, calls, true_as = _Arrays(case, world.device), [], []
    shape = list(case.divided_shape)
    for rank, count in enumerate(case.counts or _chunks(shape[case.dim], world.size)):
        shape[case.dim] = count
        a = arrays.integers("a", shape, case.dtype, rank)
        scale_a, true_a = arrays.scaled("scale_a", a, case.scale_a, rank)
        true_as.append(true_a)
        calls.append({"a": a, "scale_a": scale_a, "gather_dim": case.dim, "counts": case.counts})
    whole, expected = torch.cat(true_as, case.dim), {}

    for rank in (group.rank for group in world.groups):
        n = case.own_sizes[rank % len(case.own_sizes)] if case.own_sizes else case.n
        lists, expected[rank] = {"b": [], "scale_b": [], "bias": [], "out": []}, []
        for i, width in enumerate(case.widths or (n,)):
            b = arrays.integers(f"b{i}", (*case.b_batch, case.k, width), case.dtype, rank)
            scale_b, true_b = arrays.scaled(f"scale_b{i}", b, case.scale_b, rank)
            bias = None if i == 1 else arrays.bias(f"bias{i}", width, rank)
            options = {"alpha": case.alpha, "bias": bias, "out_dtype": case.result_dtype}
            expected[rank].append(data.promised_product(whole, true_b, **options))
            out = arrays.blank(f"out{i}", expected[rank][-1]) if case.out else None
            for entries, entry in zip(lists.values(), (b, scale_b, bias, out), strict=True):
                entries.append(entry)
        for name, entries in lists.items():
            if any(entry is not None for entry in entries):
                calls[rank][name] = entries if case.widths else entries[0]
        calls[rank]["return_gathered"] = case.return_gathered

    for rank, results in _run(world, case, calls).items():
        if case.return_gathered:
            results, gathered = results
            assert gathered.dtype == case.dtype
            shards = [data.exact(call["a"]) for call in calls]
            data.assert_same(data.exact(gathered), torch.cat(shards, case.dim))
        outs = calls[rank].get("out")
        if not case.widths:
            results, outs = [results], [outs]
        assert isinstance(results, list)
        for triple in zip(results, expected[rank], outs or [None] * len(results), strict=True):
            _check_result(*triple)


def _check_result(result, expected, out):
    if result.dtype != expected.dtype or not torch.equal(result, expected):
        data.assert_same(result, expected)  # which is slower, but says where
    assert not result.isnan().any()
    _check_out(result, out)


def _check_out(result, out):
    assert out is None or result is out, "the result is not `out`"
    assert out is None or data.surroundings_intact(out, FILLER), "it wrote outside `out`"
