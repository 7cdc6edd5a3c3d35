"""The grouped kernels whose rows follow routes: from the tokens, or back to their slots."""

from ctypes import c_uint64
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distmm.jit.build import Build, Struct, fields
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture, with_traits
from distmm.kernels.call import MatmulCall, changed, dtype_name
from distmm.kernels.exchange import CPP_TYPES, BandOrder
from distmm.kernels.experts.routing import Pull, Routed, TokenPart
from distmm.kernels.grouped import (
    FusedGrouped,
    FusedOuter,
    GroupedOrder,
    Offsets,
    RaggedLoader,
    by_rows,
)
from distmm.kernels.local_writer import (
    LocalStoreParams,
    LocalWriter,
    StandIns,
    StoreBinding,
    built_in,
)
from distmm.kernels.scatter import PACE, SLACK_CYCLES, Pace
from distmm.kernels.spec import KernelSpec
from distmm.kernels.tensors import Layout
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

_HEADER = "experts/token_loader.cuh"


class SlotStoreParams(Struct):
    _fields_ = (("linear", LocalStoreParams), ("routes", c_uint64), ("pace", Pace))


def _gathering(arch: Architecture) -> Architecture:
    return with_traits(arch, arch.traits._replace(gathered=True))


@cache
def _token_loader(dtype: torch.dtype, rows: int, weights: type[Struct]) -> type[Struct]:
    members = fields(
        ("described", weights), ("layout", Layout), ("tokens", TokenPart), ("pull", Pull)
    )
    return gemm.with_maps(f"TokenLoader<{CPP_TYPES[dtype]}, {rows}, {weights.cpp}>", members)


@cache
def from_tokens_build(
    arch: Architecture, dtype: torch.dtype, tile: Tile, store: LocalWriter
) -> Build:
    weights = gemm.gated_loader(tile) if store.gated else gemm.TensorLoader
    return gemm.gemm_build(
        (_gathering(arch), dtype, tile),
        store[:3],
        order=GroupedOrder,
        loader=_token_loader(dtype, tile.rows, weights),
        loader_header=_HEADER,
        name="distmm_from_tokens",
        label=f"moe_in{'_gated' * store.gated}-{dtype_name(dtype)}-{tile.name}",
    )


@cache
def to_slots_build(arch: Architecture, dtype: torch.dtype, out: torch.dtype, tile: Tile) -> Build:
    return gemm.gemm_build(
        (arch, dtype, tile),
        ("writers/slot_store.cuh", f"SlotStore<{CPP_TYPES[out]}>", SlotStoreParams),
        order=GroupedOrder,
        name="distmm_to_slots",
        label=f"moe_out-{dtype_name(dtype)}-{tile.name}",
    )


@cache
def _outer_build(arch: Architecture, dtype: torch.dtype, tile: Tile, first: bool) -> Build:
    members = fields(("described", RaggedLoader), ("tokens", TokenPart))
    return gemm.gemm_build(
        (_gathering(arch), dtype, tile),
        built_in(dtype, False)[:3],
        order=GroupedOrder,
        loader=gemm.with_maps(f"TokenOuterLoader<{str(first).lower()}>", members),
        loader_header=_HEADER,
        name="distmm_outer_of_tokens",
        label=f"moe_outer_{'ba'[first]}-{dtype_name(dtype)}-{tile.name}",
    )


class _OnRoutes:
    """A call has room for the worst routing, but its tile is chosen for an even one."""

    ranks = 1

    @classmethod
    @cache
    def on(cls, architecture: Architecture, ranks: int, tile: Tile | None) -> Any:
        members = {"architecture": architecture, "ranks": ranks, "forced_tile": tile}
        return type(cls.__name__, (cls,), members)


class FromTokens(_OnRoutes, FusedGrouped):
    """Takes a `Routed` for `a`."""

    @classmethod
    def specify(cls, call: MatmulCall) -> KernelSpec:
        spec = super().specify(changed(call, m=call.m // cls.ranks))
        assert spec.tile is not None
        arch, store = cls.architecture.for_call(call), LocalWriter.of(call, spec.tile)
        return spec._replace(call=call, build=from_tokens_build(arch, call.dtype, spec.tile, store))

    def _new_gemm(self, spec: KernelSpec, bands: BandOrder, params: Struct) -> gemm.Gemm:
        """Pulls keep two waves and a band of tiles ahead of the matmul, at its greatest speed."""
        kernel, tile = super()._new_gemm(spec, bands, params), spec.tile
        assert tile is not None
        wave_rows = ceil_div(spec.sms * tile.rows, ceil_div(self._call.n, tile.cols))
        kernel.loader.pull.lead = 2 * wave_rows + bands.band * tile.rows
        cycles = PACE * self.architecture.least_cycles(self._call, tile)
        kernel.loader.pull.pace = min(int(cycles / wave_rows), 2**26)
        return kernel

    def _aim(self, kernel: gemm.Gemm, store: StoreBinding, a: Any, b: Any, **named: Any) -> object:
        kernel.order.offsets = Offsets.of(a.offsets, self._call.m)
        loader = kernel.loader
        loader.tokens, loader.pull.drawn, loader.pull.bytes = a.part, a.pull.drawn, a.pull.bytes
        if named:
            kernel.scale_weight_by(**named)
        return kernel.load_from(None, b)


class _Slots:
    """As a `StoreBinding`, with a `Routed` for `out`."""

    targets = ()

    def __init__(self, params: Any) -> None:
        self._params = params

    def aim(self, bias: Tensor | None, out: Routed, *_: Any) -> StandIns:
        self._params.linear.bias = 0 if bias is None else bias.data_ptr()
        self._params.routes = out.part.routes.rows
        return []


class ToSlots(_OnRoutes, FusedGrouped):
    @classmethod
    def specify(cls, call: MatmulCall) -> KernelSpec:
        spec = super().specify(changed(call, m=call.m // cls.ranks))
        build = to_slots_build(
            cls.architecture.for_call(call), call.dtype, call.out_dtype, spec.tile
        )
        return spec._replace(call=call, build=build)

    def _new_store(self, tile: Tile, kernel: gemm.Gemm, params: Any) -> Any:
        if self.ranks > 1:
            span = int(PACE * self.architecture.least_cycles(self._call, tile))
            params.pace = Pace(min(span, 2**26), SLACK_CYCLES)
        return _Slots(params)


class OuterOfRoutes(_OnRoutes, FusedOuter):
    @classmethod
    def specify(cls, call: Any) -> KernelSpec:
        return super().specify(changed(call, k=call.k // cls.ranks))._replace(call=call)


class OuterOfTokens(OuterOfRoutes):
    """Takes a `Routed` for `b`."""

    _first = False

    @classmethod
    def specify(cls, call: Any) -> KernelSpec:
        spec = super().specify(call)
        return spec._replace(
            build=_outer_build(cls.architecture, call.dtype, spec.tile, cls._first)
        )

    def _aim(self, kernel: gemm.Gemm, store: StoreBinding, a: Any, b: Any, **named: Any) -> object:
        (routed, other), tensors = (a, b) if self._first else (b, a), kernel.described.tensors
        kernel.order.offsets = Offsets.of(routed.offsets, self._call.k)
        tensors.a_map, other = by_rows(other)
        tensors.b_map, kernel.loader.tokens = tensors.a_map, routed.part
        return other


class TokensFirstOuter(OuterOfTokens):
    """Takes it for `a`."""

    _first = True
