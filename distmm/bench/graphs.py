"""Timing as a model runs: CUDA graphs of calls back to back, on weights that overflow L2."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

from distmm.bench.shapes import Shape
from distmm.bench.timing import Setup, Time, gpu_clock, interleave
from distmm.splits import ceil_div

DTYPE = torch.bfloat16

# A graph has calls for about this long, beside which its own launch is nothing.
_GRAPH_SECONDS = 2e-3
_FLOPS, _BYTES_PER_SECOND = 600e12, 4e12
_FEWEST_CALLS, _MOST_CALLS = 4, 64
_L2_FILLS = 3  # by the weights together

Way = Callable[[Tensor], object]  # makes a call on that weight


def random(device: torch.device, rows: int, cols: int, by_columns: bool = False) -> Tensor:
    if by_columns:
        return random(device, cols, rows).T
    return torch.randn(rows, cols, dtype=DTYPE, device=device)


def nans(device: torch.device, rows: int, cols: int) -> Tensor:
    return torch.full((rows, cols), torch.nan, dtype=DTYPE, device=device)


def rotation(
    device: torch.device, shape: Shape, by_columns: bool = True, itemsize: int = DTYPE.itemsize
) -> list[Tensor]:
    """The `b` of each call of a graph. One comes round again only after others have filled L2.

    `itemsize` is theirs once the caller has converted them.
    """
    m, n, k = shape
    nbytes, l2 = n * k * itemsize, torch.cuda.get_device_properties(device).L2_cache_size
    distinct = min(max(2, ceil_div(_L2_FILLS * l2, nbytes)), _MOST_CALLS)
    seconds = max(2 * m * n * k / _FLOPS, nbytes / _BYTES_PER_SECOND)
    calls = min(max(_FEWEST_CALLS, distinct, round(_GRAPH_SECONDS / seconds)), _MOST_CALLS)
    # Scaled, so that the product doesn't dwarf a residual.
    weights = [random(device, k, n, by_columns).mul_(k**-0.5) for _ in range(distinct)]
    return list(islice(cycle(weights), calls))


def capture(
    device: torch.device, ways: Mapping[str, Way], weights: Sequence[Tensor]
) -> dict[str, torch.cuda.CUDAGraph]:
    """Each way is first run on the last weight, so leaves the result that its graph must give."""
    graphs = {name: torch.cuda.CUDAGraph() for name in ways}
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(device)):
        for way in ways.values():
            way(weights[-1])
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()  # which a capture can't do when it runs short
        # `torch.cuda.graph` would empty the allocator's cache, and may collect garbage, each time.
        for name, way in ways.items():
            graphs[name].capture_begin(capture_error_mode="thread_local")
            try:
                for weight in weights:
                    way(weight)
            finally:
                graphs[name].capture_end()
    return graphs


def replay_times(
    setup: Setup, graphs: Mapping[str, torch.cuda.CUDAGraph], calls: int
) -> dict[str, Time]:
    """Of one call."""
    clock, replays = gpu_clock(), {name: graph.replay for name, graph in graphs.items()}
    return interleave(replays, setup.rounds, lambda replay: clock(replay) / calls)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
