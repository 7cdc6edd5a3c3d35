"""The collectives on concurrent ranks of one GPU, where the link costs nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave, on_streams

DTYPE = torch.bfloat16
_ALONE = "cuBLAS alone"


class Rig:
    """One shape on concurrent ranks, each with operands of its own."""

    def __init__(self, setup: Setup, groups: list[distmm.testing.SplitGroup], shape: Shape) -> None:
        self.groups, self.shape, self.device = groups, shape, setup.group.device
        self.operands = [shape.operands(self.device, DTYPE) for _ in groups]
        self.counts, self._rounds = groups[0].counts(shape.m), setup.rounds

    def nans(self, *outer: int) -> Tensor:
        return torch.full((*outer, *self.shape[:2]), torch.nan, dtype=DTYPE, device=self.device)

    def row(self, name: str, phases: dict[str, Any], compared: Callable[[], Any]) -> Row:
        """Each contender is some phases, all ranks finishing one before any starts the next."""
        streams, shape = [group.stream for group in self.groups], self.shape
        contenders = {key: partial(on_streams, streams, *steps) for key, steps in phases.items()}
        for contender in contenders.values():
            contender()
            torch.cuda.synchronize()
        result, baseline = compared()
        require_agreement(result, baseline, f"{name} at {shape}")
        times = interleave(contenders, self._rounds, gpu_clock(300 * len(streams)))
        ours, *others = (time.median for time in times.values())
        ratios = {"time over cuBLAS alone": ours / others.pop()} if _ALONE in times else {}
        ratios = {"speed-up": others[0] / ours} | ratios if others else ratios
        title = f"{name} on {len(streams)} x {self.groups[0].sm_count} SMs"
        return Row(title, str(shape), times, ratios, shape.size_class)


def cases(suite: str, setup: Setup) -> list[Case]:
    measure, shape_for = SUITES[suite]

    def case(ranks: int, shape: Shape) -> Row:
        with ExitStack() as stack:
            groups = [stack.enter_context(group) for group in distmm.testing.split_gpu(ranks)]
            return measure(Rig(setup, groups, shape))

    shapes = dict.fromkeys(shape_for(*shape) for shape in setup.shapes)
    return [partial(case, ranks, shape) for ranks in (2, 4, 8) for shape in shapes]


def _reduction(function: Any, rig: Rig) -> Row:
    scatters, ranks = function is distmm.matmul_reduce_scatter, len(rig.groups)
    partials, both = rig.nans(ranks), rig.nans(2) if scatters else rig.nans(2, ranks)
    results, baselines = (x.split(rig.counts) if scatters else x.unbind() for x in both)
    slices = partials.split(rig.counts, dim=1) if scatters else (partials,) * ranks

    def fused(rank: int) -> None:
        function(*rig.operands[rank], rig.groups[rank], out=results[rank])

    def multiply(rank: int) -> None:
        torch.mm(*rig.operands[rank], out=partials[rank])

    def add(rank: int) -> None:
        if ranks == 2:  # faster than sum
            torch.add(slices[rank][0], slices[rank][1], out=baselines[rank])
        else:
            torch.sum(slices[rank], dim=0, out=baselines[rank])

    phases = {"distmm": [fused], "cuBLAS + sum": [multiply, add], _ALONE: [multiply]}
    return rig.row(function.__name__, phases, both.unbind)


def _norm(rig: Rig) -> Row:
    n, (normed, *others) = rig.shape.n, rig.nans(4)
    ys, hs, sums, residuals = (tensor.split(rig.counts) for tensor in (normed, *others))
    weight, baselines = torch.randn_like(others[-1].normal_()[0]), list(ys)

    def fused(rank: int) -> None:
        named = {"weight": weight, "residual": residuals[rank], "out": (ys[rank], hs[rank])}
        distmm.matmul_reduce_scatter_norm(*rig.operands[rank], rig.groups[rank], **named)

    def add_and_norm(rank: int) -> None:
        baselines[rank] = torch.rms_norm(sums[rank].add_(residuals[rank]), [n], weight, 1e-6)

    def unfused(rank: int) -> None:
        distmm.matmul_reduce_scatter(*rig.operands[rank], rig.groups[rank], out=sums[rank])
        add_and_norm(rank)

    for rank, group in enumerate(rig.groups):  # loads torch's kernels while none of ours waits
        torch.cuda.synchronize()
        with torch.cuda.stream(group.stream):
            add_and_norm(rank)
    phases = {"distmm": [fused], "reduce-scatter + add + norm": [unfused]}
    return rig.row("matmul_reduce_scatter_norm", phases, lambda: (normed, torch.cat(baselines)))


def _all_gather(rig: Rig) -> Row:
    shards = rig.operands[0][0].clone().split(rig.counts)
    for a, _ in rig.operands:  # real ranks don't share their gathered rows, or a cache for them
        torch.cat(shards, out=a)
    results, baselines = both = rig.nans(2, len(rig.groups))

    def fused(rank: int) -> None:
        b, group = rig.operands[rank][1], rig.groups[rank]
        distmm.all_gather_matmul(shards[rank], b, group, counts=rig.counts, out=results[rank])

    def multiply(rank: int) -> None:
        torch.mm(*rig.operands[rank], out=baselines[rank])

    return rig.row("all_gather_matmul", {"distmm": [fused], _ALONE: [multiply]}, both.unbind)


# Each suite's measurement, and what it makes of a row-parallel layer's shape.
SUITES: dict[str, tuple[Callable[[Rig], Row], Callable[..., Shape]]] = {
    "split": (partial(_reduction, distmm.matmul_reduce_scatter), Shape),
    "all-reduce": (partial(_reduction, distmm.matmul_all_reduce), Shape),
    "norm": (_norm, lambda m, n, k: Shape(m, n, 1024)),  # short enough for the norm to matter
    "all-gather": (_all_gather, lambda m, n, k: Shape(m, k, n)),  # the column-parallel layer
}
