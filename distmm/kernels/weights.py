"""The host's side of a launch that multiplies by a list of weights: csrc/writers/list_store.cuh."""

from collections.abc import Sequence
from ctypes import c_int, c_uint8
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmm.jit.build import Struct
from distmm.jit.tensor_map import TensorMap
from distmm.kernels.call import Bias, MatmulCall
from distmm.kernels.exchange import Coord, TensorSink
from distmm.kernels.store import LocalStoreParams
from distmm.kernels.tensors import describe_operand, describe_output, padded_like
from distmm.kernels.tile import Tile
from distmm.splits import round_up

MOST_WEIGHTS = 8
_NO_START = 2**31 - 1


class Weight(NamedTuple):
    """The tensors of one product, in the forms that docs/kernels.md promises."""

    b: Tensor
    bias: Bias
    out: Tensor
    scale_b: Any = None


class WeightList(Struct):
    _fields_ = (("starts", c_int * MOST_WEIGHTS),)


class ListStoreParams(Struct):
    _fields_ = (
        ("maps", TensorMap * MOST_WEIGHTS),
        ("weights", WeightList),
        ("any", LocalStoreParams),
        ("sinks", TensorSink * MOST_WEIGHTS),
        ("_padding", c_uint8 * 24),
    )


def joined_width(widths: Sequence[int], cols: int) -> int:
    """Of the weights side by side, each from the edge of a tile that wide."""
    return sum([round_up(n, cols) for n in widths[:-1]]) + widths[-1]


class WeightsBinding:
    """Keeps a loader's `b_maps`, `b` and `weights`, and a store, aimed at a call's weights."""

    def __init__(
        self, call: MatmulCall, widths: Sequence[int], tile: Tile, loader: Any, store: Any
    ) -> None:
        self._loader, self._store = loader, store
        self._spans = [round_up(n, tile.cols) for n in widths]
        starts = [*accumulate(self._spans[:-1], initial=0), *[_NO_START] * MOST_WEIGHTS]
        loader.weights.starts[:] = store.weights.starts[:] = starts[:MOST_WEIGHTS]
        cols = tile.cols // tile.cluster
        self._boxes = [(cols, min(cols, n) if tile.cluster == 1 else cols, 0) for n in widths]
        self._sinks = store.sinks[: len(widths)]
        for sink, n in zip(self._sinks, widths, strict=True):
            sink.extent = Coord(call.batch, call.m, n)
        self._b_aim: object = None
        self._out_aim: object = None

    def load_from(self, weights: Sequence[Weight]) -> object:
        """Aim the loader. Hold the result until the launch is queued."""
        aim = [(x.b.data_ptr(), x.b.stride()) for x in weights]
        if aim == self._b_aim:
            return None
        self._b_aim, copies, transposed = None, [], None
        for i, (weight, boxes) in enumerate(zip(weights, self._boxes, strict=True)):
            (encoded, layout), _, copy = describe_operand(weight.b, False, boxes)
            if i and layout.transposed != transposed:  # a launch has one layout: the first weight's
                copy = _stored(weight.b, bool(transposed))
                (encoded, layout), *_ = describe_operand(copy, False, boxes, bool(transposed))
            self._loader.b_maps[i], self._loader.b[i] = encoded, layout
            transposed = layout.transposed
            if copy is not None:
                copies.append(copy)
        self._b_aim = None if copies else aim
        return copies

    def store_to(self, weights: Sequence[Weight]) -> list[tuple[Tensor, Tensor]]:
        """Aim the store. Returns each `out` that has a stand-in, with it, to copy afterwards."""
        aim = [
            (x.out.data_ptr(), x.out.stride(), 0 if x.bias is None else x.bias.data_ptr())
            for x in weights
        ]
        if aim == self._out_aim:
            return []
        self._out_aim, stand_ins = None, []
        for i, (weight, sink) in enumerate(zip(weights, self._sinks, strict=True)):
            self._store.maps[i], target = describe_output(weight.out)
            strides = target.stride()
            sink.data, sink.bias, sink.row_stride = target.data_ptr(), aim[i][2], strides[-2]
            sink.batch_stride = strides[0] if len(strides) == 3 else 0
            if target is not weight.out:
                stand_ins.append((weight.out, target))
        self._store.any.bias = max([bias for _, _, bias in aim])
        self._out_aim = None if stand_ins else aim
        return stand_ins

    def scales(self, weights: Sequence[Weight]) -> Tensor:
        """One `scale_b` for the weights side by side."""
        if len(weights) == 1:
            return weights[0].scale_b  # type: ignore[no-any-return]
        outer = torch.broadcast_shapes(*[x.scale_b.shape[:-1] for x in weights])
        parts: list[Tensor] = []
        for (*_, scale), span in zip(weights, self._spans, strict=True):
            n = scale.shape[-1]
            parts += scale.expand(*outer, n), scale[..., :1].expand(*outer, span - n)
        return torch.cat(parts, -1)


def _stored(b: Tensor, by_rows: bool) -> Tensor:
    return padded_like(b).copy_(b) if by_rows else padded_like(b.mT).copy_(b.mT).mT
