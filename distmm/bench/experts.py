"""`grouped_matmul`, timed on the two matmuls of one rank's experts."""

import importlib
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distmm
from distmm.bench import graphs
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import SHAPES
from distmm.bench.timing import Case, Row, Setup
from distmm.kernels.call import FP8, SCALE_BLOCK, dtype_name
from distmm.splits import ceil_div, round_up


class Layer(NamedTuple):
    name: str
    experts: int
    hidden: int
    inner: int

    @property
    def sizes(self) -> tuple[tuple[int, int], ...]:
        """N and K of its two matmuls."""
        return (2 * self.inner, self.hidden), (self.hidden, self.inner)


class Contender(NamedTuple):
    run: Callable[[Any], object]  # takes a weight and its scales
    result: Callable[[], Tensor]


# One rank's share on 8 ranks.
LAYERS = (
    Layer("Qwen3-30B", 16, 2048, 768),
    Layer("Qwen3-235B", 16, 4096, 1536),
    Layer("DeepSeek-V3", 32, 7168, 2048),
)
MEAN_ROWS = (4, 32, 256, 1024, 10240)
_LONG_ROWS = 8192  # from this mean on, one call is a long enough graph
# The nth most popular expert gets rows in proportion to n to that power.
ROUTINGS = {"random": 0.0, "skewed": -1.0}
KINDS = [(dtype, routing) for dtype in (graphs.DTYPE, FP8) for routing in ROUTINGS]
_CHECKED_ROWS = 1 << 15  # at a time, since the check copies them in float32
_MOST_MASKED = 32  # mean rows for which DeepGEMM has its masked layout
_PADDED_ROWS = 128  # of each expert, in both of DeepGEMM's layouts
_CALLS, _WEIGHT_BYTES = 4, 150 << 20  # in a graph, and the least of all its weights together


def chosen_layers(setup: Setup) -> list[tuple[Layer, int]]:
    """With their mean rows. A shape of the user's is those rows, H and I, of 8 experts."""
    if torch.cuda.get_device_capability(setup.group.device) != (9, 0):
        return []
    if setup.shapes is SHAPES:
        return [(layer, rows) for layer in LAYERS for rows in MEAN_ROWS]
    return [(Layer(f"{n}x{k}", 8, n, k), m) for m, n, k in setup.shapes if n % 16 == k % 16 == 0]


def cases(setup: Setup) -> list[Case]:
    return [partial(_measure, setup, *x, *kind) for kind in KINDS for x in chosen_layers(setup)]


