"""The host's side of csrc/gemm/kernel.cuh: its build, its operands and its grid."""

from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_uint8, c_uint32, c_uint64, sizeof
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from distmm.jit.build import Build, Struct, fields
from distmm.jit.driver import Gpu
from distmm.jit.launch import Launch
from distmm.jit.tensor_map import TensorMap
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import BandOrder
from distmm.kernels.spec import KernelSpec
from distmm.kernels.tensors import PANEL_SIDE, Layout, describe_operand, describe_pair
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.splits import ceil_div

_MAP_BYTES = sizeof(TensorMap)
# Of weights that a block prefetches: usually, and for a narrow tile with a long K. Its first loads
# queue behind those, which costs time unless the launch has started early.
_EARLY_BYTES = 32 << 10, 64 << 10


def with_maps(name: str, members: Sequence[tuple[str, Any]]) -> type[Struct]:
    """The mirror of a struct that is aligned like a descriptor."""
    size = sizeof(type(name, (Struct,), {"_fields_": members}))
    return type(
        name, (Struct,), {"_fields_": [*members, ("_padding", c_uint8 * (-size % _MAP_BYTES))]}
    )


class Scale(Struct):
    _fields_ = fields(
        ("data", c_uint64),
        ("batch_stride stride", c_int64),
        ("k_stride_bytes", c_uint32),
        ("lines", c_int),
    )

    @classmethod
    def of(cls, scale: Tensor, along: int, lines: int) -> "Scale":
        """For an operand that has so many rows or columns along that dimension, -2 or -1."""
        strides = (0, *scale.stride())
        k_stride = strides[-3 - along] * scale.itemsize
        return cls(scale.data_ptr(), strides[-3], strides[along], k_stride, lines)


TensorLoader = with_maps(
    "TensorLoader",
    fields(
        ("a_map b_map a_edge_map b_edge_map", TensorMap),
        ("a b a_edge b_edge", Layout),
        ("edge_row edge_col", c_int),
        ("scale_a scale_b", Scale),
    ),
)


@cache
def gated_loader(tile: Tile) -> type[Struct]:
    members = fields(("gate", TensorLoader), ("up_map up_edge_map", TensorMap), ("up_scale", Scale))
    return with_maps(f"GatedLoader<{tile.cols // 2}, {str(bool(tile.down)).lower()}>", members)


class Shape(Struct):
    _fields_ = (("batch", c_int), ("m", c_int), ("n", c_int), ("k", c_int))


class Trim(Struct):
    _fields_ = fields(("rows tiles_down tiles cols wide down_shift across_shift", c_int))

    @classmethod
    def of(cls, tile: Tile, m: int, n: int) -> "Trim":
        """M is shared as evenly as whole steps allow. The kernel sees the product transposed."""
        steps, (down, across) = ceil_div(m, ROW_STEP), tile.grid(m, n)
        most = ceil_div(steps, down)
        shifts = (count.bit_length() - 1 for count in reversed(tile.sharing))
        sides = tile.width, across, down, most * ROW_STEP, steps - down * (most - 1)
        return cls(*sides, *shifts)

    @property
    def last_start(self) -> int:
        before = self.tiles - 1
        return int(before * self.cols - max(0, before - self.wide) * ROW_STEP)


class Problem(Struct):
    _fields_ = (
        ("shape", Shape),
        ("alpha", c_float),
        ("streams_weights", c_int),
        ("early_k", c_int),
        ("trim", Trim),
        ("queues", c_uint64),
    )


@cache
def c_tma_ops(peers: int) -> type[Struct]:
    return type(f"CTmaOps<{peers}>", (Struct,), {"_fields_": (("maps", TensorMap * peers),)})


def gemm_build(
    mainloop: tuple[Architecture, torch.dtype, Tile],
    writer: tuple[str, str, type[Struct]],  # its header, its C++ type and its parameters
    peers: int = 1,
    order: type[Struct] = BandOrder,
    loader: type[Struct] = TensorLoader,
    early: bool = True,
    loader_header: str | None = None,
    **others: Any,
) -> Build:
    """Joins the kernel to a mainloop and a writer: the only place where they meet."""
    (architecture, dtype, tile), (header, name, params) = mainloop, writer
    scheduler, config = getattr(order, "config", ("gemm/config.cuh", "Config"))
    return Build(
        includes=(
            "gemm/kernel.cuh",
            "gemm/gated_loader.cuh",
            scheduler,
            architecture.header,
            header,
            *filter(None, [loader_header]),
        ),
        prelude=f"using Chosen = {config}<{architecture.mainloop(dtype, tile)}, {name}>;",
        entry="matmul_kernel<Chosen>",
        parameters=(loader, c_tma_ops(peers), Problem, order, params),
        threads="Chosen::threads",
        shared_bytes="sizeof(Chosen::Shared)",
        cluster=tile.cluster,
        early=early,
        slow=bool(tile.down),  # it has a mainloop for each of its heights
        **others,
    )


def _streams_weights(call: MatmulCall, tile: Tile, sms: int) -> bool:
    """Whether each part of `b` is read just once, or by tiles that all run together."""
    one_wave = tile.units(*call.shape) * tile.cluster * tile.splits <= sms
    return one_wave or call.batch * tile.grid(call.m, call.n)[0] == 1


