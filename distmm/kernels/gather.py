"""`all_gather_matmul`: the kernel with the policies of csrc/writers/all_gather.cuh."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from distmm.comm.device_link import DeviceLink
from distmm.jit import tensor_map
from distmm.jit.build import Build
from distmm.jit.streams import current_stream
from distmm.jit.tensor_map import ALIGNMENT
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import (
    SCALE_BLOCK,
    AllGatherCall,
    WriterCode,
    changed,
    default_out_dtype,
    outer,
)
from distmm.kernels.chunks import PACKET_CHUNKS, DeviceGather, GatherBinding, Transfer
from distmm.kernels.exchange import BandOrder, Coord
from distmm.kernels.gather_build import ArrivalOrder, all_gather_build
from distmm.kernels.gemm import Scale
from distmm.kernels.local_writer import LocalWriter, StandIns, StoreBinding
from distmm.kernels.pacing import schedule
from distmm.kernels.scatter import POLLS
from distmm.kernels.spec import KernelSpec, LinkKernel
from distmm.kernels.tensors import describe_operand, padded_like
from distmm.kernels.tile import Tile
from distmm.kernels.user_writer import UserWriter, no_tile_for, user_writer
from distmm.kernels.weights import MOST_WEIGHTS, ListBinding, Weight, WeightsBinding, joined_width
from distmm.splits import ceil_div, round_up

# Fewer rows of tiles at a time would read all of b from memory too often.
LEAST_BAND = 4
# A little over what a chunk takes to land over an idle link.
SLACK_CYCLES = 8000
_WITH_WRITER = "all_gather_writer"  # the use whose tiles a user's writer can take


def _alignment(call: AllGatherCall) -> int:
    """Of the rows that are sent. A block of them lies in one chunk, with its scale."""
    return SCALE_BLOCK if call._scales_travel else ALIGNMENT


def _row_bytes(call: AllGatherCall) -> int:
    return round_up(call.k * call.dtype.itemsize, _alignment(call))


def _joined(call: AllGatherCall, tile: Tile) -> AllGatherCall:
    """As the scheduler sees it, with all weights side by side."""
    if not call._other_widths:
        return call
    return changed(call, n=joined_width((call.n, *call._other_widths), tile.cols))


class FusedAllGather(LinkKernel):
    architecture: ClassVar[Architecture]
    takes_writer = True
    _most_weights, _sends_scales = MOST_WEIGHTS, True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__call__" in vars(cls):  # a user's own takes one weight, as docs/kernels.md says
            cls._most_weights, cls._sends_scales = 1, False

    @classmethod
    def declines(cls, call: AllGatherCall) -> str | None:
        if reason := super().declines(call) or cls.architecture.declines(call):
            return reason
        if not call.by_rows:
            return (
                "it gathers rows that share their b and its dtype: not K, a batch of b, or 16-bit "
                "rows for an FP8 b"
            )
        offered = cls.architecture.tiles(call.dtype, _WITH_WRITER)
        if call.writer and (reason := no_tile_for(call, offered)):
            return reason
        fabric = cast(DeviceLink, call.comm.link).fabric
        if fabric.limit is not None:
            needed = cls._transfer(call).need.total(fabric.memory.granule)
            if needed > fabric.limit:
                return f"it needs a workspace of {needed} bytes, past max_workspace_bytes"
        return None

    @classmethod
    def specify(cls, call: AllGatherCall) -> KernelSpec:
        arch, link = cls.architecture.for_call(call), cast(DeviceLink, call.comm.link)
        if call._scales_travel and not cls._sends_scales:
            call = changed(call, _scales_travel=False)
        transfer, user = cls._transfer(call), cls._user_writer(call)
        if call.n == 0:  # on this rank; the others still need its rows
            return KernelSpec(cls, call, parts=(DeviceGather.specify(transfer),))
        tile = cls.forced_tile or cls._choose(call, link.sm_count)
        store = LocalWriter.of(call, tile) if call.activation else None
        if user:
            tile = user.fitted(tile, arch.tiles(call.dtype, _WITH_WRITER))
            store = LocalWriter.of_user(user)
        types = call.dtype, call.out_dtype
        build = all_gather_build(arch, *types, link.size, tile.compiled, store, call._scales_travel)
        return KernelSpec(cls, call, build, transfer.need, tile, link.sm_count)

    @classmethod
    def _user_writer(cls, call: AllGatherCall) -> UserWriter | None:
        if call.writer is None:
            return None
        user = user_writer(call.writer, call.out_dtype, cls.architecture.arch)
        if user.needs_sync:
            raise user.error("sets needs_sync, but the all-gather's barrier takes those hooks")
        return user

    @classmethod
    def _transfer(cls, call: AllGatherCall) -> Transfer:
        """Depends only on what the ranks agree on."""
        row_bytes = _row_bytes(call)
        sizes = tuple([count * row_bytes for count in call.counts])
        k_blocks = row_bytes // SCALE_BLOCK * call._scales_travel
        transfer = Transfer(call.comm, call.signature, sizes, call.batch, k_blocks=k_blocks)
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

    @classmethod
    def writer_builds(cls, code: WriterCode, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        arch, out = cls.architecture, default_out_dtype(dtype)
        user = user_writer(code, out, arch.arch)
        for tile in user.among(() if user.needs_sync else arch.tiles(dtype, _WITH_WRITER)):
            yield all_gather_build(arch, dtype, out, ranks, tile, LocalWriter.of_user(user))

    def _bind(self, spec: KernelSpec) -> None:
        self._call = call = spec.call
        self._pitch = _row_bytes(call) // call.dtype.itemsize
        if spec.tile is None or spec.build is None:
            return super()._bind(spec)
        params, joined = spec.build.parameters[-1](), _joined(call, spec.tile)
        self._binding = GatherBinding(self._transfer(call), spec.need, params.gather)
        self._link = link = self._binding.link
        self._tile = tile = spec.tile.dividing(joined.m, joined.n)
        self._params, self._sms = params, 0
        self._schedule(joined, params)
        self._gemm = gemm.Gemm(link.gpu, spec._replace(call=joined), params.order, params)
        loader = self._gemm.loader
        loader.row_bytes = _row_bytes(call)
        loader.own_first, loader.own_rows = call.starts[link.rank], call.counts[link.rank]
        edge_rows = self._gemm.a_boxes[2]
        loader.edge_row = call.m - edge_rows if edge_rows else -1
        widths = (call.n // 2,) * 2 if call.gated else (call.n, *call._other_widths)
        self._weights = WeightsBinding(widths, tile, call.gated, loader)
        self._store: StoreBinding | ListBinding
        if call.activation or call.writer:
            maps, self._result = self._gemm.c_tma_ops.maps, params.result
            self._store = StoreBinding(call, tile, maps, params.store, self._user_writer(call))
        else:
            self._store = ListBinding(call, widths, loader, params.store)
        self._a_address = -1

    def __call__(
        self,
        a: Tensor,
        b: Any,
        bias: Any,
        out: Tensor,
        gathered: Any,
        scale_a: Any = None,
        scale_b: Any = None,
        others: Sequence[Weight] = (),
        gathered_scales: Any = None,
        **named: Any,
    ) -> None:
        """`others` has the weights of `call._other_widths`.

        Where the scales travel, `gathered_scales` may be given with `gathered`, to be filled.
        """
        call = self._call
        if self._pitch != call.k or not a.is_contiguous() or a.data_ptr() % ALIGNMENT:
            a = padded_like(a, _alignment(call)).copy_(a)
        fits = gathered is None or self._pitch == call.k
        copy = gathered if fits else padded_like(gathered, _alignment(call))
        if call.n:
            weights = Weight(b, bias, out, scale_b), *others
            self._launch(a, weights, copy, scale_a, gathered_scales, **named)
        else:
            self._parts[0](a, copy, *(scale_a, gathered_scales) * call._scales_travel)
        if copy is not gathered:
            gathered.copy_(copy)

    def _launch(
        self,
        a: Tensor,
        weights: Sequence[Weight],
        copy: Any,
        scale_a: Any,
        scales_copy: Any,
        **named: Any,
    ) -> None:
        link, kernel, gather = self._link, self._gemm, self._binding.gather
        stream, gated = current_stream(link.gpu.index), type(weights[0].b) is tuple
        with link.gpu.current():
            if self._binding.reserve():
                self._describe_workspace()
            # A rank with no rows still needs a descriptor, if only for a fault.
            rows = a if a.numel() else self._stand_in(a)
            if (address := rows.data_ptr()) != self._a_address:  # its strides are always the same
                whole, edge, _ = describe_operand(rows, True, kernel.a_boxes)
                kernel.loader.a_maps[0], kernel.loader.a[0] = whole
                if edge:
                    kernel.loader.a_maps[1], kernel.loader.a[1] = edge
                self._a_address = gather.own = address
            _copies = self._weights.load_from(weights[0].b if gated else [x.b for x in weights])
            if scale_a is not None:
                self._scale_rows(scale_a, scales_copy)
                self._weights.scale_by(
                    weights[0].scale_b if gated else [x.scale_b for x in weights]
                )
            stand_ins = self._store_to(weights, **named)
            gather.copy = 0 if copy is None else copy.data_ptr()
            if (sms := link.sms(stream)) != self._sms:
                kernel.fit_to(sms)
                self._sms, self._params.problem = sms, kernel.problem
            link.launch(kernel.launch, kernel.blocks, stream)
        for out, target in stand_ins:
            out.copy_(target)

    def _store_to(
        self, weights: Sequence[Weight], kept: Any = None, params: Any = None
    ) -> StandIns:
        if isinstance(self._store, ListBinding):
            return self._store.store_to(weights)
        (_, bias, out, _), sink = weights[0], self._result
        stand_ins = self._store.aim(bias, out, kept, params)
        target = stand_ins[0][1] if stand_ins and stand_ins[0][0] is out else out
        sink.data, sink.extent = target.data_ptr(), Coord(self._call.batch, *out.shape[-2:])
        sink.batch_stride, sink.row_stride = outer(target.stride())
        return stand_ins

    def _scale_rows(self, scale: Tensor, copy: Tensor | None) -> None:
        call, loader = self._call, self._gemm.loader
        if call._scales_travel:
            self._binding.aim_scales(scale, copy)
        else:
            loader.gathered_scales[:] = [Scale.of(scale, -2, call.m)] * 2
            scale = scale.narrow(-2, loader.own_first, loader.own_rows)
        rows = loader.own_rows
        loader.own_scale = Scale.of(scale, -2, rows) if rows else loader.gathered_scales[0]

    def _stand_in(self, a: Tensor) -> Tensor:
        return a.new_empty(self._call.batch, 1, self._pitch)[..., : self._call.k]

    def _describe_workspace(self) -> None:
        call, gather = self._call, self._binding.gather
        sizes, (_, *heights) = (call.k, call.m, call.batch), self._gemm.a_boxes
        strides = (_row_bytes(call), call.m * _row_bytes(call))
        for buffer in range(2):
            address = gather.landings[self._link.rank] + buffer * gather.buffer_bytes
            for i, lines in enumerate(filter(None, heights)):
                encoded = tensor_map.encode(address, call.dtype.itemsize, sizes, strides, lines)
                self._gemm.loader.gathered_maps[buffer][i] = encoded
            if k_blocks := gather.scales.k_blocks:
                first = address + self._binding.scales_offset
                scale = Scale(first, call.m * k_blocks, k_blocks, torch.float32.itemsize, call.m)
                self._gemm.loader.gathered_scales[buffer] = scale

    def _schedule(self, call: AllGatherCall, params: Any) -> None:
        """Order the tiles, and time each send by when the peer's own order will need it."""
        tile, link, gather = self._tile, self._link, params.gather
        (high, wide), (down, across) = tile.sharing, tile.grid(call.m, call.n)
        down, across = down // high, across // wide  # in clusters
        height = ceil_div(call.m, down) if tile.down else tile.rows * tile.cluster
        own_units = max(1, call.batch * max(call.counts) // height)
        band = min(
            tile.band(link.sm_count), max(LEAST_BAND // high, 1 << own_units.bit_length() - 1)
        )
        starts = call.starts
        first_rows = [ceil_div(start, height) % down for start in starts]
        params.order = ArrivalOrder(BandOrder(band), first_rows[link.rank])

        start, end = starts[link.rank], starts[link.rank] + call.counts[link.rank]
        inner_edges = [x for x in (start, end) if 0 < x < call.m and start < end]
        shares_a_tile = any(tile.down or x % tile.rows for x in inner_edges)
        cycles = self.architecture.least_cycles(call, tile)
        gather.poll_cycles = min(cycles // POLLS, 2**20)
        if self._binding.packets:
            return

        width = tile.cluster * tile.launch_cluster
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

        blocks = min(link.sm_count, call.batch * down * across * width)
        deadlines = (0, *map(needed, range(1, link.size)))
        plan = schedule(0 if shares_a_tile else 1, deadlines, self._binding.chunks, blocks)
        gather.paced_burst, gather.slack_cycles = plan.burst, SLACK_CYCLES * plan.burst
        # The mainloop's warps send them, so that the others can start on their own work.
        self._binding.plan(plan.urgent, plan.paced, blocks * tile.warps(call.gated))
