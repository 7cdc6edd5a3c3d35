"""Points csrc/comm/norm.cuh at the caller's tensors, or at copies with aligned rows."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int, c_int64, c_uint64
from typing import Any

from torch import Tensor

from distmm.jit.build import Struct, fields
from distmm.kernels.call import AllReduceCall, Bias, ReduceScatterCall, outer
from distmm.kernels.slots import VECTOR_BYTES
from distmm.splits import round_up

# For up to so many rows a rank, the threads that take one together. Beyond that, it is a warp.
# The order of a row's sum depends on it, so it doesn't go by the GPU, in which ranks may differ.
TEAMS = {128: 256, 512: 128, 2048: 64}
KEYWORDS = ("normed", "residual", "weight", "norm_bias")


class Norm(Struct):
    _fields_ = fields(
        ("residual", c_uint64),
        ("residual_strides", c_int64 * 2),
        ("normed", c_uint64),
        ("normed_strides", c_int64 * 2),
        ("scales", c_uint64),
        ("scale_strides", c_int64 * 2),
        ("weight bias", c_uint64),
        ("eps", c_double),
        ("centred wide_weights team", c_int),
    )


def normed_shape(call: ReduceScatterCall) -> tuple[int, ...]:
    return call.shape if isinstance(call, AllReduceCall) else call.shard_shape(call.group.rank)


class NormBinding:
    def __init__(self, call: ReduceScatterCall, norm: Norm) -> None:
        assert call.norm is not None
        self._norm = norm
        self._aim: object = None
        self._vector = VECTOR_BYTES // call.wire_dtype.itemsize  # a thread's values of a row
        self._n, self._padded_n = call.n, round_up(call.n, self._vector)
        norm.eps, norm.centred = call.norm.eps, call.norm.kind == "layer"
        rows = normed_shape(call)
        teams = [team for most, team in TEAMS.items() if rows[0] * rows[1] <= most]
        norm.team = teams[0] if teams and not call.batch_invariant else 32

    def aim(self, h: Tensor, y: Tensor, residual: Bias, weight: Tensor, shift: Bias) -> bool:
        """Returns whether the kernel can take them all as they are."""
        added, skips = (0, (0, 1)) if residual is None else (residual.data_ptr(), residual.stride())
        biases = 0 if shift is None else shift.data_ptr()
        starts = h.data_ptr(), y.data_ptr(), added, weight.data_ptr(), biases
        aim = starts, h.stride(), y.stride(), skips, weight.dtype
        if aim == self._aim:
            return True
        norm, fits = self._norm, self._fit(h.itemsize, starts, *aim[1:4])
        fits = fits and (y.itemsize > 1 or math.gcd(*aim[2][:-1]) % self._vector == 0)
        _, norm.normed, norm.residual, norm.weight, norm.bias = starts
        norm.normed_strides[:], norm.residual_strides[:] = outer(aim[2]), outer(skips)
        norm.wide_weights, self._aim = weight.dtype != h.dtype, fits and aim
        return fits

    def aim_scales(self, scales: Tensor) -> None:
        self._norm.scales, self._norm.scale_strides[:] = scales.data_ptr(), outer(scales.stride())

    def through_copies(self, launch: Callable[[Tensor], None], *tensors: Any) -> None:
        """`tensors` are the arguments of `aim`, and `launch` takes what stands for `h`."""
        fitted: list[Any] = [x if x is None else self._fitted(x) for x in tensors]
        for given, copy in zip(tensors[2:], fitted[2:], strict=True):
            if copy is not given:
                copy.copy_(given)
        self.aim(*fitted)
        launch(fitted[0])
        for given, copy in zip(tensors[:2], fitted, strict=False):
            if copy is not given:
                given.copy_(copy)

    def _fit(self, size: int, starts: Sequence[int], *each: tuple[int, ...]) -> bool:
        """Whether tensors with those addresses and strides have aligned rows of whole vectors."""
        unit = self._n
        for strides in each:
            unit = math.gcd(unit, *strides[:-1]) if strides[-1] == 1 else 1
        return self._n == self._padded_n and math.gcd(unit * size, *starts) % VECTOR_BYTES == 0

    def _fitted(self, tensor: Tensor) -> Any:
        """The tensor if it fits, or else an uninitialised one like it."""
        strides = (1,) if tensor.is_contiguous() else tensor.stride()
        if self._fit(tensor.itemsize, [tensor.data_ptr()], strides):
            return tensor
        return tensor.new_empty(*tensor.shape[:-1], self._padded_n)[..., : self._n]
