"""The kernels for any CUDA GPU and any dtype: cuBLAS through torch, then the peers' slots."""

from ctypes import c_int64, c_uint64

import torch

from distmm.group.devices import current_stream
from distmm.jit.build import Build, Struct
from distmm.jit.launch import Launch
from distmm.kernels.arithmetic import accumulator, multiply
from distmm.kernels.call import ReduceScatterCall
from distmm.kernels.collective import LinkKernel
from distmm.kernels.cpu import TorchMatmul
from distmm.kernels.exchange import CPP_TYPES, Coord, Exchange, ExchangeBinding
from distmm.kernels.slots import VECTOR_BYTES
from distmm.registry import register_builtin
from distmm.splits import round_up

Tensor = torch.Tensor


class Partial(Struct):
    cpp = "Partial"
    _fields_ = (("data", c_uint64), ("row_bytes", c_int64), ("extent", Coord))


def scatter_build(wire: torch.dtype, total: torch.dtype, out: torch.dtype, ranks: int) -> Build:
    types = ", ".join(CPP_TYPES[dtype.to_real()] for dtype in (wire, total, out))
    return Build(
        name="distmm_scatter",
        includes=("comm/scatter_kernel.cuh",),
        entry=f"scatter_kernel<{types}, {ranks}>",
        parameters=(Partial, Exchange),
        threads="384",
        shared_bytes="sizeof(BlockState)",
    )


@register_builtin("matmul", type="gpu", api="cuda")
class PortableMatmul(TorchMatmul):
    pass


@register_builtin("matmul_reduce_scatter", type="gpu", api="cuda")
class PortableReduceScatter(LinkKernel):
    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call
        self._binding = binding = ExchangeBinding(call, Exchange())
        row_bytes = round_up(call.n * call.wire_dtype.itemsize, VECTOR_BYTES)
        self._padded = (call.batch, call.m, row_bytes // call.wire_dtype.itemsize)
        self._partial = Partial(0, row_bytes, Coord(*binding.shape))
        build = scatter_build(
            call.wire_dtype, accumulator(call.dtype), call.out_dtype, call.group.size
        )
        self._launch = Launch(binding.link.gpu, build, self._partial, binding.exchange)

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        call, binding, link = self._call, self._binding, self._binding.link
        binding.reserve()
        partial = a.new_empty(self._padded, dtype=call.wire_dtype)[..., : call.n]
        multiply(call, a, b, None, partial if a.ndim == 3 else partial[0])
        self._partial.data = partial.data_ptr()
        binding.aim(bias, out)
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            link.launch(self._launch, link.sms(stream), stream)
