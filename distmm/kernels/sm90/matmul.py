"""`matmul` on Hopper."""

import threading
from ctypes import c_uint64
from typing import Any

import torch

from distmm.group.devices import current_stream
from distmm.jit import driver, tensor_map
from distmm.jit.build import Build, Struct
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES, BandOrder
from distmm.kernels.slots import CELL_ROWS
from distmm.kernels.sm90 import gemm, tiles
from distmm.registry import register_builtin

Tensor = torch.Tensor


class LocalStoreParams(Struct):
    cpp = "LocalStoreParams"
    _fields_ = (("bias", c_uint64),)


def matmul_build(dtype: torch.dtype, out: torch.dtype, tile: tiles.Tile) -> Build:
    return gemm.gemm_build(
        name="distmm_matmul",
        dtype=dtype,
        tile=tile,
        header="writers/local_store.cuh",
        writer=f"LocalStore<{CPP_TYPES[out]}>",
        peers=1,
        order=BandOrder,
        params=LocalStoreParams,
    )


@register_builtin("matmul", type="gpu", api="cuda", arch="sm_90a")
class HopperMatmul:
    declines = staticmethod(gemm.declines)

    def __init__(self, call: MatmulCall) -> None:
        self._call = call
        self._gpu = driver.gpu(call.device.index)
        self._params = LocalStoreParams()
        self._gemms: dict[int, gemm.Gemm] = {}  # by the stream's number of SMs
        self._out_maps: dict[tuple[int, tuple[int, ...]], Any] = {}
        self._lock = threading.Lock()  # the parameters are edited in place

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        gpu = self._gpu
        stream = current_stream(gpu.index)
        with self._lock, gpu.current():
            sms = gpu.sms_of(stream)
            kernel = self._gemms.get(sms) or self._prepare(sms)
            target = out
            out_map = self._describe(out)
            if out_map is None:
                target = gemm.padded_like(out)
                out_map = self._encode(target)
            _copies = kernel.load_from(a, b)
            kernel.c_tma_ops.maps[0] = out_map
            self._params.bias = 0 if bias is None else bias.data_ptr()
            kernel.launch(kernel.blocks, stream)
        if target is not out:
            out.copy_(target)

    def _prepare(self, sms: int) -> gemm.Gemm:
        call = self._call
        tile = tiles.choose(*call.shape, call.out_dtype.itemsize, sms, False)
        build = matmul_build(call.dtype, call.out_dtype, tile)
        order = BandOrder(tile.band(sms))
        self._gemms[sms] = gemm.Gemm(self._gpu, call, tile, sms, build, order, self._params)
        return self._gemms[sms]

    def _describe(self, out: Tensor) -> Any:
        """The descriptor of `out`, or None if TMA can't write it."""
        key = (out.data_ptr(), out.stride())
        found = self._out_maps.get(key)
        # A row that ends inside a 16-byte unit may share that unit with the caller's other data.
        whole_units = self._call.n * out.itemsize % tensor_map.ALIGNMENT == 0
        if found is None and whole_units and gemm.tma_strides(out):
            if len(self._out_maps) >= gemm.KEPT_MAPS:
                self._out_maps.clear()
            found = self._out_maps[key] = self._encode(out)
        return found

    def _encode(self, out: Tensor) -> Any:
        strides = gemm.tma_strides(out)
        assert strides is not None
        sizes = (*reversed(self._call.shape), 1)
        return tensor_map.encode(
            out.data_ptr(), out.itemsize, sizes, (*strides, strides[1]), CELL_ROWS
        )
