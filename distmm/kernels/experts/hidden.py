"""The host's side of csrc/experts/hidden.cuh."""

from ctypes import c_int, c_int64, c_uint64
from functools import cache

import torch
from torch import Tensor

from distmm.jit import driver
from distmm.jit.build import Build, Struct, fields
from distmm.jit.launch import Launch
from distmm.jit.streams import current_stream
from distmm.kernels.call import FP8, MoeCall, dtype_name
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.experts.routing import Routed, Routes
from distmm.kernels.local_writer import cpp_activation
from distmm.kernels.spec import Kernel, KernelSpec

_BLOCKS_AN_SM = 16


class HiddenRows(Struct):
    _fields_ = (("data", c_uint64), ("row_bytes", c_int64))

    @classmethod
    def of(cls, rows: Tensor) -> "HiddenRows":
        return cls(rows.data_ptr(), rows.stride(0) * rows.itemsize)


class HiddenQuantizing(Struct):
    _fields_ = (("routes", Routes), ("rows", HiddenRows), ("scales", c_uint64), ("cols", c_int))


class HiddenGradient(Struct):
    _fields_ = fields(
        ("routes", Routes),
        ("inputs arriving", HiddenRows),
        ("columns bias_out", c_uint64),
        ("inner hidden part_bytes", c_int),
    )


@cache
def hidden_build(dtype: torch.dtype, activation: str | None) -> Build:
    """With an activation it takes the gradient through that. Without one it quantises."""
    name = "hidden_gradient" if activation else "quantize_hidden"
    arguments = CPP_TYPES[dtype] + (f", {cpp_activation(activation)}" if activation else "")
    return Build(
        name=f"distmm_{name}",
        label=f"moe_{name}-{dtype_name(dtype)}",
        includes=("experts/hidden.cuh",),
        entry=f"{name}_kernel<{arguments}>",
        parameters=(HiddenGradient if activation else HiddenQuantizing,),
        threads="kHiddenWarps * kWarpSize",
        early=True,
    )


class _OnHiddenRows(Kernel):
    def _bind(self, spec: KernelSpec) -> None:
        assert spec.build is not None
        self._gpu, self._job = driver.gpu(self._call.device.index), spec.build.parameters[0]()
        self._launch = Launch(self._gpu, spec.build, self._job)

    def _queue(self) -> None:
        stream, picks = current_stream(self._gpu.index), self._call.m * self._call.top_k
        self._launch.queue(min(picks, self._gpu.sms_of(stream) * _BLOCKS_AN_SM), stream)


class QuantizeHidden(_OnHiddenRows):
    @classmethod
    def specify(cls, call: MoeCall) -> KernelSpec:
        return KernelSpec(cls, call, hidden_build(call.out_dtype, None))

    def __call__(self, routed: Routed, hidden: Tensor, scales: Tensor) -> Tensor:
        """Returns the FP8, which takes the first half of each row's memory."""
        cols = self._call.inner
        self._job.__init__(routed.part.routes, HiddenRows.of(hidden), scales.data_ptr(), cols)  # type: ignore[misc]
        self._queue()
        return hidden.view(FP8)[:, :cols]


class ThroughActivation(_OnHiddenRows):
    @classmethod
    def specify(cls, call: MoeCall) -> KernelSpec:
        return KernelSpec(cls, call, hidden_build(call.out_dtype, call.activation))

    def __call__(
        self, routed: Routed, inputs: Tensor, arriving: Tensor, *optional: Tensor | None
    ) -> None:
        """`optional` are the columns for the biases' gradients, and `bias_out`."""
        rows = map(HiddenRows.of, (inputs, arriving))
        addresses = (0 if x is None else x.data_ptr() for x in optional)
        sizes = self._call.inner, self._call.n, routed.part.bytes
        self._job.__init__(routed.part.routes, *rows, *addresses, *sizes)  # type: ignore[misc]
        self._queue()
