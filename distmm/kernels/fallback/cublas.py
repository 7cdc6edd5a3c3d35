"""The kernels for any CUDA GPU and any dtype: cuBLAS through torch, then the peers' slots."""

from collections.abc import Iterable
from ctypes import c_int64, c_uint64
from functools import cache

import torch
from torch import Tensor

from distmm.jit.build import Build, Struct
from distmm.jit.launch import Launch
from distmm.jit.streams import current_stream
from distmm.kernels.call import Bias, ReduceScatterCall
from distmm.kernels.exchange import (
    Coord,
    Exchange,
    ExchangeBinding,
    ExchangeKernel,
    Protocol,
    fits_packets,
)
from distmm.kernels.fallback.arithmetic import multiply
from distmm.kernels.fallback.cpu import TorchMatmul
from distmm.kernels.slots import VECTOR_BYTES
from distmm.kernels.spec import KernelSpec
from distmm.registry import register_builtin
from distmm.splits import round_up


class Partial(Struct):
    _fields_ = (("data", c_uint64), ("row_bytes", c_int64), ("extent", Coord))


@cache
def scatter_build(protocol: Protocol) -> Build:
    return Build(
        name="distmm_scatter",
        label=f"scatter{'_in_packets' * protocol.packets}{protocol.label}-{protocol.ranks}ranks",
        includes=("comm/scatter_kernel.cuh",),
        prelude=f"using Protocol = {protocol.cpp};",
        entry=f"scatter_kernel<Protocol, {str(protocol.packets).lower()}>",
        parameters=(Partial, Exchange),
        threads="384",
        shared_bytes="sizeof(Protocol::State)",
    )


@register_builtin("matmul", type="gpu", api="cuda")
class PortableMatmul(TorchMatmul):
    pass


@register_builtin("matmul_reduce_scatter", type="gpu", api="cuda")
class PortableReduceScatter(ExchangeKernel):
    takes_quantize = False  # older GPUs can't round to FP8
    _sends_packets = False

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        layout = cls._layout(call, cls._sends_packets)
        build = scatter_build(Protocol.of(call, layout))
        return KernelSpec(cls, call, build, layout.need, layout=layout)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterable[Build]:
        for protocol in Protocol.each(operation, dtype, ranks):
            for packets in {False, cls._sends_packets and fits_packets(protocol.dtypes[1])}:
                yield scatter_build(protocol._replace(packets=packets))

    def _bind(self, spec: KernelSpec) -> None:
        call = self._call
        self._binding = binding = ExchangeBinding(spec, Exchange())
        row_bytes = round_up(call.n * call.wire_dtype.itemsize, VECTOR_BYTES)
        self._padded = (call.batch, call.m, row_bytes // call.wire_dtype.itemsize)
        self._partial = Partial(0, row_bytes, Coord(*binding.shape))
        assert spec.build is not None
        self._scatter = Launch(binding.link.gpu, spec.build, self._partial, binding.exchange)

    def _launch(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
        call = self._call
        self._binding.reserve()
        partial = a.new_empty(self._padded, dtype=call.wire_dtype)[..., : call.n]
        multiply(call, a, b, None, partial if a.ndim == 3 else partial[0], **scales)
        self._reduce(partial, bias, out)

    def _reduce(self, partial: Tensor, bias: Bias, out: Tensor) -> None:
        binding, link = self._binding, self._binding.link
        self._partial.data = partial.data_ptr()
        binding.aim(bias, out)
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            link.launch(self._scatter, link.sms(stream), stream)


for _name in ("all_reduce", "reduce_scatter_norm", "all_reduce_norm"):
    _kernel = type(f"Portable{_name.title().replace('_', '')}", (PortableReduceScatter,), {})
    register_builtin(f"matmul_{_name}", type="gpu", api="cuda")(_kernel)