def _early_k(call: MatmulCall, tile: Tile) -> int:
    usual, most = (x * tile.splits // (tile.width * call.dtype.itemsize) for x in _EARLY_BYTES)
    return min(call.k, most if tile.cols == PANEL_SIDE and call.k >= 3 * most else usual)


class Gemm:
    """One tile shape's launch for one call."""

    def __init__(
        self, gpu: Gpu, spec: KernelSpec, order: Struct, params: Struct, units: int = 0
    ) -> None:
        """`units` bounds the work, where the shape doesn't tell it."""
        call, build, tile, sms = spec.call, spec.build, spec.tile, spec.sms
        assert build is not None and tile is not None and not (tile.cut and call.gated)
        self.c_tma_ops = build.parameters[1]()
        self.loader = build.parameters[0]()
        self.described = getattr(self.loader, "described", self.loader)
        self._tensors = loader = getattr(self.described, "gate", self.described)
        # The boxes are those of one weight, of which a gated tile has two.
        m, n, rows = call.m, call.n // (1 + call.gated), tile.rows
        cols = tile.cols // (2 if call.gated else tile.cluster)
        self._swapped, self._lines, sides = bool(tile.down), (m, n), (m, call.n)
        if self._swapped:
            tile = tile.dividing(*sides)
            trim, sides = Trim.of(tile, *sides), sides[::-1]
            m, n, rows, cols, used_cols, last_col = n, m, cols, rows, trim.cols, trim.last_start
        else:
            trim, used_cols, last_col = Trim(), cols, n - n % cols
        shape = Shape(call.batch, *sides, max(call.k, 1))
        hints = _streams_weights(call, tile, sms), _early_k(call, tile)
        self.problem = Problem(shape, call.alpha, *hints, trim)
        used_rows, edge_rows, edge_cols = rows - tile.cut, 0, 0
        if tile.cluster == 1:  # the blocks of a cluster count on each other's boxes being whole
            edge_rows = m % used_rows * (m > used_rows)
            edge_cols = (n - last_col) % used_cols * (last_col > 0)
        if isinstance(loader, TensorLoader):
            loader.edge_row = m - edge_rows if edge_rows else -1
            loader.edge_col = n - edge_cols if edge_cols else -1
        down = rows, min(used_rows, m), edge_rows
        across = cols, min(used_cols, n) if tile.cluster == 1 else cols, edge_cols
        # Of the caller's operands, as `describe_operand` takes them.
        self.a_boxes, self._b_boxes = (across, down) if self._swapped else (down, across)
        self._aim: object = None
        self.has_uncut = tile.uncut is not None
        self.order: Any = order
        parameters = (self.loader, self.c_tma_ops, self.problem, order, params)
        self._launch_with = partial(Launch, gpu, build, *parameters)
        self._tile, self._units, self._chosen_for = tile, units or tile.units(*call.shape), sms
        self._sms = self._cluster = 0
        self.fit_to(sms)

    def fit_to(self, sms: int) -> None:
        """Set `launch`, `blocks` and `turns` for a stream that has those SMs."""
        if sms == self._sms:
            return
        self._sms, tile = sms, self._tile
        if sms < self._chosen_for:  # a green context may not offer larger clusters
            tile = tile._replace(splits=min(tile.splits, 2), sharing=(tile.sharing[0], 1))
        self.problem.trim.down_shift = tile.sharing[1].bit_length() - 1
        if (cluster := tile.launch_cluster) != self._cluster:
            self._cluster, self.launch = cluster, self._launch_with(cluster=cluster)
        self.turns = self._units * tile.cluster * tile.splits  # of all blocks
        self.blocks = min(self.turns, tile.blocks_on(sms))

    def load_from(self, a: Tensor | None, b: Any) -> object:
        """Aim the loader, and hold the result until the launch is queued.

        `b` may be a gated pair. `a` is None for a loader that gathers it.
        """
        gated = type(b) is tuple
        if gated or a is None:
            tensors = (a, *b) if gated else (b,)
            aim: object = [(x.data_ptr(), x.stride()) for x in tensors if x is not None]
        else:
            aim = a.data_ptr(), a.stride(), b.data_ptr(), b.stride()
        if aim == self._aim:
            return None
        self._aim, loader, swapped = None, self._tensors, self._swapped
        b_boxes, up_copy = self._b_boxes, None
        if gated:
            weight, (up, up_edge, up_copy) = describe_pair(b, False, b_boxes)
            self.described.up_map, self.described.up_edge_map = up[0], (up_edge or up)[0]
        else:
            weight = describe_operand(b, False, b_boxes)
        rows = weight if a is None else describe_operand(a, True, self.a_boxes)
        (loader.a_map, loader.a), a_edge, a_copy = weight if swapped else rows
        (loader.b_map, loader.b), b_edge, b_copy = rows if swapped else weight
        if a_edge:
            loader.a_edge_map, loader.a_edge = a_edge
        if b_edge:
            loader.b_edge_map, loader.b_edge = b_edge
        if a_copy is None and b_copy is None and up_copy is None:
            self._aim = aim
        return a_copy, b_copy, up_copy

    def scale_by(self, scale_a: Tensor, scale_b: Any) -> None:
        self._tensors.scale_a = Scale.of(scale_a, -2, self._lines[0])
        self.scale_weight_by(scale_b)

    def scale_weight_by(self, scale_b: Any) -> None:
        n = self._lines[1]
        if type(scale_b) is tuple:
            scale_b, self.described.up_scale = scale_b[0], Scale.of(scale_b[1], -1, n)
        self._tensors.scale_b = Scale.of(scale_b, -1, n)
