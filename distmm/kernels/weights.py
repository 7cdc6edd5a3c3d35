"""The host's side of a launch that multiplies by a list of weights: csrc/writers/list_store.cuh."""

from collections.abc import Sequence
from ctypes import c_int
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from distmm.jit.build import Struct
from distmm.jit.tensor_map import TensorMap
from distmm.kernels.call import MatmulCall, outer
from distmm.kernels.exchange import Coord, TensorSink
from distmm.kernels.gemm import Scale, with_maps
from distmm.kernels.local_writer import LocalStoreParams, StandIns, describe_for_trimmed
from distmm.kernels.tensors import describe_alike, describe_output, describe_pair
from distmm.kernels.tile import Tile
from distmm.splits import round_up

MOST_WEIGHTS = 8
MOST_EDGES = MOST_WEIGHTS // 2  # a longer list leaves no room for its edges' descriptors
_NO_START = 2**31 - 1


class Weight(NamedTuple):
    """The tensors of one product, in the forms that docs/kernels.md promises."""

    b: Any
    bias: Any
    out: Tensor
    scale_b: Any = None


class WeightList(Struct):
    _fields_ = (("starts", c_int * MOST_WEIGHTS),)


@cache
def list_store_params(maps: int) -> type[Struct]:
    """With so many descriptors of each result."""
    members = (
        ("maps", TensorMap * (MOST_WEIGHTS * maps)),
        ("weights", WeightList),
        ("any", LocalStoreParams),
        ("sinks", TensorSink * MOST_WEIGHTS),
    )
    return with_maps(f"ListStoreParams<{maps}>", members)


def joined_width(widths: Sequence[int], cols: int) -> int:
    """Of the weights side by side, each from the edge of a tile that wide."""
    return sum([round_up(n, cols) for n in widths[:-1]]) + widths[-1]


class WeightsBinding:
    """Keeps a loader's `b_maps`, `b`, `b_scales` and `weights` aimed at a list, or a gated pair."""

    def __init__(self, widths: Sequence[int], tile: Tile, gated: bool, loader: Any) -> None:
        self._loader, self._widths, self._gated = loader, widths, gated
        spans = [round_up(n, tile.cols) for n in widths]
        starts = [*accumulate(spans[:-1], initial=0), *[_NO_START] * MOST_WEIGHTS]
        loader.weights.starts[:] = starts[:MOST_WEIGHTS]
        cols = tile.cols // (2 if gated else tile.cluster)
        alone = tile.cluster == 1  # the blocks of a cluster count on each other's boxes being whole
        edges = [n % cols * (alone and n > cols and len(widths) <= MOST_EDGES) for n in widths]
        self._boxes = [
            (cols, min(cols, n) if alone else cols, edge)
            for n, edge in zip(widths, edges, strict=True)
        ]
        loader.edge_cols[:] = [-1] * MOST_EDGES
        for i, edge in enumerate(edges[:1] if gated else edges):
            if edge:
                loader.edge_cols[i] = starts[i] + (widths[i] - edge) * (1 + gated)
        self._aim: object = None

    def load_from(self, weights: Sequence[Tensor]) -> object:
        """Hold the result until the launch is queued."""
        aim = [(b.data_ptr(), b.stride()) for b in weights]
        if aim == self._aim:
            return None
        self._aim, loader, boxes = None, self._loader, self._boxes
        if self._gated:
            found = describe_pair(weights, False, boxes[0])
        else:
            found = describe_alike(weights, False, boxes)
        for i, (whole, edge, _) in enumerate(found):
            loader.b_maps[i], loader.b[i] = whole
            if edge:
                loader.b_maps[MOST_EDGES + i], loader.b[MOST_EDGES + i] = edge
        copies = [copy for *_, copy in found if copy is not None]
        self._aim = None if copies else aim
        return copies

    def scale_by(self, scales: Sequence[Tensor]) -> None:
        for i, (scale, n) in enumerate(zip(scales, self._widths, strict=True)):
            self._loader.b_scales[i] = Scale.of(scale, -1, n)


class ListBinding:
    """Keeps a list's store aimed at its results and biases."""

    def __init__(self, call: MatmulCall, widths: Sequence[int], loader: Any, store: Any) -> None:
        self._store, store.weights = store, loader.weights
        self._sinks = store.sinks[: len(widths)]
        for sink, n in zip(self._sinks, widths, strict=True):
            sink.extent = Coord(call.batch, call.m, n)
        self._trimmed = len(store.maps) > MOST_WEIGHTS
        self._out_aim: object = None

    def store_to(self, weights: Sequence[Weight]) -> StandIns:
        """The caller copies the stand-ins back afterwards."""
        aim = [
            (x.out.data_ptr(), x.out.stride(), 0 if x.bias is None else x.bias.data_ptr())
            for x in weights
        ]
        if aim == self._out_aim:
            return []
        self._out_aim, stand_ins = None, []
        for i, (weight, sink) in enumerate(zip(weights, self._sinks, strict=True)):
            if self._trimmed:
                self._store.maps[2 * i : 2 * i + 2], target = describe_for_trimmed(weight.out)
            else:
                self._store.maps[i], target = describe_output(weight.out)
            sink.data, sink.bias = target.data_ptr(), aim[i][2]
            sink.batch_stride, sink.row_stride = outer(target.stride())
            if target is not weight.out:
                stand_ins.append((weight.out, target))
        self._store.any.bias = max([bias for _, _, bias in aim])
        self._out_aim = None if stand_ins else aim
        return stand_ins
