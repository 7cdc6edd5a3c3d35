"""`all_gather_matmul`: the kernel with the policies of csrc/writers/all_gather.cuh."""

from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64, c_uint8
from functools import cache
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from distmm.comm.device_link import DeviceLink
from distmm.jit import tensor_map
from distmm.jit.build import Build, Struct, fields
from distmm.jit.streams import current_stream
from distmm.jit.tensor_map import ALIGNMENT, TensorMap
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import AllGatherCall, Bias, changed, default_out_dtype, dtype_name
from distmm.kernels.chunks import PACKET_CHUNKS, DeviceGather, Gather, GatherBinding, Transfer
from distmm.kernels.exchange import CPP_TYPES, BandOrder
from distmm.kernels.pacing import schedule
from distmm.kernels.scatter import POLLS
from distmm.kernels.spec import KernelSpec, LinkKernel
from distmm.kernels.tensors import Layout, describe_operand, padded_like
from distmm.kernels.tile import Tile
from distmm.kernels.weights import (
    MOST_WEIGHTS,
    ListStoreParams,
    Weight,
    WeightList,
    WeightsBinding,
    joined_width,
)
from distmm.splits import ceil_div, round_up

# Fewer rows of tiles at a time would read all of b from memory too often.
LEAST_BAND = 4
# A little over what a chunk takes to land over an idle link.
SLACK_CYCLES = 8000
_WARP_ROWS = 16


class ArrivalOrder(Struct):
    _fields_ = (("bands", BandOrder), ("first_row", c_int))


class AllGatherParams(Struct):
    _fields_ = (
        ("store", ListStoreParams),
        ("order", ArrivalOrder),
        ("shape", gemm.Shape),
        ("gather", Gather),
    )


@cache
def _loader(ranks: int) -> type[Struct]:
    members = fields(
        ("a_map", TensorMap),
        ("gathered_maps", TensorMap * 2),
        ("b_maps", TensorMap * MOST_WEIGHTS),
        ("row_bytes", c_int64),
        ("own_first own_rows", c_int),
        ("weights", WeightList),
        ("a", Layout),
        ("b", Layout * MOST_WEIGHTS),
        ("_padding", c_uint8 * 100),
    )
    return type(f"GatherLoader<{ranks}>", (Struct,), {"_fields_": members})


@cache
def all_gather_build(arch: Architecture, dtype: Any, out: Any, ranks: int, tile: Tile) -> Build:
    return gemm.gemm_build(
        (arch, dtype, tile),
        ("writers/all_gather.cuh", f"AllGatherStore<{CPP_TYPES[out]}, {ranks}>", AllGatherParams),
        order=ArrivalOrder,
        loader=_loader(ranks),
        name="distmm_all_gather",
        label=f"all_gather-{dtype_name(dtype)}-{tile.name}-{ranks}ranks",
        defines=("DISTMM_LOADER_WAITS",),
    )


def _row_bytes(call: AllGatherCall) -> int:
    return round_up(call.k * call.dtype.itemsize, ALIGNMENT)


def _joined(call: AllGatherCall, tile: Tile) -> AllGatherCall:
    """As the scheduler sees it, with all weights side by side."""
    if not call._other_widths:
        return call
    return changed(call, n=joined_width((call.n, *call._other_widths), tile.cols))


