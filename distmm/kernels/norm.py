"""Points csrc/comm/row_norm.cuh at the caller's tensors, or at copies with aligned rows."""

import operator
from ctypes import c_double, c_int, c_int64, c_uint64
from typing import Any

from torch import Tensor

from distmm.jit.build import Struct, fields
from distmm.kernels.call import AllReduceCall, Bias, ReduceScatterCall
from distmm.kernels.slots import VECTOR_BYTES
from distmm.kernels.spec import Bound
from distmm.splits import round_up

# Up to this many rows a rank, there are too few to keep every warp busy with one of its own.
BLOCK_ROWS = 128
KEYWORDS = ("normed", "residual", "weight", "norm_bias")


class Norm(Struct):
    _fields_ = fields(
        ("residual", c_uint64),
        ("residual_strides", c_int64 * 2),
        ("normed", c_uint64),
        ("normed_strides", c_int64 * 2),
        ("weight bias", c_uint64),
        ("eps", c_double),
        ("centred wide_weights by_block", c_int),
    )


class NormBinding:
    def __init__(self, call: ReduceScatterCall, norm: Norm) -> None:
        assert call.norm is not None
        self._norm = norm
        self._aim: object = None
        self._padded_n = round_up(call.n, VECTOR_BYTES // call.wire_dtype.itemsize)
        self._n, self._whole_vectors = call.n, call.n == self._padded_n
        norm.eps, norm.centred = call.norm.eps, call.norm.kind == "layer"
        rows = call.shape if isinstance(call, AllReduceCall) else call.shard_shape(call.group.rank)
        # A block and a warp sum a row in different orders.
        norm.by_block = rows[0] * rows[1] <= BLOCK_ROWS and not call.batch_invariant

    def run(self, launch: Bound, a: Tensor, b: Tensor, bias: Bias, out: Tensor, named: Any) -> None:
        """Takes the norm's keywords out of `named`, and calls `launch` with the rest."""
        normed, residual, weight, shift = map(named.pop, KEYWORDS)
        aim = (
            (out.data_ptr(), out.stride(), normed.data_ptr(), normed.stride()),
            (weight.data_ptr(), weight.dtype, shift is not None and shift.data_ptr()),
            residual is not None and (residual.data_ptr(), residual.stride()),
        )
        if aim == self._aim:
            return launch(a, b, bias, out, **named)
        norm, self._aim, tensors = self._norm, None, (out, normed, residual, weight, shift)
        h, y = self._fitted(out), self._fitted(normed)
        fitted = h, y, *map(self._filled, tensors[2:])
        _, _, residual, weights, norm_bias = fitted
        norm.normed, norm.normed_strides[:] = y.data_ptr(), _strides(y)
        norm.residual = 0 if residual is None else residual.data_ptr()
        if residual is not None:
            norm.residual_strides[:] = _strides(residual)
        norm.weight, norm.wide_weights = weights.data_ptr(), weight.dtype != out.dtype
        norm.bias = 0 if norm_bias is None else norm_bias.data_ptr()
        if all(map(operator.is_, fitted, tensors)):
            self._aim = aim
        launch(a, b, bias, h, **named)
        for given, written in ((out, h), (normed, y)):
            if written is not given:
                given.copy_(written)

    def _fitted(self, tensor: Tensor) -> Tensor:
        """The tensor, or an uninitialised one like it, with aligned rows of whole vectors."""
        size = tensor.itemsize
        offsets = tensor.data_ptr() | self._n * size
        if self._whole_vectors and tensor.is_contiguous() and offsets % VECTOR_BYTES == 0:
            return tensor
        *strides, step = tensor.stride()
        for stride in strides:
            offsets |= stride * size
        if self._whole_vectors and step == 1 and offsets % VECTOR_BYTES == 0:
            return tensor
        return tensor.new_empty(*tensor.shape[:-1], self._padded_n)[..., : self._n]

    def _filled(self, tensor: Tensor | None) -> Any:
        fitted: Any = tensor if tensor is None else self._fitted(tensor)
        return tensor if fitted is tensor else fitted.copy_(tensor)


def _strides(rows: Tensor) -> tuple[int, int]:
    return rows.stride(0) if rows.ndim == 3 else 0, rows.stride(-2)
