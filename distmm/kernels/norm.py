"""Points csrc/comm/row_norm.cuh at the caller's tensors, or at copies with aligned rows."""

from collections.abc import Callable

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
        self._padded_n = round_up(call.n, VECTOR_BYTES // call.wire_dtype.itemsize)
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
        norm = self._norm
        h, y = self._fitted(out), self._fitted(normed)
        norm.normed, norm.normed_strides[:] = y.data_ptr(), _strides(y)
        norm.residual = norm.bias = 0
        if residual is not None:
            residual = self._filled(residual)
            norm.residual, norm.residual_strides[:] = residual.data_ptr(), _strides(residual)
        weight = self._filled(weight)
        norm.weight, norm.wide_weights = weight.data_ptr(), weight.dtype != out.dtype
        if norm_bias is not None:
            norm_bias = self._filled(norm_bias)
            norm.bias = norm_bias.data_ptr()
        launch(h)
        for given, written in ((out, h), (normed, y)):
            if written is not given:
                given.copy_(written)

    def _fitted(self, tensor: Tensor) -> Tensor:
        """The tensor, or an uninitialised one like it, with aligned rows of whole vectors."""
        *outer, n = tensor.shape
        *strides, step = tensor.stride()
        offsets = tensor.data_ptr() | n * tensor.itemsize
        for stride in strides:
            offsets |= stride * tensor.itemsize
        if (
            n == self._padded_n
            and step == 1
            and offsets % VECTOR_BYTES == 0
            and not tensor.is_neg()
        ):
            return tensor
        return tensor.new_empty(*outer, self._padded_n)[..., :n]

    def _filled(self, tensor: Tensor) -> Tensor:
        fitted = self._fitted(tensor)
        return tensor if fitted is tensor else fitted.copy_(tensor)


def _strides(rows: Tensor) -> tuple[int, int]:
    return rows.stride(0) if rows.ndim == 3 else 0, rows.stride(-2)


def pop_scales(named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes the scales out of a kernel's keywords, which leaves the norm's."""
    return {name: named.pop(name) for name in ("scale_a", "scale_b") if name in named}