def random_picks(experts: int, count: int, routing: str) -> Tensor:
    generator = torch.Generator().manual_seed(count // experts)
    shares = (torch.randperm(experts, generator=generator) + 1.0) ** ROUTINGS[routing]
    return torch.multinomial(shares, count, replacement=True, generator=generator)


def rotation(device: torch.device, layer: Layer, dtype: torch.dtype, mean: int) -> list[Any]:
    """For each call of a graph: both weights as a checkpoint has them, each with its scales."""
    calls = 1 if mean >= _LONG_ROWS else _CALLS
    copies = ceil_div(_WEIGHT_BYTES, 3 * math.prod(layer[1:]) * dtype.itemsize)
    weights = [
        [_weights(device, layer.experts, *size, dtype) for size in layer.sizes]
        for _ in range(min(copies, calls))
    ]
    return (weights * calls)[:calls]


def pairs(
    device: torch.device, layer: Layer, picks: Tensor, dtype: torch.dtype, names: Iterable[str]
) -> tuple[dict[str, list[Contender]], dict[str, str]]:
    """Each of those contenders' two matmuls, and why any can't run."""
    counts = picks.bincount(minlength=layer.experts).tolist()
    rows = [(_operand(graphs.random(device, len(picks), k), dtype, 1), n) for n, k in layer.sizes]
    contenders, skipped = {}, {}
    for name in names:
        try:
            contenders[name] = [_CONTENDERS[name](a, counts, n) for a, n in rows]
        except (ImportError, NotImplementedError) as error:
            skipped[name] = str(error)
    return contenders, skipped


def both(pair: list[Contender], weights: Any) -> None:
    for contender, weight in zip(pair, weights, strict=True):
        contender.run(weight)


def _measure(setup: Setup, layer: Layer, mean: int, dtype: torch.dtype, routing: str) -> Row:
    device, picks = setup.group.device, random_picks(layer.experts, layer.experts * mean, routing)
    contenders, skipped = pairs(device, layer, picks, dtype, _CONTENDERS)
    ways: dict[str, graphs.Way] = {name: partial(both, pair) for name, pair in contenders.items()}
    captured = graphs.capture(device, ways, turns := rotation(device, layer, dtype, mean))
    times = graphs.replay_times(setup, captured, len(turns))
    case, ratios = f"{layer.name}, {mean} rows", {}
    for name in [*captured][1:]:
        for ours, theirs in zip(contenders["distmm"], contenders[name], strict=True):
            parts = (x.result().split(_CHECKED_ROWS) for x in (ours, theirs))
            for pair in zip(*parts, strict=True):
                require_agreement(pair[0], pair[1], f"distmm beside {name} on {case}", 2)
        ratios[f"speed-up over {name}"] = times[name].median / times["distmm"].median
    table = f"grouped_matmul in {dtype_name(dtype)}, {routing} routing"
    return Row(table, case, times, ratios, f"{mean} rows", skipped)


def _weights(device: torch.device, experts: int, n: int, k: int, dtype: torch.dtype) -> Any:
    stored = graphs.random(device, experts * n, k).mul_(k**-0.5).view(experts, n, k)
    if dtype != FP8:
        return stored, None
    each = [_operand(x, dtype, SCALE_BLOCK) for x in stored]
    return tuple(map(torch.stack, zip(*each, strict=True)))


def _operand(x: Tensor, dtype: torch.dtype, block_rows: int) -> Any:
    """Its values, and its scales or None."""
    return distmm.quantize(x, (block_rows, SCALE_BLOCK)) if dtype == FP8 else (x, None)


def _offsets(counts: list[int], device: torch.device) -> Tensor:
    return torch.tensor(counts).cumsum(0).to(device, torch.int32)


def _distmm(rows: Any, counts: list[int], n: int) -> Contender:
    a, scale_a = rows
    offsets, out = _offsets(counts, a.device), graphs.nans(a.device, len(a), n)

    def run(weight: Any) -> None:
        b, scale_b = (None if x is None else x.mT for x in weight)
        distmm.grouped_matmul(a, b, offsets, scale_a=scale_a, scale_b=scale_b, out=out)

    return Contender(run, lambda: out)


def _torch(rows: Any, counts: list[int], n: int) -> Contender:
    a, scales = rows
    if scales is not None:
        raise NotImplementedError("grouped_mm takes no FP8")
    offsets, results = _offsets(counts, a.device), []
    return Contender(
        lambda weight: results.append(torch._grouped_mm(a, weight[0].mT, offsets)),
        lambda: results[-1],
    )


def _deep_gemm(rows: Any, counts: list[int], n: int) -> Contender:
    """Its rows are padded and its scales laid out beforehand, at no cost."""
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm._C.set_pdl(True)
    (a, scales), mean = rows, sum(counts) // len(counts)
    masked, device = mean <= _MOST_MASKED, a.device
    rooms = [round_up(max(counts) if masked else count, _PADDED_ROWS) for count in counts]
    places = torch.cat([torch.arange(x) < y for x, y in zip(rooms, counts, strict=True)]).to(device)
    lead = (len(counts), rooms[0]) if masked else (sum(rooms),)

    def padded(x: Tensor) -> Tensor:
        whole = x.new_zeros(len(places), x.shape[1] * x.itemsize, dtype=torch.uint8)
        whole[places] = x.view(torch.uint8)
        return whole.view(x.dtype).view(*lead, -1)

    operand: Any = padded(a)
    if scales is not None:
        operand = operand, deep_gemm.utils.get_mn_major_tma_aligned_tensor(padded(scales))
    out = graphs.nans(device, len(places), n)
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(rooms)).to(device)
    owners, sizes = owners.masked_fill(~places, -1).int(), torch.tensor(counts).to(device).int()
    kind, layout = "bf16" if scales is None else "fp8_fp4", "masked" if masked else "contiguous"
    multiply = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_{layout}")
    last = out.view(*lead, n), *((sizes, mean) if masked else (owners,))
    return Contender(
        lambda weight: multiply(operand, weight[0] if scales is None else weight, *last),
        lambda: out[places],
    )


_CONTENDERS = {"distmm": _distmm, "DeepGEMM": _deep_gemm, "torch": _torch}
