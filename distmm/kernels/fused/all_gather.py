"""`all_gather_matmul`: the kernel with the policies of csrc/writers/all_gather.cuh."""

from ctypes import c_int, c_int64, c_uint8
from dataclasses import replace
from functools import cache
from typing import ClassVar, cast

import torch

from distmm.comm.device_link import DeviceLink
from distmm.comm.devices import current_stream
from distmm.jit import tensor_map
from distmm.jit.build import Build, Struct
from distmm.jit.tensor_map import ALIGNMENT, TensorMap
from distmm.kernels.arithmetic import with_batch
from distmm.kernels.call import AllGatherCall
from distmm.kernels.collective import LinkKernel, link_of
from distmm.kernels.exchange import CPP_TYPES, BandOrder, Coord, TensorSink
from distmm.kernels.fused import gemm
from distmm.kernels.fused.family import Architecture, Tile
from distmm.kernels.fused.gather_schedule import schedule
from distmm.kernels.fused.matmul import LocalStoreParams
from distmm.kernels.fused.reduction import POLLS
from distmm.kernels.fused.tensors import Layout, Output, padded_like
from distmm.kernels.gather import DeviceGather, Gather, GatherBinding, gather_need
from distmm.splits import ceil_div, round_up

Tensor = torch.Tensor

# Fewer rows of tiles at a time would read all of b from memory too often.
LEAST_BAND = 4
# A little over what a chunk takes to land over an idle link.
SLACK_CYCLES = 8000


class ArrivalOrder(Struct):
    cpp = "ArrivalOrder"
    _fields_ = (("bands", BandOrder), ("first_row", c_int))


class AllGatherParams(Struct):
    cpp = "AllGatherParams"
    _fields_ = (
        ("gather", Gather),
        ("store", LocalStoreParams),
        ("order", ArrivalOrder),
        ("shape", gemm.Shape),
        ("sink", TensorSink),
    )


@cache
def _loader(ranks: int) -> type[Struct]:
    members = (
        ("a_map", TensorMap),
        ("b_map", TensorMap),
        ("gathered_maps", TensorMap * 2),
        ("a", Layout),
        ("b", Layout),
        ("row_bytes", c_int64),
        ("own_first", c_int),
        ("own_rows", c_int),
        ("_padding", c_uint8 * 88),
    )
    return type("GatherLoader", (Struct,), {"cpp": f"GatherLoader<{ranks}>", "_fields_": members})


def all_gather_build(
    architecture: Architecture, dtype: torch.dtype, out: torch.dtype, ranks: int, tile: Tile
) -> Build:
    build = gemm.gemm_build(
        name="distmm_all_gather",
        architecture=architecture,
        dtype=dtype,
        tile=tile,
        header="writers/all_gather.cuh",
        writer=f"AllGatherStore<{CPP_TYPES[out]}, {ranks}>",
        peers=1,
        order=ArrivalOrder,
        params=AllGatherParams,
        loader=_loader(ranks),
    )
    return replace(build, defines=("DISTMM_LOADER_WAITS",))


def _row_bytes(call: AllGatherCall) -> int:
    return round_up(call.k * call.dtype.itemsize, ALIGNMENT)


def _sizes(call: AllGatherCall) -> list[int]:
    return [count * _row_bytes(call) for count in call.counts]


