"""The reduce-scatter, the all-reduce and their norms: the kernel with the sending writer."""

from collections.abc import Iterator
from ctypes import c_int, c_uint32
from functools import cache
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from distmm.comm.device_link import DeviceLink
from distmm.jit import tensor_map
from distmm.jit.build import Build, Struct
from distmm.jit.streams import current_stream
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import FP8, ROWS, Bias, ReduceScatterCall, WriterCode, changed
from distmm.kernels.exchange import BandOrder, Exchange, ExchangeBinding, ExchangeKernel, Protocol
from distmm.kernels.norm_after_sum import NormAfterSum, norm_build
from distmm.kernels.slots import CELL_ROWS, SlotLayout
from distmm.kernels.spec import KernelSpec
from distmm.kernels.tile import Tile
from distmm.kernels.user_writer import UserWriter, user_writer

# A tile's stores are spread over this share of the least time that the next tile can take.
PACE = 0.95
# How often, in that time, a warp that waits for a tile looks at its flags.
POLLS = 8
# About twice what a store and its flag take to land over an idle link.
SLACK_CYCLES = 15_000
# The choice of a tile looks only at the size of what the writer holds.
_OF_SIZE = {1: FP8, 2: torch.bfloat16, 4: torch.float32}


class OwnerOrder(Struct):
    _fields_ = (("bands", BandOrder), ("axis", c_int), ("owners", c_int), ("first_batch", c_int))


class Pace(Struct):
    _fields_ = (("span", c_uint32), ("slack", c_uint32), ("finishers", c_int))


class PeerParams(Struct):
    _fields_ = (("exchange", Exchange), ("pace", Pace))


class PacketScatterParams(Struct):
    _fields_ = (("exchange", Exchange),)


@cache
def reduction_build(architecture: Architecture, protocol: Protocol, tile: Tile) -> Build:
    mainloop, ranks = (architecture, protocol.dtypes[0], tile), protocol.ranks
    header, kind, params, peers = (
        ("packet_scatter", "PacketScatter", PacketScatterParams, 1)
        if protocol.packets
        else ("reduce_scatter", "ReduceScatter", PeerParams, ranks)
    )
    writer = f"writers/{header}.cuh", f"{kind}<{protocol.cpp}>", params
    name, label = "distmm_reduction", f"{header}{protocol.label}-{tile.name}-{ranks}ranks"
    return gemm.gemm_build(mainloop, writer, peers, OwnerOrder, name=name, label=label)


