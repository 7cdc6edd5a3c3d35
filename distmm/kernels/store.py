"""`matmul`: the kernel with the local store."""

import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.jit import driver
from distmm.jit.build import Build, Struct
from distmm.jit.streams import current_stream
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall, WriterCode, default_out_dtype, dtype_name
from distmm.kernels.exchange import BandOrder
from distmm.kernels.local_writer import LocalWriter, StoreBinding, built_in
from distmm.kernels.queues import queue_pool
from distmm.kernels.spec import Kernel, KernelSpec
from distmm.kernels.tile import Tile
from distmm.kernels.user_writer import no_tile_for, user_writer

SHORT_K = 2048
_FEW_DOWN = 8


@cache
def matmul_build(
    arch: Architecture,
    dtype: torch.dtype,
    out: torch.dtype,
    tile: Tile,
    writer: LocalWriter | None = None,
    order: type[Struct] = BandOrder,
) -> Build:
    writer = writer or built_in(out, bool(tile.down))
    return gemm.gemm_build(
        (arch, dtype, tile),
        writer[:3],
        writer.maps,
        order,
        loader=gemm.gated_loader(tile) if writer.gated else gemm.TensorLoader,
        name="distmm_matmul",
        label=f"{'grouped' if arch.traits.ragged else 'matmul'}-{dtype_name(dtype)}-{tile.name}",
    )


def _band(call: MatmulCall, tile: Tile, sms: int) -> int:
    if 0 < tile.down <= _FEW_DOWN:  # then each weight is read in just one wave
        return tile.down
    # With a short K the result is most of the traffic, and memory takes long rows of it faster.
    return max(1, tile.band(sms) // (2 if call.k <= SHORT_K else 1))


class FusedMatmul(Kernel):
    architecture: ClassVar[Architecture]
    takes_writer = True
    _order: ClassVar[type[Struct]] = BandOrder

    @classmethod
    def declines(cls, call: MatmulCall) -> str | None:
        arch = cls.architecture
        if (reason := arch.declines(call)) or not call.writer:
            return reason
        return no_tile_for(call, cls._tiles_for_writers(call.dtype))

    @classmethod
    def specify(cls, call: MatmulCall) -> KernelSpec:
        """For the SMs of the current stream."""
        arch, gpu = cls.architecture.for_call(call), driver.gpu(call.device.index)
        sms = gpu.sms_of(current_stream(gpu.index))
        tile = cls.forced_tile or arch.choose(call, call.out_dtype, sms)
        if call.writer:
            writer = user_writer(call.writer, call.out_dtype, arch.arch)
            tile = writer.fitted(tile, cls._tiles_for_writers(call.dtype))
            build = writer.build(arch, call.dtype, tile, cls._order)
        else:
            store = LocalWriter.of(call, tile)
            build = matmul_build(arch, call.dtype, call.out_dtype, tile.compiled, store, cls._order)
        return KernelSpec(cls, call, build, tile=tile, sms=sms)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        for tile in cls.architecture.tiles(dtype, operation):
            yield matmul_build(cls.architecture, dtype, default_out_dtype(dtype), tile)

    @classmethod
    def writer_builds(cls, code: WriterCode, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        arch = cls.architecture
        writer = user_writer(code, default_out_dtype(dtype), arch.arch)
        for tile in writer.among(arch.tiles(dtype, "writer")):
            yield writer.build(arch, dtype, tile)

    @classmethod
    def _tiles_for_writers(cls, dtype: torch.dtype) -> Sequence[Tile]:
        return cls.architecture.tiles(dtype, "writer")

    def _bind(self, spec: KernelSpec) -> None:
        call, arch = self._call, self.architecture.arch
        self._gpu = driver.gpu(call.device.index)
        self._writer = call.writer and user_writer(call.writer, call.out_dtype, arch)
        self._lock = threading.Lock()  # the parameters are edited in place
        # By stream, since streams may differ in their SMs, and by whether the tile is `uncut`.
        self._gemms: dict[tuple[int, bool], tuple[gemm.Gemm, StoreBinding]] = {}
        self._add(False, spec)
        self._queues = queue_pool(self._gpu)  # made with the first kernel, so never in a capture

    def __call__(
        self,
        a: Tensor,
        b: Any,
        bias: Any,
        out: Tensor,
        params: Any = None,
        kept: Tensor | None = None,
        **named: Any,
    ) -> None:
        gpu = self._gpu
        stream = current_stream(gpu.index)
        with self._lock, gpu.current():
            kernel, store = self._gemms.get((stream, False)) or self._add(False)
            if kernel.has_uncut and b.stride(-1) == 1:
                kernel, store = self._gemms.get((stream, True)) or self._add(True)
            stand_ins = store.aim(bias, out, kept, params)
            _copies = self._aim(kernel, store, a, b, **named)
            # A writer with barrier hooks keeps to fixed shares of the tiles.
            if kernel.turns > kernel.blocks and not (self._writer and self._writer.needs_sync):
                kernel.problem.queues = self._queues.address_for(stream)
            kernel.launch.queue(kernel.blocks, stream)
        for tensor, target in stand_ins:
            tensor.copy_(target)

    def _aim(
        self, kernel: gemm.Gemm, store: StoreBinding, a: Tensor, b: Any, **scales: Any
    ) -> object:
        """Hold the result until the launch is queued."""
        if scales:
            kernel.scale_by(**scales)
        return kernel.load_from(a, b)

    def _add(self, uncut: bool, spec: KernelSpec | None = None) -> tuple[gemm.Gemm, StoreBinding]:
        call, spec = self._call, spec or self.specify(self._call)
        assert spec.tile is not None and spec.build is not None
        tile = (uncut and spec.tile.uncut) or spec.tile
        params = spec.build.parameters[-1]()
        bands = BandOrder(_band(call, tile, spec.sms))
        kernel = self._new_gemm(spec._replace(tile=tile), bands, params)
        store = self._new_store(tile, kernel, params)
        self._gemms[current_stream(self._gpu.index), uncut] = kernel, store
        return kernel, store

    def _new_store(self, tile: Tile, kernel: gemm.Gemm, params: Any) -> StoreBinding:
        return StoreBinding(self._call, tile, kernel.c_tma_ops.maps, params, self._writer)

    def _new_gemm(self, spec: KernelSpec, bands: BandOrder, params: Struct) -> gemm.Gemm:
        return gemm.Gemm(self._gpu, spec, bands, params)
