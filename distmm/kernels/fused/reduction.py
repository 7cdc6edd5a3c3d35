"""The reduce-scatter, the all-reduce and their norms: the kernel with the sending writer."""

from ctypes import c_int, c_uint32
from functools import partial
from typing import ClassVar

import torch

from distmm.comm.devices import current_stream
from distmm.jit import tensor_map
from distmm.jit.build import Build, Struct
from distmm.kernels.call import ROWS, ReduceScatterCall
from distmm.kernels.exchange import (
    BandOrder,
    Exchange,
    ExchangeBinding,
    ExchangeKernel,
    protocol_of,
)
from distmm.kernels.fused import gemm
from distmm.kernels.fused.family import Architecture, Tile
from distmm.kernels.norm import NormBinding, pop_scales
from distmm.kernels.slots import CELL_ROWS

Tensor = torch.Tensor

# A tile's stores are spread over this share of the least time that the next tile can take.
PACE = 0.95
# How often, in that time, a warp that waits for a tile looks at its flags.
POLLS = 8
# About twice what a store and its flag take to land over an idle link.
SLACK_CYCLES = 15_000


class OwnerOrder(Struct):
    cpp = "OwnerOrder"
    _fields_ = (("bands", BandOrder), ("axis", c_int), ("owners", c_int), ("first_batch", c_int))


class Pace(Struct):
    cpp = "Pace"
    _fields_ = (("span", c_uint32), ("slack", c_uint32), ("finishers", c_int))


class ReduceScatterParams(Struct):
    cpp = "ReduceScatterParams"
    _fields_ = (("exchange", Exchange), ("pace", Pace))


def reduction_build(
    architecture: Architecture, dtype: torch.dtype, protocol: str, ranks: int, tile: Tile
) -> Build:
    return gemm.gemm_build(
        name="distmm_reduction",
        architecture=architecture,
        dtype=dtype,
        tile=tile,
        header="writers/reduce_scatter.cuh",
        writer=f"ReduceScatter<{protocol}>",
        peers=ranks,
        order=OwnerOrder,
        params=ReduceScatterParams,
    )


class FusedReduction(ExchangeKernel):
    architecture: ClassVar[Architecture]

    @classmethod
    def declines(cls, call: ReduceScatterCall) -> str | None:
        return super().declines(call) or cls.architecture.declines(call)

    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call
        params = ReduceScatterParams()
        self._binding = binding = ExchangeBinding(call, params.exchange)
        link = binding.link
        ranks, sms = link.size, link.sm_count
        self._tile = tile = self.architecture.choose_split(call, call.wire_dtype, sms, True)

        band = tile.band(sms)
        # No row of the last band is normed before the matmul ends, so that band should be a small
        # share of the rows. It still needs a unit for each owner.
        if (
            call.norm
            and band >= 2 * ranks
            and call.batch * tile.grid(call.m, call.n)[0] <= 4 * band
        ):
            band //= 2
        order = OwnerOrder(BandOrder(band), call.axis, ranks, call.starts[(link.rank + 1) % ranks])
        # A band of units brings this rank about this many rows.
        rows = tile.rows * tile.cluster * (max(1, band // ranks) if call.axis == ROWS else band)
        params.exchange.sum_order.band = rows // CELL_ROWS
        span = int(PACE * self.architecture.least_cycles(call, tile))
        params.pace = Pace(min(span, 2**26), SLACK_CYCLES)
        self._pace, self._turns = params.pace, tile.units(*call.shape) * tile.cluster * tile.splits
        params.exchange.poll_cycles = min(params.pace.span // POLLS, 2**20)

        self._norm = call.norm and NormBinding(call, params.exchange.norm)

        build = reduction_build(self.architecture, call.dtype, protocol_of(call), ranks, tile)
        self._gemm = gemm.Gemm(link.gpu, call, tile, sms, build, order, params)

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **named: Tensor
    ) -> None:
        if named and (scales := pop_scales(named)):
            self._gemm.scale_by(**scales)
        if self._norm:
            self._norm.run(partial(self._launch, a, b, bias), out, **named)
        else:
            self._launch(a, b, bias, out)

    def _launch(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        binding, kernel = self._binding, self._gemm
        link = binding.link
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            if binding.reserve():
                self._describe_slots()
            _copies = kernel.load_from(a, b)
            binding.aim(bias, out)
            blocks = min(kernel.blocks, self._tile.blocks_on(link.sms(stream)))
            self._pace.finishers = (self._turns - 1) % blocks + 1
            link.launch(kernel.launch, blocks, stream)

    def _describe_slots(self) -> None:
        """One descriptor a peer, bounded by its shard. The kernel picks the buffer by its epoch."""
        itemsize = self._call.wire_dtype.itemsize
        binding, maps = self._binding, self._gemm.c_tma_ops.maps
        boxes = binding.layout.boxes
        for owner in range(len(boxes)):
            # The kernel prefetches every descriptor, so an empty shard borrows another's.
            described = owner if boxes[owner].cells else boxes.index(max(boxes))
            box, shard = boxes[described], binding.exchange.shards[described]
            batches, rows, _ = box.extent
            sizes = (box.row_bytes // itemsize, rows, batches * box.panels, 2)
            strides = (box.row_bytes, rows * box.row_bytes, shard.buffer_bytes)
            maps[owner] = tensor_map.encode(shard.slot, itemsize, sizes, strides, CELL_ROWS)