class FusedAllGather(LinkKernel):
    architecture: ClassVar[Architecture]
    _most_weights = MOST_WEIGHTS

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls):  # a user's own takes one weight, as docs/kernels.md says
            cls._most_weights = 1

    @classmethod
    def declines(cls, call: AllGatherCall) -> str | None:
        if reason := super().declines(call) or cls.architecture.declines(call):
            return reason
        if not call.by_rows:
            return "it gathers rows that share their b, not K or a batch of b"
        fabric = cast(DeviceLink, call.comm.link).fabric
        if fabric.limit is not None:
            needed = cls._transfer(call).need.total(fabric.memory.granule)
            if needed > fabric.limit:
                return f"it needs a workspace of {needed} bytes, past max_workspace_bytes"
        return None

    @classmethod
    def specify(cls, call: AllGatherCall) -> KernelSpec:
        arch, link = cls.architecture, cast(DeviceLink, call.comm.link)
        transfer = cls._transfer(call)
        if call.n == 0:  # on this rank; the others still need its rows
            return KernelSpec(cls, call, parts=(DeviceGather.specify(transfer),))
        tile = cls.forced_tile or cls._choose(call, link.sm_count)
        build = all_gather_build(arch, call.dtype, call.out_dtype, link.size, tile.compiled)
        return KernelSpec(cls, call, build, transfer.need, tile, link.sm_count)

    @classmethod
    def _transfer(cls, call: AllGatherCall) -> Transfer:
        """Depends only on what the ranks agree on."""
        row_bytes = _row_bytes(call)
        sizes = tuple([count * row_bytes for count in call.counts])
        transfer = Transfer(call.comm, call.signature, sizes, call.batch)
        small = len(sizes) > 1 and transfer.padded_chunks <= PACKET_CHUNKS
        packets = cls.architecture.sends_packets and cls._takes_packets(call, small)
        return transfer._replace(packets=True) if packets else transfer

    @classmethod
    def _choose(cls, call: AllGatherCall, sms: int) -> Tile:
        if not call._other_widths:
            return cls.architecture.choose(call, call.out_dtype, sms)
        # The gaps between weights depend on the tile, and may make another one better.
        n = call.n + sum(call._other_widths)
        tile = cls.architecture.choose(changed(call, n=n), call.out_dtype, sms)
        return cls.architecture.choose(_joined(call, tile), call.out_dtype, sms)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        for tile in cls.architecture.tiles(dtype, operation):
            yield all_gather_build(cls.architecture, dtype, default_out_dtype(dtype), ranks, tile)

    def _bind(self, spec: KernelSpec) -> None:
        call: AllGatherCall = self._call
        self._pitch = _row_bytes(call) // call.dtype.itemsize
        if spec.tile is None:
            return super()._bind(spec)
        params, joined = AllGatherParams(), _joined(call, spec.tile)
        self._binding = GatherBinding(self._transfer(call), spec.need, params.gather)
        self._link = link = self._binding.link
        self._tile = tile = spec.tile
        self._schedule(joined, params)
        params.shape = gemm.Shape(*joined.shape, call.k)
        self._gemm = gemm.Gemm(link.gpu, spec._replace(call=joined), params.order, params)
        loader, widths = self._gemm.loader, (call.n, *call._other_widths)
        loader.row_bytes = _row_bytes(call)
        loader.own_first, loader.own_rows = call.starts[link.rank], call.counts[link.rank]
        self._weights = WeightsBinding(call, widths, tile, loader, params.store)
        self._a_boxes, self._a_address = (tile.rows, min(tile.rows, call.m), 0), -1

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Bias,
        out: Tensor,
        gathered: Any,
        scale_a: Any = None,
        scale_b: Any = None,
        others: Sequence[Weight] = (),
    ) -> None:
        """`others` has the weights of `call._other_widths`."""
        call = self._call
        if self._pitch != call.k or not a.is_contiguous() or a.data_ptr() % ALIGNMENT:
            a = padded_like(a).copy_(a)
        copy = gathered if gathered is None or self._pitch == call.k else padded_like(gathered)
        if call.n:
            self._launch(a, (Weight(b, bias, out, scale_b), *others), copy, scale_a)
        else:
            self._parts[0](a, copy)
        if copy is not gathered:
            gathered.copy_(copy)

    def _launch(self, a: Tensor, weights: Sequence[Weight], copy: Any, scale_a: Any) -> None:
        link, kernel, gather = self._link, self._gemm, self._binding.gather
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            if self._binding.reserve():
                self._describe_workspace()
            # A rank with no rows still needs a descriptor, if only for a fault.
            rows = a if a.numel() else self._stand_in(a)
            if (address := rows.data_ptr()) != self._a_address:  # its strides are always the same
                described, *_ = describe_operand(rows, True, self._a_boxes)
                kernel.loader.a_map, kernel.loader.a = described
                self._a_address = gather.own = address
            _copies = self._weights.load_from(weights)
            if scale_a is not None:
                kernel.scale_by(scale_a, _scale_b := self._weights.scales(weights))
            stand_ins = self._weights.store_to(weights)
            gather.copy = 0 if copy is None else copy.data_ptr()
            kernel.fit_to(link.sms(stream))
            link.launch(kernel.launch, kernel.blocks, stream)
        for out, target in stand_ins:
            out.copy_(target)

    def _stand_in(self, a: Tensor) -> Tensor:
        return a.new_empty(self._call.batch, 1, self._pitch)[..., : self._call.k]

    def _describe_workspace(self) -> None:
        call, gather = self._call, self._binding.gather
        sizes, lines = (call.k, call.m, call.batch), min(self._tile.rows, call.m)
        strides = (_row_bytes(call), call.m * _row_bytes(call))
        for buffer in range(2):
            address = gather.landings[self._link.rank] + buffer * gather.buffer_bytes
            encoded = tensor_map.encode(address, call.dtype.itemsize, sizes, strides, lines)
            self._gemm.loader.gathered_maps[buffer] = encoded

    def _schedule(self, call: AllGatherCall, params: AllGatherParams) -> None:
        """Order the tiles, and time each send by when the peer's own order will need it."""
        tile, link, gather = self._tile, self._link, params.gather
        height = tile.rows * tile.cluster
        down, across = tile.grid(call.m, call.n)
        own_units = max(1, call.batch * max(call.counts) // height)
        band = min(tile.band(link.sm_count), max(LEAST_BAND, 1 << own_units.bit_length() - 1))
        starts = call.starts
        first_rows = [ceil_div(start, height) % down for start in starts]
        params.order = ArrivalOrder(BandOrder(band), first_rows[link.rank])

        start, end = starts[link.rank], starts[link.rank] + call.counts[link.rank]
        shares_a_tile = start < end and any(x % tile.rows and x < call.m for x in (start, end))
        cycles = self.architecture.least_cycles(call, tile)
        gather.poll_cycles = min(cycles // POLLS, 2**20)
        if self._binding.packets:
            return

        width = tile.cluster * tile.splits
        row_waves = across / (link.sm_count // width)
        rows = (ceil_div(end, height) - start // height) * call.batch

        def needed(step: int) -> int:
            """When that peer needs this rank's last rows, if they come at an even pace."""
            before = (start // height - first_rows[link.rank - step]) % down * call.batch
            first = int(before // band * band * row_waves)
            if not first or before + rows > down * call.batch:
                return 0
            # Rows are read from the start of their band, or of their wave.
            last = int((before + rows) * row_waves - max(1, band * row_waves))
            return max(first, last) * cycles

        blocks = min(link.sm_count, tile.units(*call.shape) * width)
        deadlines = (0, *map(needed, range(1, link.size)))
        plan = schedule(0 if shares_a_tile else 1, deadlines, self._binding.chunks, blocks)
        gather.paced_burst, gather.slack_cycles = plan.burst, SLACK_CYCLES * plan.burst
        # The mainloop's warps send them, so that the others can start on their own work.
        self._binding.plan(plan.urgent, plan.paced, blocks * tile.rows // _WARP_ROWS)
