"""Points csrc/comm/row_norm.cuh at the caller's tensors, or at copies with aligned rows."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from distmm.kernels.call import AllReduceCall, ReduceScatterCall
from distmm.kernels.exchange import Norm
from distmm.kernels.slots import VECTOR_BYTES
from distmm.splits import round_up

Tensor = torch.Tensor

# Up to this many rows a rank, there are too few to keep every warp busy with one of its own.
BLOCK_ROWS = 128


class NormBinding:
    def __init__(self, call: ReduceScatterCall, norm: Norm) -> None:
        assert call.norm is not None
        self._norm = norm
        self._aim: object = None
        self._padded_n = round_up(call.n, VECTOR_BYTES // call.wire_dtype.itemsize)
        self._n, self._whole_vectors = call.n, call.n == self._padded_n
        norm.eps, norm.centred = call.norm.eps, call.norm.kind == "layer"
        batch, m, _ = (
            call.shape if isinstance(call, AllReduceCall) else call.shard_shape(call.group.rank)
        )
        # A block and a warp sum a row in different orders.
        norm.by_block = batch * m <= BLOCK_ROWS and not call.batch_invariant

    def run(
        self,
        launch: Callable[[Tensor], None],
        out: Tensor,
        normed: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        norm_bias: Tensor | None,
    ) -> None:
        """`launch(h)` queues the kernel."""
        tensors = out, normed, residual, weight, norm_bias
        aim = [x if x is None else (x.data_ptr(), x.stride()) for x in tensors], weight.dtype
        if aim == self._aim:
            return launch(out)
        norm, self._aim = self._norm, None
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
        launch(h)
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
