"""`matmul`: the kernel with the local store."""

import threading
from ctypes import c_uint64
from typing import ClassVar

import torch

from distmm.group.devices import current_stream
from distmm.jit import driver
from distmm.jit.build import Build, Struct
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES, BandOrder
from distmm.kernels.fused import gemm
from distmm.kernels.fused.family import Family, Tile
from distmm.kernels.fused.tensors import Output

Tensor = torch.Tensor


class LocalStoreParams(Struct):
    cpp = "LocalStoreParams"
    _fields_ = (("bias", c_uint64),)


def matmul_build(family: Family, dtype: torch.dtype, out: torch.dtype, tile: Tile) -> Build:
    return gemm.gemm_build(
        name="distmm_matmul",
        family=family,
        dtype=dtype,
        tile=tile,
        header="writers/local_store.cuh",
        writer=f"LocalStore<{CPP_TYPES[out]}>",
        peers=1,
        order=BandOrder,
        params=LocalStoreParams,
    )


class FusedMatmul:
    family: ClassVar[Family]
    takes_fp8 = True

    @classmethod
    def declines(cls, call: MatmulCall) -> str | None:
        return cls.family.declines(call)

    def __init__(self, call: MatmulCall) -> None:
        self._call = call
        self._gpu = driver.gpu(call.device.index)
        self._params = LocalStoreParams()
        self._gemms: dict[int, gemm.Gemm] = {}  # by the stream's number of SMs
        self._output = Output(call)
        self._lock = threading.Lock()  # the parameters are edited in place

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        gpu = self._gpu
        stream = current_stream(gpu.index)
        with self._lock, gpu.current():
            sms = gpu.sms_of(stream)
            kernel = self._gemms.get(sms) or self._prepare(sms)
            kernel.c_tma_ops.maps[0], target = self._output.describe(out)
            _copies = kernel.load_from(a, b)
            if scales:
                kernel.scale_by(**scales)
            self._params.bias = 0 if bias is None else bias.data_ptr()
            kernel.launch(kernel.blocks, stream)
        if target is not out:
            out.copy_(target)

    def _prepare(self, sms: int) -> gemm.Gemm:
        call = self._call
        tile = self.family.choose_local(call, sms)
        build = matmul_build(self.family, call.dtype, call.out_dtype, tile)
        order = BandOrder(tile.band(sms))
        self._gemms[sms] = gemm.Gemm(self._gpu, call, tile, sms, build, order, self._params)
        return self._gemms[sms]
