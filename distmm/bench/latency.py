"""What small collectives lose to the link's round trips, and to a neighbour that can't overlap."""

from contextlib import ExitStack
from functools import partial

import torch

import distmm
from distmm.bench import graphs
from distmm.bench.mirror import GATHER, OPERATIONS, RANKS, Workload
from distmm.bench.shapes import SHAPES, Shape
from distmm.bench.slow_link import TensorMemory
from distmm.bench.timing import Case, Row, Setup
from distmm.comm.communicator import Settings
from distmm.jit import driver
from distmm.testing.mirrors import mirror_on

_ROWS = (1, 8, 32)
_TIMEOUT = 20.0
# A group with a limit on its workspace sends no packets.
_PROTOCOLS = {"packets": Settings(), "flags": Settings(max_workspace_bytes=1 << 30)}


def cases(setup: Setup) -> list[Case]:
    found: list[Case] = []
    for measure in (_by_protocol, _among_torch_kernels):
        for name in filter("matmul".__ne__, OPERATIONS):
            n, k = (3584, 4096) if name == GATHER else (4096, 1792)  # Llama 8B's MLP
            shapes = [Shape(m, n, k) for m in _ROWS] if setup.shapes is SHAPES else setup.shapes
            found += [partial(measure, setup, name, shape) for shape in shapes]
    return found


def _by_protocol(setup: Setup, name: str, shape: Shape) -> Row:
    """With the workspace in pinned host memory, each store to it and each look at it cross PCIe."""
    device = setup.group.device
    gpu, work = driver.gpu(device.index), Workload(device, name, shape)
    with ExitStack() as stack:
        groups = {
            protocol + " over PCIe" * pinned: stack.enter_context(
                mirror_on(gpu, RANKS, _TIMEOUT, settings, TensorMemory(gpu, pinned))
            )
            for pinned in (False, True)
            for protocol, settings in _PROTOCOLS.items()
        }
        ways = {way: work.on(group) for way, group in groups.items()}
        captured = graphs.capture(device, ways | {"cuBLAS alone": work.cublas}, work.weights)
        for way, group in groups.items():
            work.check(group, captured[way])
        work.vary_rows()
        times = graphs.replay_times(setup, captured, len(work.weights))
        for group in groups.values():
            group.synchronize()
    ratios = {
        f"packets' gain{place}": times["flags" + place].median / times["packets" + place].median
        for place in ("", " over PCIe")
    }
    return Row(f"{name}, by protocol", str(shape), times, ratios, "all")


def _among_torch_kernels(setup: Setup, name: str, shape: Shape) -> Row:
    """The least of torch's kernels follows each call, and keeps the next from starting early."""
    device = setup.group.device
    work, counter = Workload(device, name, shape), torch.zeros(1, device=device)

    def followed(way: graphs.Way) -> graphs.Way:
        return lambda weight: (way(weight), counter.add_(1))

    with distmm.testing.mirror(RANKS, device=device) as group:
        ways = {"distmm": followed(work.on(group)), "cuBLAS alone": followed(work.cublas)}
        captured = graphs.capture(device, ways, work.weights)
        work.check(group, captured["distmm"])
        work.vary_rows()
        times = graphs.replay_times(setup, captured, len(work.weights))
        group.synchronize()
    ratios = {"time over cuBLAS": times["distmm"].median / times["cuBLAS alone"].median}
    return Row(f"{name}, with a kernel of torch's after each", str(shape), times, ratios, "all")
