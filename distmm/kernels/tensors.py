"""Describes the caller's tensors to TMA, through a copy where TMA can't address one."""

from ctypes import c_int
from typing import Any, NamedTuple

import torch

from distmm.jit import tensor_map
from distmm.jit.build import Struct
from distmm.jit.tensor_map import ALIGNMENT
from distmm.kernels.call import MatmulCall
from distmm.kernels.slots import CELL_ROWS
from distmm.splits import round_up

Tensor = torch.Tensor

PANEL_SIDE = 64
# Descriptors are kept by address, since torch's allocator hands out the same few again and again.
KEPT_MAPS = 256


class Layout(Struct):
    cpp = "OperandLayout"
    _fields_ = (("transposed", c_int), ("batched", c_int), ("lines", c_int))


def padded_like(tensor: Tensor) -> Tensor:
    """An uninitialised tensor of that shape whose rows TMA can address."""
    *outer, cols = tensor.shape
    return tensor.new_empty(*outer, round_up(cols, ALIGNMENT // tensor.itemsize))[..., :cols]


def tma_strides(matrix: Tensor) -> tuple[int, int] | None:
    """The row and batch strides in bytes, if TMA can address the tensor as it lies."""
    size = matrix.itemsize
    batches, rows, cols = matrix.shape if matrix.ndim == 3 else (1, *matrix.shape)
    row_bytes = matrix.stride(-2) * size if rows > 1 else round_up(cols * size, ALIGNMENT)
    batch_bytes = (matrix.stride(0) * size if batches > 1 else 0) or row_bytes
    if (cols > 1 and matrix.stride(-1) != 1) or row_bytes < cols * size:
        return None
    if (matrix.data_ptr() | row_bytes | batch_bytes) % ALIGNMENT:
        return None
    return row_bytes, batch_bytes


class Described(NamedTuple):
    """A descriptor and a layout for whole tiles, and for the last if the operand has an edge."""

    whole: tuple[Any, Layout]
    edge: tuple[Any, Layout] | None
    copy: Tensor | None  # must live until the launch is queued


class Operand:
    """Describes `a` or `b` to the loader, which takes `lines` of its `extent` for a tile."""

    def __init__(self, k_last: bool, lines: int, extent: int, with_edge: bool) -> None:
        self._k_last = k_last
        self._lines = lines
        self._whole_lines = min(lines, extent)
        self._edge_lines = extent % lines if with_edge and extent > lines else 0
        self.edge = extent - self._edge_lines if self._edge_lines else -1
        self._maps: dict[tuple[int, tuple[int, ...]], Described] = {}

    def describe(self, tensor: Tensor) -> Described:
        key = (tensor.data_ptr(), tensor.stride())
        if found := self._maps.get(key):
            return found
        k_last = tensor if self._k_last else tensor.mT
        if k_last.ndim == 3 and k_last.stride(0) == 0:
            k_last = k_last[0]
        if k_last.shape[-1] == 0:
            zeros = k_last.new_zeros(k_last.shape[-2], ALIGNMENT // tensor.itemsize)[:, :1]
            return self._described(zeros, False, zeros)
        # The tensor cores take 8-bit operands only with K contiguous.
        transposable = tensor.itemsize > 1
        for matrix, transposed in ((k_last, False), (k_last.mT, True)):
            if (transposable or not transposed) and tma_strides(matrix):
                if len(self._maps) >= KEPT_MAPS:
                    self._maps.clear()
                found = self._maps[key] = self._described(matrix, transposed, None)
                return found
        transposed = transposable and k_last.stride(-2) < k_last.stride(-1)
        matrix = k_last.mT if transposed else k_last
        copy = padded_like(matrix).copy_(matrix)
        return self._described(copy, transposed, copy)

    def _described(self, matrix: Tensor, transposed: bool, copy: Tensor | None) -> Described:
        whole = self._encode(matrix, transposed, self._whole_lines)
        if not self._edge_lines:
            return Described(whole, None, copy)
        edge = whole if transposed else self._encode(matrix, False, self._edge_lines)
        return Described(whole, edge, copy)

    def _encode(self, matrix: Tensor, transposed: bool, needed_lines: int) -> tuple[Any, Layout]:
        strides = tma_strides(matrix)
        assert strides is not None
        batches = len(matrix) if matrix.ndim == 3 else 1
        sizes = (matrix.shape[-1], matrix.shape[-2], batches)
        lines = self._lines if transposed else needed_lines
        box_lines = PANEL_SIDE if transposed else lines
        encoded = tensor_map.encode(matrix.data_ptr(), matrix.itemsize, sizes, strides, box_lines)
        return encoded, Layout(transposed, batches > 1, lines)


class Output:
    """Describes a result to the local store."""

    def __init__(self, call: MatmulCall) -> None:
        self._sizes = (*reversed(call.shape), 1)
        # A row that ends inside a 16-byte unit may share that unit with the caller's other data.
        self._whole_units = call.n * call.out_dtype.itemsize % ALIGNMENT == 0
        self._maps: dict[tuple[int, tuple[int, ...]], Any] = {}

    def describe(self, out: Tensor) -> tuple[Any, Tensor]:
        """The descriptor, and what it describes: `out`, or a stand-in to copy there afterwards."""
        key = (out.data_ptr(), out.stride())
        found = self._maps.get(key)
        if found is not None:
            return found, out
        if not (self._whole_units and tma_strides(out)):
            target = padded_like(out)
            return self._encode(target), target
        if len(self._maps) >= KEPT_MAPS:
            self._maps.clear()
        found = self._maps[key] = self._encode(out)
        return found, out

    def _encode(self, out: Tensor) -> Any:
        strides = tma_strides(out)
        assert strides is not None
        return tensor_map.encode(
            out.data_ptr(), out.itemsize, self._sizes, (*strides, strides[1]), CELL_ROWS
        )
