"""`matmul`: the kernel with the local store."""

import threading
from ctypes import c_uint64
from typing import Any, ClassVar

import torch

from distmm.comm.devices import current_stream
from distmm.jit import driver, survey
from distmm.jit.build import Build, Struct
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES, BandOrder
from distmm.kernels.fused import gemm
from distmm.kernels.fused.family import Architecture, Tile
from distmm.kernels.fused.relay import RelayBinding
from distmm.kernels.fused.tensors import Output
from distmm.kernels.fused.user_writer import user_writer

Tensor = torch.Tensor

SHORT_K = 2048


class LocalStoreParams(Struct):
    cpp = "LocalStoreParams"
    _fields_ = (("bias", c_uint64),)


def matmul_build(
    architecture: Architecture, dtype: torch.dtype, out: torch.dtype, tile: Tile
) -> Build:
    return gemm.gemm_build(
        name="distmm_matmul",
        architecture=architecture,
        dtype=dtype,
        tile=tile,
        header="writers/local_store.cuh",
        writer=f"LocalStore<{CPP_TYPES[out]}>",
        peers=1,
        order=BandOrder,
        params=LocalStoreParams,
    )


class FusedMatmul:
    architecture: ClassVar[Architecture]
    takes_fp8 = True
    takes_writer = True

    @classmethod
    def declines(cls, call: MatmulCall) -> str | None:
        return cls.architecture.declines(call)

    def __init__(self, call: MatmulCall) -> None:
        self._call = call
        self._gpu = driver.gpu(call.device.index)
        self._writer = call.writer and user_writer(
            call.writer, call.out_dtype, self.architecture.arch
        )
        self._params = self._writer.params_type() if self._writer else LocalStoreParams()
        # By the stream's number of SMs.
        self._gemms: dict[int, tuple[gemm.Gemm, RelayBinding | None]] = {}
        self._output = Output(call)
        self._lock = threading.Lock()  # the parameters are edited in place
        if survey.active():
            self._prepare(self._gpu.sms_of(current_stream(self._gpu.index)))

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        params: Any = None,
        **scales: Tensor,
    ) -> None:
        gpu = self._gpu
        stream = current_stream(gpu.index)
        with self._lock, gpu.current():
            sms = gpu.sms_of(stream)
            kernel, relay = self._gemms.get(sms) or self._prepare(sms)
            kernel.c_tma_ops.maps[0], target = self._output.describe(out)
            _copies = kernel.load_from(a, b)
            _heads = relay and relay.lend(a, stream)
            if scales:
                kernel.scale_by(**scales)
            if self._writer:
                self._writer.fill(self._params, bias, params)
            else:
                self._params.bias = 0 if bias is None else bias.data_ptr()
            kernel.launch(kernel.blocks, stream)
        if target is not out:
            out.copy_(target)

    def _prepare(self, sms: int) -> tuple[gemm.Gemm, RelayBinding | None]:
        call = self._call
        if self._writer:  # which may have hooks, and more shared memory than a split allows
            tile = self.architecture.choose(call, call.out_dtype, sms, False)
            build = self._writer.build(self.architecture, call.dtype, tile)
        else:
            tile = self.architecture.choose_local(call, sms)
            build = matmul_build(self.architecture, call.dtype, call.out_dtype, tile)
        # With a short K the result is most of the traffic, and memory takes long rows of it faster.
        order = BandOrder(max(1, tile.band(sms) // (2 if call.k <= SHORT_K else 1)))
        kernel = gemm.Gemm(self._gpu, call, tile, sms, build, order, self._params)
        relay = RelayBinding(call, tile, kernel.blocks, kernel.relay) if tile.head else None
        self._gemms[sms] = kernel, relay
        return self._gemms[sms]
