"""The host's side of csrc/comm/norm_kernel.cuh, which follows a reduction in packets."""

from functools import cache

import torch
from torch import Tensor

from distmm.comm.device_link import DeviceLink
from distmm.jit import driver
from distmm.jit.build import Build, Struct, fields
from distmm.jit.launch import Launch
from distmm.kernels.call import FP8, ReduceScatterCall, accumulator, dtype_name, outer
from distmm.kernels.exchange import CPP_TYPES, TensorSink
from distmm.kernels.norm import Norm, normed_shape
from distmm.kernels.slots import VECTOR_BYTES
from distmm.kernels.spec import Kernel, KernelSpec
from distmm.kernels.tensors import padded_like
from distmm.splits import ceil_div

_THREADS = 256


class NormOfSum(Struct):
    _fields_ = fields(("norm", Norm), ("sum sink", TensorSink))


@cache
def norm_build(dtypes: tuple[torch.dtype, ...], kind: str, quantizes: bool) -> Build:
    """For the dtypes of the operands, the wire and the result."""
    operands, wire, out = dtypes
    types = accumulator(operands), out, FP8 if quantizes else out
    arguments = *map(CPP_TYPES.get, types), VECTOR_BYTES // wire.itemsize, int(kind == "layer")
    return Build(
        name="distmm_norm",
        label=f"norm_{kind}-{dtype_name(out)}",
        includes=("comm/norm_kernel.cuh",),
        prelude=f"static_assert(kNormThreads == {_THREADS});",
        entry=f"norm_kernel<{', '.join(map(str, arguments))}>",
        parameters=(NormOfSum,),
        threads="kNormThreads",
        shared_bytes="sizeof(TeamScratch)",
        early=True,
    )


class NormAfterSum(Kernel):
    """A `NormBinding` aims its `job.norm`."""

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        assert call.norm is not None
        dtypes = call.dtype, call.wire_dtype, call.out_dtype
        return KernelSpec(cls, call, norm_build(dtypes, call.norm.kind, call.norm.quantize))

    def _bind(self, spec: KernelSpec) -> None:
        assert spec.build is not None
        self.job, shape = NormOfSum(), normed_shape(self._call)
        self.job.sink.extent, self._rows = shape, shape[0] * shape[1]
        self._launch = Launch(driver.gpu(self._call.device.index), spec.build, self.job)
        self._aim: object = None

    def aim(self, h: Tensor) -> Tensor:
        """Returns what takes the sum: `h`, unless that has the residual. Hold it until `queue`."""
        total, job = h, self.job
        if job.norm.residual == h.data_ptr():
            total = padded_like(h, VECTOR_BYTES * h.itemsize)
        if (aim := (total.data_ptr(), h.data_ptr(), h.stride())) != self._aim:
            self._aim = aim
            for sink, tensor in ((job.sum, total), (job.sink, h)):
                sink.data = tensor.data_ptr()
                sink.batch_stride, sink.row_stride = outer(tensor.stride())
        return total

    def queue(self, link: DeviceLink, stream: int) -> None:
        if self._rows * self._call.n:
            link.launch(self._launch, ceil_div(self._rows * self.job.norm.team, _THREADS), stream)
