"""Describes the caller's tensors to TMA, through a copy where TMA can't address one."""

import math
from collections.abc import Sequence
from ctypes import c_int
from functools import lru_cache
from typing import Any

from torch import Tensor

from distmm.jit import tensor_map
from distmm.jit.build import Struct
from distmm.jit.tensor_map import ALIGNMENT, SWIZZLE_BYTES
from distmm.kernels.slots import CELL_ROWS
from distmm.splits import round_up

Ints = tuple[int, ...]
# A tensor's address, element size, shape and strides.
Matrix = tuple[int, int, Ints, Ints]

PANEL_SIDE = 64
_RAGGED_WINDOW = 2**30
# Descriptors are kept by address, since torch's allocator hands out the same few again and again.
_KEPT_MAPS = 8192


class Layout(Struct):
    cpp = "OperandLayout"
    _fields_ = (("transposed", c_int), ("batched", c_int), ("lines", c_int))


def padded_like(tensor: Tensor, alignment: int = ALIGNMENT) -> Tensor:
    """An uninitialised tensor of that shape whose rows TMA can address."""
    *outer, cols = tensor.shape
    return tensor.new_empty(*outer, round_up(cols, alignment // tensor.itemsize))[..., :cols]


def row_major(matrix: Tensor) -> Tensor:
    """The matrix or a copy, which `describe_operand` won't take as transposed."""
    if not matrix.numel() or _as_tma_sees(_matrix(matrix), swapped=False):
        return matrix
    return padded_like(matrix).copy_(matrix)


def line_bytes(cols: int, itemsize: int) -> int:
    """Of the boxes that move so many columns. Half of a gated tile may need the narrower kind."""
    return math.gcd(cols * itemsize, SWIZZLE_BYTES)


def describe_operand(
    tensor: Tensor, k_last: bool, boxes: Ints, transposed: bool = False
) -> tuple[Any, ...]:
    """A descriptor and a layout for whole tiles, the same for an edge, and any copy made.

    `boxes` has the lines of a tile, those of a whole tile that exist, and those of the edge.
    `transposed` asks for that layout, of a tensor that is known to have it and may have both.
    """
    if found := _operand(_matrix(tensor), k_last, boxes, transposed):
        return found  # type: ignore[no-any-return]
    rows = tensor if k_last else tensor.mT
    rows = rows[0] if rows.ndim == 3 and rows.stride(0) == 0 else rows
    if rows.shape[-1] == 0:
        copy = rows.new_zeros(rows.shape[-2], ALIGNMENT // rows.itemsize)[:, :1]
    elif rows.itemsize > 1 and rows.stride(-2) < rows.stride(-1):
        copy = padded_like(rows.mT).copy_(rows.mT).mT
    else:
        copy = padded_like(rows).copy_(rows)
    return *_operand(_matrix(copy), True, boxes)[:2], copy


def describe_alike(tensors: Sequence[Tensor], k_last: bool, boxes: Sequence[Ints]) -> list[Any]:
    """`describe_operand` for each. A launch has one layout, so some may be copied to match."""
    found = [describe_operand(x, k_last, box) for x, box in zip(tensors, boxes, strict=True)]
    transposed = bool(found[0][0][1].transposed)
    for i, ((_, layout), *_) in enumerate(found):
        if layout.transposed != transposed:
            lines = tensors[i].mT if transposed == k_last else tensors[i]
            copy = padded_like(lines).copy_(lines)
            copy = copy.mT if transposed == k_last else copy
            found[i] = (*describe_operand(copy, k_last, boxes[i], transposed)[:2], copy)
    return found


def describe_pair(pair: Sequence[Tensor], k_last: bool, boxes: Ints) -> list[Any]:
    """The same for the two weights of a gated activation, which share all of a layout."""
    found = describe_alike(pair, k_last, (boxes, boxes))
    if found[0][0][1].batched == found[1][0][1].batched:
        return found
    copies = [x.contiguous() for x in pair]
    return [(*x[:2], (x[2], copies)) for x in describe_alike(copies, k_last, (boxes, boxes))]


def describe_output(out: Tensor, box: Ints = (CELL_ROWS,)) -> tuple[Any, Tensor]:
    """The descriptor, and what it describes: `out`, or a stand-in to copy there afterwards.

    `box` has the lines that are stored at once, and may have their bytes too.
    """
    if (found := _output(_matrix(out), box, True)) is not None:
        return found, out
    target = padded_like(out)
    return describe_target(target, box), target


def describe_ragged(tensor: Tensor, box: Ints) -> Any:
    """A ragged descriptor (csrc/gemm/cells.cuh) of a matrix, or None if TMA can't address it."""
    return _ragged(_matrix(tensor), box)


def describe_target(target: Tensor, box: Ints) -> Any:
    """A descriptor of a tensor that `describe_output` has returned."""
    return _output(_matrix(target), box, False)


def _matrix(tensor: Tensor) -> Matrix:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


@lru_cache(_KEPT_MAPS)
def _operand(matrix: Matrix, k_last: bool, boxes: Ints, only_transposed: bool = False) -> Any:
    (address, itemsize, _, _), (lines, whole_lines, edge_lines) = matrix, boxes
    # The tensor cores take 8-bit operands only with K contiguous.
    for transposed in (False, True)[only_transposed:itemsize]:
        if (found := _as_tma_sees(matrix, swapped=transposed == k_last)) is None:
            continue
        sizes, strides = found
        described = []
        for n in [lines] if transposed else filter(None, (whole_lines, edge_lines)):
            box = (PANEL_SIDE, line_bytes(lines, itemsize)) if transposed else (n, SWIZZLE_BYTES)
            encoded = tensor_map.encode(address, itemsize, sizes, strides, *box)
            described.append((encoded, Layout(transposed, sizes[2] > 1, n)))
        return described[0], described[-1] if edge_lines else None, None
    return None


@lru_cache(_KEPT_MAPS)
def _output(matrix: Matrix, box: Ints, callers: bool) -> Any:
    address, itemsize, shape, _ = matrix
    found = _as_tma_sees(matrix, swapped=False)
    # A row that ends inside a 16-byte unit may share that unit with the caller's other data.
    if found is None or (callers and shape[-1] * itemsize % ALIGNMENT):
        return None
    sizes, strides = found
    return tensor_map.encode(address, itemsize, (*sizes, 1), (*strides, strides[1]), *box)


@lru_cache(_KEPT_MAPS)
def _ragged(matrix: Matrix, box: Ints) -> Any:
    if (found := _as_tma_sees(matrix, swapped=False)) is None:
        return None
    (address, itemsize, _, _), ((cols, rows, _), (pitch, _)) = matrix, found
    sizes = (cols, _RAGGED_WINDOW, rows + 1, _RAGGED_WINDOW + 1)
    back = -pitch % (2**64 // _RAGGED_WINDOW)
    lines, width = (*box, SWIZZLE_BYTES)[:2]
    strides = pitch, pitch, back
    return tensor_map.encode(address, itemsize, sizes, strides, lines, width, spanned=rows * pitch)


def _as_tma_sees(matrix: Matrix, swapped: bool) -> tuple[Ints, Ints] | None:
    """The sizes from the inside out and the outer strides in bytes, if TMA can address it."""
    address, size, shape, strides = matrix
    inner, outer = (-2, -1) if swapped else (-1, -2)
    cols, rows, batches = shape[inner], shape[outer], shape[0] if any(strides[:-2]) else 1
    row_bytes = strides[outer] * size if rows > 1 else round_up(cols * size, ALIGNMENT)
    batch_bytes = strides[0] * size if batches > 1 else row_bytes
    if not rows * cols or (cols > 1 and strides[inner] != 1) or row_bytes < cols * size:
        return None
    if (address | row_bytes | batch_bytes) % ALIGNMENT:
        return None
    return (cols, rows, batches), (row_bytes, batch_bytes)
