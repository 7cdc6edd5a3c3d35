"""`grouped_matmul` and its weights' gradient: the local store under the grouped scheduler."""

from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64, c_uint64
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distmm.jit.build import Build, Struct, fields
from distmm.jit.tensor_map import ALIGNMENT
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture, Traits, with_traits
from distmm.kernels.call import MatmulCall, WriterCode, changed, default_out_dtype, dtype_name
from distmm.kernels.exchange import BandOrder
from distmm.kernels.local_writer import StoreBinding, built_in
from distmm.kernels.spec import KernelSpec
from distmm.kernels.store import FusedMatmul, matmul_build
from distmm.kernels.tensors import PANEL_SIDE, Layout, describe_ragged, padded_like, row_major
from distmm.kernels.tile import Tile
from distmm.kernels.user_writer import user_writer
from distmm.splits import ceil_div, round_up

# From so many bytes of K on, a tile lasts long enough to hide the draw of the next.
_DRAWN_BYTES = 3072


class Offsets(Struct):
    _fields_ = fields(("data", c_uint64), ("stride_bytes", c_int64), ("experts rows wide", c_int))

    @classmethod
    def of(cls, offsets: Tensor, rows: int) -> "Offsets":
        size = offsets.itemsize
        return cls(offsets.data_ptr(), offsets.stride(0) * size, len(offsets), rows, size == 8)


class ZeroedTail(Struct):
    _fields_ = (("data", c_uint64), ("pitch_bytes", c_int64), ("row_bytes", c_int))


class GroupedOrder(Struct):
    config = "gemm/grouped_scheduler.cuh", "GroupedConfig"
    _fields_ = (
        ("offsets", Offsets),
        ("bands", BandOrder),
        ("draws", c_int),
        ("tails", ZeroedTail * 3),
    )


def _order(bands: BandOrder, k: int, call: MatmulCall) -> GroupedOrder:
    return GroupedOrder(bands=bands, draws=k * call.dtype.itemsize >= _DRAWN_BYTES)


class RaggedLoader(Struct):
    _fields_ = (("tensors", gemm.TensorLoader),)


class FusedGrouped(FusedMatmul):
    _order = GroupedOrder
    ranks = 1

    @classmethod
    def specify(cls, call: MatmulCall) -> KernelSpec:
        writer = call.writer and user_writer(call.writer, call.out_dtype, cls.architecture.arch)
        if writer and writer.needs_sync:
            raise writer.error("sets needs_sync, but grouped_matmul has no barrier hooks")
        return super().specify(call)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        arch, out = with_traits(cls.architecture, Traits(ragged=True)), default_out_dtype(dtype)
        for tile in arch.tiles(dtype, operation):
            yield matmul_build(arch, dtype, out, tile, None, GroupedOrder)
            if dtype.itemsize == 2:
                yield outer_build(cls.architecture, dtype, out, tile)

    @classmethod
    def writer_builds(cls, code: WriterCode, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        arch = with_traits(cls.architecture, Traits(ragged=True))
        writer = user_writer(code, default_out_dtype(dtype), arch.arch)
        for tile in writer.among(() if writer.needs_sync else cls._tiles_for_writers(dtype)):
            yield writer.build(arch, dtype, tile, GroupedOrder)

    @classmethod
    def _tiles_for_writers(cls, dtype: torch.dtype) -> Sequence[Tile]:
        grouped = cls.architecture.tiles(dtype, "grouped_matmul")
        return [tile for tile in super()._tiles_for_writers(dtype) if tile in grouped]

    def _new_gemm(self, spec: KernelSpec, bands: BandOrder, params: Struct) -> gemm.Gemm:
        call, tile = self._call, spec.tile
        assert tile is not None
        # Each expert may end with a tile that is mostly empty.
        down = min(call.m, call.m // tile.rows + call.experts)
        batched = spec._replace(call=changed(call, batch=call.experts))
        units = down * ceil_div(call.n, tile.cols)
        kernel = gemm.Gemm(self._gpu, batched, _order(bands, call.k, call), params, units)
        kernel.problem.streams_weights = call.m <= call.experts * self.ranks * tile.rows // 2
        return kernel

    def _aim(
        self, kernel: gemm.Gemm, store: StoreBinding, a: Tensor, b: Any, **named: Any
    ) -> object:
        order = kernel.order
        order.offsets = Offsets.of(named.pop("offsets"), self._call.m)
        for i, (*place, nbytes) in enumerate(() if self._call.accumulate else store.targets):
            order.tails[i] = ZeroedTail(*place, round_up(nbytes, ALIGNMENT))
        # A tile starts at any row, but TMA starts only on 16 bytes of the contiguous dimension.
        a = row_major(a)
        return a, super()._aim(kernel, store, a, b, **named)


@cache
def outer_build(arch: Architecture, dtype: torch.dtype, out: torch.dtype, tile: Tile) -> Build:
    return gemm.gemm_build(
        (arch, dtype, tile),
        built_in(out, False)[:3],
        order=GroupedOrder,
        loader=RaggedLoader,
        name="distmm_grouped_outer",
        label=f"grouped_outer-{dtype_name(dtype)}-{tile.name}",
    )


class FusedOuter(FusedMatmul):
    @classmethod
    def specify(cls, call: Any) -> KernelSpec:
        # The tile is chosen for an expert's share of the rows.
        spec = super().specify(changed(call, k=ceil_div(call.k, call.batch)))
        build = outer_build(cls.architecture, call.dtype, call.out_dtype, spec.tile)
        return spec._replace(call=call, build=build)

    def _new_gemm(self, spec: KernelSpec, bands: BandOrder, params: Struct) -> gemm.Gemm:
        call = self._call
        kernel = gemm.Gemm(self._gpu, spec, _order(bands, call.k // call.batch, call), params)
        tensors, tile = kernel.described.tensors, spec.tile
        assert tile is not None
        tensors.a, tensors.b = Layout(True, True, tile.rows), Layout(True, True, tile.cols)
        tensors.edge_row = tensors.edge_col = -1
        return kernel

    def _aim(
        self, kernel: gemm.Gemm, store: StoreBinding, a: Tensor, b: Any, **named: Any
    ) -> object:
        kernel.order.offsets = Offsets.of(named["offsets"], self._call.k)
        tensors = kernel.described.tensors
        (tensors.a_map, a), (tensors.b_map, b) = map(by_rows, (a, b))
        return a, b


def by_rows(matrix: Tensor) -> tuple[Any, Tensor]:
    """Its descriptor, and what that describes: the matrix or a copy."""
    if (found := describe_ragged(matrix, (PANEL_SIDE,))) is None:
        matrix = padded_like(matrix).copy_(matrix)
        found = describe_ragged(matrix, (PANEL_SIDE,))
    return found, matrix
