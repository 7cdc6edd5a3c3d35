"""The collectives on concurrent ranks of one GPU, where the link costs nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, Time, gpu_clock, interleave, on_streams

Tensor = torch.Tensor
Phase = Callable[[int], object]

DTYPE = torch.bfloat16


class Rig:
    def __init__(self, setup: Setup, groups: Sequence[distmm.testing.SplitGroup]) -> None:
        self.groups = groups
        self.device = setup.group.device
        self._rounds = setup.rounds

    def time(
        self, phases: Mapping[str, Sequence[Phase]], check: Callable[[], None]
    ) -> dict[str, Time]:
        """Each contender is some phases, all ranks finishing one before any starts the next."""
        streams = [group.stream for group in self.groups]
        contenders = {name: partial(on_streams, streams, *steps) for name, steps in phases.items()}
        for contender in contenders.values():
            contender()
            torch.cuda.synchronize()
        check()
        return interleave(contenders, self._rounds, gpu_clock(300 * len(streams)))

    def title(self, operation: str) -> str:
        return f"{operation} on {len(self.groups)} x {self.groups[0].sm_count} SMs"


@contextmanager
def _rig(setup: Setup, ranks: int) -> Iterator[Rig]:
    with ExitStack() as stack:
        yield Rig(setup, [stack.enter_context(group) for group in distmm.testing.split_gpu(ranks)])


def _cases(
    measure: Callable[[Rig, Shape], Row], setup: Setup, shapes: Sequence[Shape]
) -> list[Case]:
    def case(ranks: int, shape: Shape) -> Row:
        with _rig(setup, ranks) as rig:
            return measure(rig, shape)

    return [partial(case, ranks, shape) for ranks in (2, 4, 8) for shape in dict.fromkeys(shapes)]


def cases(setup: Setup) -> list[Case]:
    return _cases(_reduce_scatter, setup, setup.shapes)


def all_reduce_cases(setup: Setup) -> list[Case]:
    return _cases(_all_reduce, setup, setup.shapes)


def norm_cases(setup: Setup) -> list[Case]:
    """At a K short enough for the norm to matter."""
    return _cases(_norm, setup, [shape._replace(k=1024) for shape in setup.shapes])


def all_gather_cases(setup: Setup) -> list[Case]:
    """The column-parallel layer before each row-parallel one."""
    return _cases(_all_gather, setup, [Shape(m, k, n) for m, n, k in setup.shapes])


def _sum(parts: Tensor, out: Tensor) -> None:
    if len(parts) == 2:  # faster than sum
        torch.add(parts[0], parts[1], out=out)
    else:
        torch.sum(parts, dim=0, out=out)


def _nans(rig: Rig, *shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=DTYPE, device=rig.device)


def _beside_cublas(rig: Rig, operation: str, shape: Shape, times: dict[str, Time]) -> Row:
    ours = times["distmm"].median
    ratios = {
        "speed-up": times["cuBLAS + sum"].median / ours,
        "time over cuBLAS alone": ours / times["cuBLAS alone"].median,
    }
    return Row(rig.title(operation), str(shape), times, ratios, shape.size_class)


def _reduce_scatter(rig: Rig, shape: Shape) -> Row:
    operands = [shape.operands(rig.device, DTYPE) for _ in rig.groups]
    counts = rig.groups[0].counts(shape.m)
    partials = _nans(rig, len(operands), shape.m, shape.n)
    result, baseline = _nans(rig, 2, shape.m, shape.n)
    shards, baseline_shards = result.split(counts), baseline.split(counts)
    slices = partials.split(counts, dim=1)

    def fused(rank: int) -> None:
        distmm.matmul_reduce_scatter(*operands[rank], rig.groups[rank], out=shards[rank])

    def multiply(rank: int) -> None:
        torch.mm(*operands[rank], out=partials[rank])

    def add(rank: int) -> None:
        _sum(slices[rank], baseline_shards[rank])

    times = rig.time(
        {"distmm": [fused], "cuBLAS + sum": [multiply, add], "cuBLAS alone": [multiply]},
        partial(require_agreement, result, baseline, f"matmul_reduce_scatter at {shape}"),
    )
    return _beside_cublas(rig, "matmul_reduce_scatter", shape, times)


def _all_reduce(rig: Rig, shape: Shape) -> Row:
    operands = [shape.operands(rig.device, DTYPE) for _ in rig.groups]
    partials, results, baselines = _nans(rig, 3, len(operands), shape.m, shape.n)

    def fused(rank: int) -> None:
        distmm.matmul_all_reduce(*operands[rank], rig.groups[rank], out=results[rank])

    def multiply(rank: int) -> None:
        torch.mm(*operands[rank], out=partials[rank])

    def add(rank: int) -> None:
        _sum(partials, baselines[rank])

    times = rig.time(
        {"distmm": [fused], "cuBLAS + sum": [multiply, add], "cuBLAS alone": [multiply]},
        partial(require_agreement, results, baselines, f"matmul_all_reduce at {shape}"),
    )
    return _beside_cublas(rig, "matmul_all_reduce", shape, times)


def _norm(rig: Rig, shape: Shape) -> Row:
    operands = [shape.operands(rig.device, DTYPE) for _ in rig.groups]
    counts = rig.groups[0].counts(shape.m)
    weight = torch.randn(shape.n, dtype=DTYPE, device=rig.device)
    residuals = torch.randn(shape.m, shape.n, dtype=DTYPE, device=rig.device).split(counts)
    normed, *others = _nans(rig, 3, shape.m, shape.n)
    ys, hs, sums = (tensor.split(counts) for tensor in (normed, *others))
    baselines = list(ys)

    def fused(rank: int) -> None:
        distmm.matmul_reduce_scatter_norm(
            *operands[rank],
            rig.groups[rank],
            weight=weight,
            residual=residuals[rank],
            out=(ys[rank], hs[rank]),
        )

    def add_and_norm(rank: int) -> None:
        baselines[rank] = torch.rms_norm(sums[rank].add_(residuals[rank]), [shape.n], weight, 1e-6)

    def unfused(rank: int) -> None:
        distmm.matmul_reduce_scatter(*operands[rank], rig.groups[rank], out=sums[rank])
        add_and_norm(rank)

    for rank, group in enumerate(rig.groups):  # loads torch's kernels while none of ours waits
        torch.cuda.synchronize()
        with torch.cuda.stream(group.stream):
            add_and_norm(rank)
    times = rig.time(
        {"distmm": [fused], "reduce-scatter + add + norm": [unfused]},
        lambda: require_agreement(normed, torch.cat(baselines), f"the norm at {shape}"),
    )
    ours, theirs = (time.median for time in times.values())
    title = rig.title("matmul_reduce_scatter_norm")
    return Row(title, str(shape), times, {"speed-up": theirs / ours}, shape.size_class)


def _all_gather(rig: Rig, shape: Shape) -> Row:
    counts = rig.groups[0].counts(shape.m)
    whole = shape.operands(rig.device, DTYPE)[0]
    shards = whole.split(counts)
    # Real ranks don't share their gathered rows, or a cache for them.
    operands = [(whole.clone(), shape.operands(rig.device, DTYPE)[1]) for _ in rig.groups]
    results, baselines = _nans(rig, 2, len(operands), shape.m, shape.n)

    def fused(rank: int) -> None:
        b, group = operands[rank][1], rig.groups[rank]
        distmm.all_gather_matmul(shards[rank], b, group, counts=counts, out=results[rank])

    def multiply(rank: int) -> None:
        torch.mm(*operands[rank], out=baselines[rank])

    times = rig.time(
        {"distmm": [fused], "cuBLAS alone": [multiply]},
        partial(require_agreement, results, baselines, f"all_gather_matmul at {shape}"),
    )
    ours, theirs = (time.median for time in times.values())
    ratios = {"time over cuBLAS alone": ours / theirs}
    return Row(rig.title("all_gather_matmul"), str(shape), times, ratios, shape.size_class)
