"""The collectives on one rank of 8 that has the whole GPU, and `matmul`, timed as a model runs."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distmm
from distmm.bench import graphs, layers
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import ROW_PARALLEL, SHAPES, Shape, at_each_m
from distmm.bench.timing import Case, Row, Setup
from distmm.kernels.slots import CELL_ROWS
from distmm.splits import chunk_counts

RANKS = 8
GATHER = "all_gather_matmul"
OPERATIONS = (
    "matmul_reduce_scatter",
    "matmul_all_reduce",
    "matmul_all_reduce_norm",
    GATHER,
    "matmul",
)

# N and K of the column-parallel layers of Llama 8B and of Llama 70B on 8 ranks.
_COLUMN_PARALLEL = ((768, 4096), (3584, 4096), (1280, 8192), (7168, 8192))
_FEW, _SOME, _MANY = (1, 64), (65, 1023), (1024, 8192)  # rows of a layer's input


class Pass(NamedTuple):
    """One of the three products of a linear layer, `y = x @ w.T`."""

    name: str
    shape: Callable[[int, int, int], Shape]  # from the forward product's
    by_columns: tuple[bool, bool]  # how `a` and `b` are stored
    draws: dict[tuple[int, int], int]  # how many shapes, in each range of the layer's rows


PASSES = (
    Pass("forward", Shape, (False, True), {_FEW: 16, _SOME: 24, _MANY: 16}),
    Pass("input gradient", lambda m, n, k: Shape(m, k, n), (False, False), {_SOME: 6, _MANY: 8}),
    Pass("weight gradient", lambda m, n, k: Shape(n, k, m), (True, False), {_MANY: 10}),
)


def cases(setup: Setup) -> list[Case]:
    found: list[Case] = []
    for name in setup.operations or OPERATIONS:
        if name == "matmul":
            found += _matmul_cases(setup)
            continue
        gathers = name == GATHER
        if setup.shapes is SHAPES:
            shapes = at_each_m(_COLUMN_PARALLEL if gathers else ROW_PARALLEL)
        else:
            shapes = [Shape(m, k, n) if gathers else Shape(m, n, k) for m, n, k in setup.shapes]
        found += [partial(_collective, setup, name, shape) for shape in sorted(shapes)]
    return found


def _matmul_cases(setup: Setup) -> list[Case]:
    rng = random.Random(setup.seed)
    found: list[Case] = []
    for kind in PASSES:
        drawn = [x for rows, count in kind.draws.items() for x in layers.draw(rng, *rows, count)]
        chosen = drawn if setup.shapes is SHAPES else [(shape, "") for shape in setup.shapes]
        found += [partial(_matmul, setup, kind, *layer) for layer in sorted(chosen)]
    return found


def _matmul(setup: Setup, kind: Pass, forward: Shape, source: str) -> Row:
    shape, device = kind.shape(*forward), setup.group.device
    a = graphs.random(device, shape.m, shape.k, kind.by_columns[0])
    weights = graphs.rotation(device, shape, kind.by_columns[1])
    out, product = graphs.nans(device, shape.m, shape.n), graphs.nans(device, shape.m, shape.n)
    ways = {
        "distmm": partial(distmm.matmul, a, out=out),
        "cuBLAS": partial(torch.mm, a, out=product),
    }
    captured = graphs.capture(device, ways, weights)
    out.fill_(torch.nan)
    captured["distmm"].replay()
    require_agreement(out, product, f"matmul at {shape}, in the {kind.name}'s layout,")
    times = graphs.replay_times(setup, captured, len(weights))
    ratios = {"speed-up": times["cuBLAS"].median / times["distmm"].median}
    summary = "M <= 64" if forward.m <= 64 else "M 65-1023" if forward.m < 1024 else "M >= 1024"
    details = {"shape": list(shape), "calls": len(weights), "layer": source}
    return Row(
        f"matmul in a graph, {kind.name}", str(shape), times, ratios, summary, details=details
    )


class Workload:
    """A collective's arguments on a mirror, and cuBLAS's matmul alone."""

    def __init__(self, device: torch.device, name: str, shape: Shape) -> None:
        self._name, self._shape, self._function = name, shape, getattr(distmm, name)
        (m, n, k), self._gathers, normed = shape, name == GATHER, name.endswith("_norm")
        counts = chunk_counts(m, RANKS)
        own = counts[0]
        # While all shards of `a` are equal, a mirror gives what a real group of equal ranks would.
        # If they are uneven, that takes equal rows, and holds for rank 0's shard.
        even = own * RANKS == m and 0 in (own % CELL_ROWS, CELL_ROWS % own)
        period, self._checked = (own, m) if even else (1, own)
        self._a = a = graphs.random(device, period, k).repeat(m // period, 1)
        self._operand = a[:own] if self._gathers else a
        self.weights = graphs.rotation(device, shape)
        self.cublas: Callable[[Tensor], Tensor] = partial(
            torch.mm, a, out=graphs.nans(device, m, n)
        )
        outs = [graphs.nans(device, own if "scatter" in name else m, n) for _ in range(1 + normed)]
        self._outs = outs
        self._named: dict[str, Any] = {"out": tuple(outs) if normed else outs[0]}
        if self._gathers:
            self._named["counts"] = counts
        if normed:
            self._named["weight"] = graphs.random(device, 1, n)[0]
            self._named["residual"] = torch.randn_like(outs[0])

    def on(self, group: distmm.Group) -> graphs.Way:
        return partial(self._function, self._operand, group=group, **self._named)

    def check(self, group: distmm.Group, graph: torch.cuda.CUDAGraph) -> None:
        for out in self._outs:
            out.fill_(torch.nan)
        graph.replay()
        group.synchronize()
        product, named, checked = self.cublas(self.weights[-1]), self._named, self._checked
        exact = [product[: len(self._outs[0])].float() * (1 if self._gathers else RANKS)]
        if "weight" in named:
            h = exact[0] + named["residual"]
            exact = [torch.rms_norm(h, [self._shape.n], named["weight"].float(), 1e-6), h]
        what = f"{self._name} at {self._shape}"
        for out, wanted in zip(self._outs, exact, strict=True):
            require_agreement(out[:checked], wanted[:checked], what, len(exact))

    def vary_rows(self) -> None:
        """After the checks. A GPU draws less power on rows that repeat, and so runs faster."""
        self._a.normal_()

    def kernel(self, group: distmm.Group) -> str:
        operands = self._operand, self.weights[0]
        choice = distmm.explain(self._function, *operands, group=group, **self._named)
        return str(choice.kernel.__name__)


def _collective(setup: Setup, name: str, shape: Shape) -> Row:
    device, m = setup.group.device, shape.m
    work = Workload(device, name, shape)
    with distmm.testing.mirror(RANKS, device=device) as group:
        ways = {"distmm": work.on(group), "cuBLAS alone": work.cublas}
        captured = graphs.capture(device, ways, work.weights)
        work.check(group, captured["distmm"])
        work.vary_rows()
        times = graphs.replay_times(setup, captured, len(work.weights))
        group.synchronize()
        kernel = work.kernel(group)
    ratios = {"time over cuBLAS": times["distmm"].median / times["cuBLAS alone"].median}
    summary = "M < 128" if m < 128 else "M 128-1023" if m < 1024 else "M >= 1024"
    details: dict[str, Any] = {"operation": name, "shape": list(shape), "kernel": kernel}
    details["calls"] = len(work.weights)
    return Row(f"{name} on mirror({RANKS})", str(shape), times, ratios, summary, details=details)
