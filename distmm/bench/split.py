"""`matmul_reduce_scatter` on concurrent ranks of one GPU, where the link costs nothing."""

from contextlib import ExitStack
from functools import partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave, on_streams


def cases(setup: Setup) -> list[Case]:
    return [partial(_measure, setup, ranks, shape) for ranks in (2, 4, 8) for shape in setup.shapes]


def _measure(setup: Setup, ranks: int, shape: Shape) -> Row:
    with ExitStack() as stack:
        groups = [stack.enter_context(group) for group in distmm.testing.split_gpu(ranks)]
        streams = [group.stream for group in groups]
        operands = [shape.operands(setup.group.device, torch.bfloat16) for _ in groups]
        counts = groups[0].counts(shape.m)
        partials = operands[0][0].new_empty(ranks, shape.m, shape.n)
        result, baseline = (torch.full_like(partials[0], torch.nan) for _ in range(2))
        pieces, baseline_pieces = result.split(counts), baseline.split(counts)
        slices = partials.split(counts, dim=1)

        def fused(rank: int) -> None:
            distmm.matmul_reduce_scatter(*operands[rank], groups[rank], out=pieces[rank])

        def multiply(rank: int) -> None:
            torch.mm(*operands[rank], out=partials[rank])

        def add(rank: int) -> None:
            if ranks == 2:  # faster than sum
                torch.add(slices[rank][0], slices[rank][1], out=baseline_pieces[rank])
            else:
                torch.sum(slices[rank], dim=0, out=baseline_pieces[rank])

        contenders = {
            "distmm": partial(on_streams, streams, fused),
            "cuBLAS + sum": partial(on_streams, streams, multiply, add),
            "cuBLAS alone": partial(on_streams, streams, multiply),
        }
        for contender in contenders.values():
            contender()
            torch.cuda.synchronize()
        require_agreement(result, baseline, f"matmul_reduce_scatter at {shape}")
        times = interleave(contenders, setup.rounds, gpu_clock(300 * ranks))
    ours = times["distmm"].median
    ratios = {
        "speed-up": times["cuBLAS + sum"].median / ours,
        "time over cuBLAS alone": ours / times["cuBLAS alone"].median,
    }
    table = f"matmul_reduce_scatter on {ranks} x {groups[0].sm_count} SMs"
    return Row(table, str(shape), times, ratios, shape.size_class)
