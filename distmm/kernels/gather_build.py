"""The all-gather's kernel: its parameters, and the writer and the loader that it is built with."""

from ctypes import c_int, c_int64
from functools import cache

import torch

from distmm.jit.build import Build, Struct, fields
from distmm.jit.tensor_map import TensorMap
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import dtype_name
from distmm.kernels.chunks import Gather
from distmm.kernels.exchange import CPP_TYPES, BandOrder, TensorSink
from distmm.kernels.local_writer import LocalWriter, built_in
from distmm.kernels.tensors import Layout
from distmm.kernels.tile import Tile
from distmm.kernels.weights import MOST_EDGES, MOST_WEIGHTS, WeightList, list_store_params


class ArrivalOrder(Struct):
    _fields_ = (("bands", BandOrder), ("first_row", c_int))


@cache
def all_gather_build(
    arch: Architecture,
    dtype: torch.dtype,
    out: torch.dtype,
    ranks: int,
    tile: Tile,
    store: LocalWriter | None = None,
    scaled: bool = False,
) -> Build:
    """Without a `store` it takes a list of weights. If `scaled`, it sends block scales."""
    element, one = CPP_TYPES[out], built_in(out, bool(tile.down), narrows=False)
    listed = f"ListStore<{element}, {one.cpp}>", list_store_params(one.maps)
    store = store or LocalWriter("writers/list_store.cuh", *listed)
    writer = f"AllGatherStore<{element}, {store.cpp}, {ranks}, {str(scaled).lower()}>"
    label = "all_gather_writer" if store.inlined else "all_gather"
    return gemm.gemm_build(
        (arch, dtype, tile),
        ("writers/all_gather.cuh", writer, _params(store.params)),
        store.maps,
        ArrivalOrder,
        _loader(ranks, tile.cols // 2 * store.gated, bool(tile.down)),
        early=not store.inlined,
        inlined=store.inlined,
        name="distmm_all_gather",
        label=f"{label}-{dtype_name(dtype)}-{tile.name}-{ranks}ranks",
        defines=("DISTMM_LOADER_WAITS", *["DISTMM_WRITER_HAS_BARRIERS"] * bool(store.inlined)),
    )


@cache
def _params(store: type[Struct]) -> type[Struct]:
    members = fields(
        ("store", store),
        ("order", ArrivalOrder),
        ("problem", gemm.Problem),
        ("result", TensorSink),
        ("gather", Gather),
    )
    return gemm.with_maps("Chosen::Writer::Params", members)


@cache
def _loader(ranks: int, half: int, swapped: bool) -> type[Struct]:
    members = fields(
        ("a_maps", TensorMap * 2),
        ("gathered_maps", TensorMap * 2 * 2),
        ("b_maps", TensorMap * MOST_WEIGHTS),
        ("row_bytes", c_int64),
        ("own_first own_rows edge_row", c_int),
        ("edge_cols", c_int * MOST_EDGES),
        ("weights", WeightList),
        ("a", Layout * 2),
        ("b", Layout * MOST_WEIGHTS),
        ("own_scale", gemm.Scale),
        ("gathered_scales", gemm.Scale * 2),
        ("b_scales", gemm.Scale * MOST_WEIGHTS),
    )
    return gemm.with_maps(f"GatherLoader<{ranks}, {half}, {str(swapped).lower()}>", members)