class FusedAllGather(LinkKernel):
    architecture: ClassVar[Architecture]

    @classmethod
    def declines(cls, call: AllGatherCall) -> str | None:
        if reason := super().declines(call) or cls.architecture.declines(call):
            return reason
        if not call.by_rows:
            return "it gathers rows that share their b, not K or a batch of b"
        fabric = link_of(call).fabric
        needed = gather_need(call.batch, _sizes(call)).total(fabric.memory.granule)
        if fabric.limit is not None and needed > fabric.limit:
            return f"it needs a workspace of {needed} bytes, past max_workspace_bytes"
        return None

    def __init__(self, call: AllGatherCall) -> None:
        self._call = call
        self._link = link = cast(DeviceLink, link_of(call))
        self._pitch = _row_bytes(call) // call.dtype.itemsize
        if call.n == 0:  # on this rank; the others still need its rows
            self._alone = DeviceGather(link, call.signature, _sizes(call), call.batch)
            return
        self._params = params = AllGatherParams()
        self._binding = GatherBinding(link, call.signature, call.batch, _sizes(call), params.gather)
        self._tile = tile = self.architecture.choose(call, call.out_dtype, link.sm_count, False)
        self._schedule(params)
        params.shape = gemm.Shape(*call.shape, call.k)
        params.sink.extent = Coord(*call.shape)
        build = all_gather_build(self.architecture, call.dtype, call.out_dtype, link.size, tile)
        self._gemm = gemm.Gemm(link.gpu, call, tile, link.sm_count, build, params.order, params)
        self._output = Output(call)
        loader = self._gemm.loader
        loader.row_bytes = _row_bytes(call)
        loader.own_first, loader.own_rows = call.starts[link.rank], call.counts[link.rank]

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        gathered: Tensor | None,
        **scales: Tensor,
    ) -> None:
        call = self._call
        if self._pitch != call.k or not a.is_contiguous() or a.data_ptr() % ALIGNMENT:
            a = padded_like(a).copy_(a)
        copy = gathered if gathered is None or self._pitch == call.k else padded_like(gathered)
        if call.n == 0:
            self._alone(a, copy)
        else:
            self._multiply(a, b, bias, out, copy, scales)
        if gathered is not None and copy is not None and copy is not gathered:
            gathered.copy_(copy)

    def _multiply(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        copy: Tensor | None,
        scales: dict[str, Tensor],
    ) -> None:
        link, kernel, params = self._link, self._gemm, self._params
        stream, cluster = current_stream(link.gpu.index), self._tile.cluster
        with link.gpu.current():
            if self._binding.reserve():
                self._describe_workspace()
            # A rank with no rows still needs a descriptor, if only for a fault.
            _copies = kernel.load_from(a if a.numel() else self._stand_in(a), b)
            if scales:
                kernel.scale_by(**scales)
            kernel.c_tma_ops.maps[0], target = self._output.describe(out)
            params.gather.own = a.data_ptr()
            params.gather.copy = 0 if copy is None else copy.data_ptr()
            params.store.bias = 0 if bias is None else bias.data_ptr()
            sink = params.sink
            sink.data = target.data_ptr()
            sink.batch_stride, sink.row_stride, _ = with_batch(target).stride()
            link.launch(
                kernel.launch, min(kernel.blocks, link.sms(stream) // cluster * cluster), stream
            )
        if target is not out:
            out.copy_(target)

    def _stand_in(self, a: Tensor) -> Tensor:
        return a.new_empty(self._call.batch, 1, self._pitch)[..., : self._call.k]

    def _describe_workspace(self) -> None:
        call, gather = self._call, self._params.gather
        sizes = (call.k, call.m, call.batch)
        strides = (_row_bytes(call), call.m * _row_bytes(call))
        for buffer in range(2):
            address = gather.landings[self._link.rank] + buffer * gather.buffer_bytes
            self._gemm.loader.gathered_maps[buffer] = tensor_map.encode(
                address, call.dtype.itemsize, sizes, strides, min(self._tile.rows, call.m)
            )

    def _schedule(self, params: AllGatherParams) -> None:
        """Order the tiles, and time each send by when the peer's own order will need it."""
        call, tile, link, gather = self._call, self._tile, self._link, params.gather
        height = tile.rows * tile.cluster
        down, across = tile.grid(call.m, call.n)
        own_units = max(1, call.batch * max(call.counts) // height)
        band = min(tile.band(link.sm_count), max(LEAST_BAND, 1 << own_units.bit_length() - 1))
        first_rows = [ceil_div(start, height) % down for start in call.starts]
        params.order = ArrivalOrder(BandOrder(band), first_rows[link.rank])

        start, end = call.starts[link.rank], call.starts[link.rank] + call.counts[link.rank]
        shares_a_tile = start < end and any(x % tile.rows and x < call.m for x in (start, end))
        cycles = self.architecture.least_cycles(call, tile)
        gather.poll_cycles = min(cycles // POLLS, 2**20)

        row_waves = across / (link.sm_count // tile.cluster)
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

        blocks = min(link.sm_count, tile.units(*call.shape) * tile.cluster)
        deadlines = [needed(step) for step in range(link.size)]
        plan = schedule(0 if shares_a_tile else 1, deadlines, self._binding.chunks, blocks)
        self._binding.plan(plan.urgent, plan.paced)
        gather.paced_burst, gather.slack_cycles = plan.burst, SLACK_CYCLES * plan.burst
