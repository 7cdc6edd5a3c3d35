"""SwiGLU and block-scaled FP8 in `matmul`, timed as a model runs."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distmm
from distmm.bench import graphs
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import SHAPES, Shape
from distmm.bench.timing import Case, Row, Setup
from distmm.kernels.call import FP8, SCALE_BLOCK
from distmm.kernels.fallback.arithmetic import spread

_ROWS = (1, 8, 64, 136, 320, 1100, 4096, 8192)
# N and K of the gate and up of Llama 3 8B on 8 and 2 ranks, of 70B on 8, and of Llama 2 7B on 4.
_GATED = ((3584, 4096), (14336, 4096), (7168, 8192), (5504, 4096))
# Of Llama 70B's down on 8 ranks, of DeepSeek-V3's shared expert, and of its query's up on 4 ranks.
_BLOCK_SCALED = ((8192, 3584), (4096, 7168), (7168, 2048), (6144, 1536))
_CHECKED_ROWS = 256


def _shapes(setup: Setup, layers: tuple[tuple[int, int], ...]) -> list[Shape]:
    chosen = [Shape(m, n, k) for m in _ROWS for n, k in layers]
    return chosen if setup.shapes is SHAPES else list(setup.shapes)


def swiglu_cases(setup: Setup) -> list[Case]:
    return [partial(_swiglu, setup, x) for x in _shapes(setup, _GATED) if x.n % 2 == 0]


def block_scaled_cases(setup: Setup) -> list[Case]:
    """Those that a baseline takes."""
    if torch.cuda.get_device_capability(setup.group.device) != (9, 0):
        return []
    shapes = [x for x in _shapes(setup, _BLOCK_SCALED) if x.n % 16 == x.k % 512 == 0]
    return [partial(_block_scaled, setup, shape) for shape in shapes]


def _size_class(shape: Shape) -> str:
    return "M <= 64" if shape.m <= 64 else "M 65-1023" if shape.m < 1024 else "M >= 1024"


@cache
def _compiled_swiglu() -> Callable[[Tensor], Tensor]:
    def swiglu(x: Tensor) -> Tensor:
        half = x.shape[1] // 2
        return torch.nn.functional.silu(x[:, :half]) * x[:, half:]

    return torch.compile(swiglu, dynamic=True, fullgraph=True)


def _swiglu(setup: Setup, shape: Shape) -> Row:
    device, (m, n, k) = setup.group.device, shape
    a, weights = graphs.random(device, m, k), graphs.rotation(device, shape)
    out, product = graphs.nans(device, m, n // 2), graphs.nans(device, m, n)
    ways: dict[str, graphs.Way] = {
        "distmm": partial(distmm.matmul, a, activation="swiglu", out=out),
        "no activation": partial(distmm.matmul, a, out=product),
        "cuBLAS + compiled": lambda b: _compiled_swiglu()(torch.mm(a, b, out=product)),
    }
    captured = graphs.capture(device, ways, weights)
    out.fill_(torch.nan)
    captured["distmm"].replay()
    require_agreement(out, _compiled_swiglu()(product), f"SwiGLU at {shape}", 4)
    times = graphs.replay_times(setup, captured, len(weights))
    ours, plain, theirs = (time.median for time in times.values())
    ratios = {"time over the matmul": ours / plain, "speed-up": theirs / ours}
    return Row("matmul with SwiGLU", str(shape), times, ratios, _size_class(shape))


class ScaledWeight(NamedTuple):
    """As a checkpoint has it."""

    values: Tensor
    scales: Tensor


def scaled_weights(device: torch.device, shape: Shape) -> list[Any]:
    """For the calls of a graph, as `graphs.rotation` gives them."""
    quantize = cache(lambda b: ScaledWeight(*distmm.quantize(b.T, (SCALE_BLOCK, SCALE_BLOCK))))
    return [*map(quantize, graphs.rotation(device, shape, itemsize=FP8.itemsize))]


def _block_scaled(setup: Setup, shape: Shape) -> Row:
    """distmm takes the scales of `a` as `quantize` gives them, and the others as they like them."""
    device, (m, n, k) = setup.group.device, shape
    a, scale_a = distmm.quantize(graphs.random(device, m, k))
    weights, skipped = scaled_weights(device, shape), {}
    outs = {name: graphs.nans(device, m, n) for name in ("distmm", "DeepGEMM", "_scaled_mm")}
    by_columns = scale_a.new_empty(scale_a.shape[1], m).T.copy_(scale_a)

    def ours(b: Any) -> None:
        distmm.matmul(a, b.values.T, scale_a=scale_a, scale_b=b.scales.T, out=outs["distmm"])

    def torchs(b: Any) -> None:
        out = outs["_scaled_mm"]
        torch._scaled_mm(a, b.values.T, by_columns, b.scales.T, out_dtype=out.dtype, out=out)

    ways: dict[str, graphs.Way] = {"distmm": ours}
    try:
        torchs(weights[0])
        ways["_scaled_mm"] = torchs
    except (RuntimeError, ValueError) as error:  # it has rules for M
        skipped["_scaled_mm"] = str(error).splitlines()[0]
    try:
        ways["DeepGEMM"] = _deep_gemm(a, scale_a, outs["DeepGEMM"])
    except ImportError as error:
        skipped["DeepGEMM"] = str(error)
    captured, last = graphs.capture(device, ways, weights), weights[-1]
    exact_a = (a.double() * spread(scale_a, 1, k))[:_CHECKED_ROWS]
    truth = exact_a @ (last.values.double() * spread(spread(last.scales, 0, n), 1, k)).T
    errors = {}
    for name, graph in captured.items():
        outs[name].fill_(torch.nan)
        graph.replay()
        require_agreement(outs[name][:_CHECKED_ROWS], truth, f"{name} at {shape}")
        errors[name] = float((outs[name][:_CHECKED_ROWS] - truth).norm() / truth.norm())
    times, ratios = graphs.replay_times(setup, captured, len(weights)), {}
    if others := [name for name in ways if name != "distmm"]:
        ratios["speed-up"] = min(times[name].median for name in others) / times["distmm"].median
        ratios["error over theirs"] = errors["distmm"] / min(errors[name] for name in others)
    table, details = "matmul in block-scaled FP8", {"errors": errors}
    return Row(table, str(shape), times, ratios, _size_class(shape), skipped, details=details)


def _deep_gemm(a: Tensor, scale_a: Tensor, out: Tensor) -> graphs.Way:
    """At its best: compiled for this N and K, and with programmatic dependent launch."""
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm._C.set_pdl(True)
    rows = a, deep_gemm.utils.get_mn_major_tma_aligned_tensor(scale_a)
    return lambda b: deep_gemm.fp8_gemm_nt(rows, tuple(b), out, compiled_dims="nk")