class FusedReduction(ExchangeKernel):
    architecture: ClassVar[Architecture]
    takes_writer = True

    @classmethod
    def declines(cls, call: ReduceScatterCall) -> str | None:
        if (reason := super().declines(call) or cls.architecture.declines(call)) or not call.writer:
            return reason
        # In windows, the writer would see each as the whole product.
        fabric = cast(DeviceLink, call.comm.link).fabric
        if fabric.limit is None or call.empty:
            return None
        needed = cls.specify(call).need.total(fabric.memory.granule)
        if needed <= fabric.limit:
            return None
        return f"max_workspace_bytes is {fabric.limit}, but with a writer it takes {needed}"

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        arch, link = cls.architecture.for_call(call), cast(DeviceLink, call.comm.link)
        if call.writer:
            return cls._specify_for_writer(call, link.sm_count)
        layout, sms = cls._layout(call, arch.sends_packets), link.sm_count
        tile = cls.forced_tile or arch.choose(call, call.wire_dtype, sms)
        build = reduction_build(arch, Protocol.of(call, layout), tile.compiled)
        parts = (NormAfterSum.specify(call),) if call.norm and layout.packets else ()
        return KernelSpec(cls, call, build, layout.need, tile, sms, layout, parts)

    @classmethod
    def _specify_for_writer(cls, call: ReduceScatterCall, sms: int) -> KernelSpec:
        arch, writer = cls.architecture.for_call(call), cls._writer_of(call)
        sizes = writer.itemsize, writer.extra_bytes
        layout = SlotLayout.of(call.shape, call.axis, call.counts, *sizes)
        # It gets the built-in writer's tiles, since it shares that one's protocol.
        usual = cls.forced_tile or arch.choose(changed(call, writer=None), _OF_SIZE[sizes[0]], sms)
        tile = writer.fitted(usual, arch.tiles(call.dtype, call.operation))
        build = writer.build(arch, call.dtype, tile.compiled, OwnerOrder)
        return KernelSpec(cls, call, build, layout.need, tile, sms, layout)

    @classmethod
    def _writer_of(cls, call: ReduceScatterCall) -> UserWriter:
        protocol = Protocol(
            False, 1, (call.dtype, call.wire_dtype, call.out_dtype), len(call.counts)
        )
        return user_writer(call.writer, protocol, cls.architecture.arch)

    @classmethod
    def writer_builds(cls, code: WriterCode, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        arch, operation = cls.architecture, "matmul_reduce_scatter"
        (protocol,) = Protocol.each(operation, dtype, ranks)
        writer = user_writer(code, protocol, arch.arch)
        for tile in writer.among(arch.tiles(dtype, operation)):
            if tile.rows * tile.cols * writer.itemsize <= arch.largest_bytes:
                yield writer.build(arch, dtype, tile, OwnerOrder)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        for tile in cls.architecture.tiles(dtype, operation):
            for protocol in Protocol.each(operation, dtype, ranks):
                yield reduction_build(cls.architecture, protocol, tile)
                if cls.architecture.sends_packets:
                    in_packets = protocol._replace(normed=False, packets=True)
                    yield reduction_build(cls.architecture, in_packets, tile)
                    for kind in ("rms", "layer") * protocol.normed:
                        yield norm_build(protocol.dtypes, kind, False)

    def _bind(self, spec: KernelSpec) -> None:
        assert spec.build is not None
        call, self._params = self._call, spec.build.parameters[-1]()
        self._writer = call.writer and self._writer_of(call)
        params = PeerParams.from_buffer(self._params) if self._writer else self._params
        self._norm = cast(NormAfterSum, spec.parts[0].bind()) if spec.parts else None
        norm = self._norm.job.norm if self._norm else None
        self._binding = binding = ExchangeBinding(spec, params.exchange, norm)
        link, ranks, sms, tile = binding.link, binding.link.size, spec.sms, spec.tile
        assert tile is not None
        self._stream = -1

        band = tile.band(sms)
        # No row of the last band is normed before the matmul ends, so that band should be a small
        # share of the rows. It still needs a unit for each owner.
        few_bands = (
            call.norm and not self._norm and call.batch * tile.grid(call.m, call.n)[0] <= 4 * band
        )
        if few_bands and band >= 2 * ranks:
            band //= 2
        order = OwnerOrder(BandOrder(band), call.axis, ranks, call.starts[(link.rank + 1) % ranks])
        # A band of units brings this rank about this many rows.
        rows = tile.rows * tile.cluster * (max(1, band // ranks) if call.axis == ROWS else band)
        params.exchange.sum_order.band = rows // CELL_ROWS
        span = int(PACE * self.architecture.least_cycles(call, tile))
        self._pace = Pace() if binding.layout.packets else params.pace
        self._pace.span, self._pace.slack = min(span, 2**26), SLACK_CYCLES
        params.exchange.poll_cycles = min(self._pace.span // POLLS, 2**20)

        self._gemm = gemm.Gemm(link.gpu, spec, order, self._params)

    def _launch(
        self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, params: Any = None, **scales: Tensor
    ) -> None:
        binding, kernel = self._binding, self._gemm
        if self._writer:
            self._writer.fill(self._params, bias, params)
        if scales:
            kernel.scale_by(**scales)
        link = binding.link
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            if binding.reserve() and not binding.layout.packets:
                self._describe_slots()
            _copies = kernel.load_from(a, b)
            total = self._norm.aim(out) if self._norm else out
            binding.aim(bias, total)
            if stream != self._stream:
                kernel.fit_to(link.sms(stream))
                self._stream, self._pace.finishers = stream, (kernel.turns - 1) % kernel.blocks + 1
            link.launch(kernel.launch, kernel.blocks, stream)
            if self._norm:
                self._norm.queue(link, stream)

    def _describe_slots(self) -> None:
        """One descriptor a peer, bounded by its shard. The kernel picks the buffer by its epoch."""
        binding, maps = self._binding, self._gemm.c_tma_ops.maps
        boxes, itemsize = binding.layout.boxes, binding.layout.itemsize
        for owner in range(len(boxes)):
            # The kernel prefetches every descriptor, so an empty shard borrows another's.
            described = owner if boxes[owner].cells else boxes.index(max(boxes))
            box, shard = boxes[described], binding.exchange.shards[described]
            batches, rows, _ = box.extent
            sizes = (box.row_bytes // itemsize, rows, batches * box.panels, 2)
            strides = (box.row_bytes, rows * box.row_bytes, shard.buffer_bytes)
            maps[owner] = tensor_map.encode(shard.slot, itemsize, sizes, strides, CELL_ROWS)
