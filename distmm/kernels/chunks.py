"""The host's side of csrc/comm/gather.cuh, which sends bytes to every rank in chunks."""

from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint32, c_uint64
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, cast

from torch import Tensor

from distmm.comm.communicator import Communicator
from distmm.comm.control import Call
from distmm.comm.device_link import DeviceLink
from distmm.comm.faults import MAX_RANKS
from distmm.comm.workspace import Need, Workspace, packet_need
from distmm.jit.build import Build, Struct, fields
from distmm.jit.launch import Launch
from distmm.jit.streams import current_stream
from distmm.kernels import mirrored
from distmm.kernels.call import SCALE_BLOCK
from distmm.kernels.gemm import Scale
from distmm.kernels.slots import FLAG_BYTES
from distmm.kernels.spec import Kernel, KernelSpec
from distmm.splits import ceil_div, round_up

CHUNK_BYTES = 8192
# The most chunks that share one wait for their landing.
LONGEST_BURST = 16
# A chunk in packets has one more for each lane.
PACKED_CHUNK_BYTES = CHUNK_BYTES + 512
# A gather of up to this many chunks goes in packets. Unpacking more would take longer than the
# round trip that they save.
PACKET_CHUNKS = 32
_WARPS = 12
_BYTES_FOR_A_SCALES_BYTE = SCALE_BLOCK // 4


class Transfer(NamedTuple):
    """An all-gather of bytes. Through the workspace, every size must be a multiple of 16."""

    comm: Communicator
    signature: str
    sizes: tuple[int, ...]  # of each rank, in each batch
    batches: int = 1
    packets: bool = False
    k_blocks: int = 0  # in each row, if the bytes are FP8 whose block scales travel with them

    @property
    def padded_chunks(self) -> int:
        """Of all ranks, if each had as many as the one that has most."""
        return len(self.sizes) * self.batches * ceil_div(max(self.sizes), CHUNK_BYTES)

    @property
    def need(self) -> Need:
        """On a GPU. In each buffer, any scales follow the rows."""
        need = self.need_of_rows
        if not self.k_blocks:
            return need
        scale_bytes = round_up(need.buffer_bytes // _BYTES_FOR_A_SCALES_BYTE, SCALE_BLOCK)
        return need._replace(buffer_bytes=need.buffer_bytes + scale_bytes)

    @property
    def need_of_rows(self) -> Need:
        need, link = gather_need(self.batches, self.sizes, self.packets), self.comm.link
        return mirrored.widened(need, self.sizes) if link and link.fabric.mirrored else need


class Pass(Struct):
    _fields_ = fields(("first_step end_step", c_int), ("first end start due bursts", c_uint32))


class GatherScales(Struct):
    _fields_ = fields(
        ("own", Scale),
        ("copy", c_uint64),
        ("landings", c_uint64 * MAX_RANKS),
        ("k_blocks", c_uint32),
    )


class Gather(Struct):
    _fields_ = fields(
        ("own copy", c_uint64),
        ("buffer_bytes packet_bytes most_bytes", c_int64),
        ("batches urgent_passes all_passes", c_int),
        ("urgent_bursts padded_chunks poll_cycles", c_uint32),
        ("urgent_burst paced_burst", c_int),
        ("slack_cycles", c_uint32),
        ("starts", c_int64 * (MAX_RANKS + 1)),
        ("landings packets flags", c_uint64 * MAX_RANKS),
        ("passes", Pass * (2 * MAX_RANKS)),
        ("scales", GatherScales),
        ("call", Call),
    )


@cache
def gather_build(ranks: int, scaled: bool = False) -> Build:
    return Build(
        name="distmm_gather",
        label=f"gather-{ranks}ranks",
        includes=("comm/gather.cuh",),
        entry=f"gather_kernel<{ranks}, {str(scaled).lower()}>",
        parameters=(Gather,),
        threads=f"{_WARPS} * kWarpSize",
        shared_bytes="sizeof(BlockState)",
    )


def gather_need(batches: int, sizes: Sequence[int], packets: bool = False) -> Need:
    """On a GPU, for ranks that have those bytes in each batch."""
    ranks, nbytes = len(sizes), batches * sum(sizes)
    chunks = ranks * batches * ceil_div(max(sizes), CHUNK_BYTES)
    if not packets:
        return Need(chunks * FLAG_BYTES, nbytes)
    packet_bytes = packet_need(chunks * PACKED_CHUNK_BYTES).packet_bytes
    return Need(chunks * ranks * FLAG_BYTES, nbytes, packet_bytes)


def _narrowed(wide: Pass, width: int) -> list[Pass]:
    """The same sends, in passes of at most so many steps."""
    parts = []
    for step in range(wide.first_step, wide.end_step, width):
        parts.append(part := Pass.from_buffer_copy(wide))
        part.first_step, part.end_step = step, min(step + width, wide.end_step)
    return parts


class GatherBinding:
    """Keeps a `Gather` pointed at the group's workspace."""

    def __init__(self, transfer: Transfer, need: Need, gather: Gather) -> None:
        comm, self._signature, sizes, batches, self.packets, gather.scales.k_blocks = transfer
        self.scales_offset = transfer.need_of_rows.buffer_bytes if transfer.k_blocks else 0
        self.link = link = cast(DeviceLink, comm.link)
        self.gather, self.need = gather, need
        self._workspace: Workspace[int] | None = None
        gather.starts[: link.size + 1] = list(accumulate(sizes, initial=0))
        gather.batches, gather.most_bytes = batches, max(sizes)
        if self.packets and ceil_div(min(sizes), CHUNK_BYTES) < ceil_div(max(sizes), CHUNK_BYTES):
            gather.padded_chunks = transfer.padded_chunks
        self.chunks = batches * ceil_div(sizes[link.rank], CHUNK_BYTES)  # of this rank

    def plan(self, urgent: Sequence[Pass], paced: Sequence[Pass], warps: int) -> None:
        """For chunks that go with flags. Those warps share the urgent ones, in one burst each."""
        gather, narrow = self.gather, []
        # A wide pass reads its chunks less often, but narrow ones keep more warps busy.
        for width in range(1, self.link.size + 1):
            narrow = [part for wide in urgent for part in _narrowed(wide, width)]
            if (items := sum([p.end - p.first for p in narrow])) <= warps:
                break
        urgent, gather.urgent_burst = narrow, max(1, min(ceil_div(items, warps), LONGEST_BURST))
        gather.urgent_passes, gather.all_passes = len(urgent), len(urgent) + len(paced)
        for passes, burst in ((urgent, gather.urgent_burst), (paced, gather.paced_burst)):
            for p in passes:
                p.bursts = ceil_div(p.end - p.first, burst)
        gather.urgent_bursts = sum([p.bursts for p in urgent])
        gather.passes[: gather.all_passes] = [*urgent, *paced]

    def reserve(self) -> bool:
        """Make room for the call. Returns whether the workspace has moved since the last time."""
        link, gather = self.link, self.gather
        if link.fabric.workspace is self._workspace:
            return False
        workspace = self._workspace = link.reserve(self._signature, self.need)
        flag_bytes, gather.buffer_bytes, packet_bytes = workspace.capacity
        gather.call = link.call(self._signature)
        gather.flags[: link.size] = workspace.views
        gather.landings[: link.size] = [view + flag_bytes for view in workspace.views]
        gather.scales.landings[:] = [landing + self.scales_offset for landing in gather.landings]
        if self.packets:
            gather.packet_bytes, offset = packet_bytes, workspace.capacity.packets_offset
            gather.packets[: link.size] = [view + offset for view in workspace.views]
        if link.fabric.mirrored:
            for peer, seat in enumerate(mirrored.gather_seats(link.size)):
                gather.flags[peer] += seat * FLAG_BYTES
                gather.landings[peer] += seat * gather.starts[1]
                gather.scales.landings[peer] += seat * gather.starts[1] // _BYTES_FOR_A_SCALES_BYTE
                gather.packets[peer] += seat * PACKED_CHUNK_BYTES * self.packets
        return True

    def aim_scales(self, own: Tensor, gathered: Tensor | None) -> None:
        scales = self.gather.scales
        scales.own = Scale.of(own, -2, own.shape[-2])
        scales.copy = 0 if gathered is None else gathered.data_ptr()


class DeviceGather(Kernel):
    @classmethod
    def specify(cls, call: Transfer) -> KernelSpec:
        return KernelSpec(cls, call, gather_build(len(call.sizes), call.k_blocks > 0), call.need)

    def _bind(self, spec: KernelSpec) -> None:
        call: Transfer = spec.call
        self._binding = binding = GatherBinding(call, spec.need, Gather())
        assert spec.build is not None
        self._launch = Launch(binding.link.gpu, spec.build, binding.gather)
        self._chunks = call.batches * sum(ceil_div(size, CHUNK_BYTES) for size in call.sizes)
        warps = max(1, min(self._chunks, binding.link.sm_count)) * _WARPS
        binding.plan([Pass(1, len(call.sizes), 0, binding.chunks)], [], warps)

    def __call__(self, own: Tensor, gathered: Tensor | None, *scales: Any) -> None:
        """`scales` are the same two for any block scales that travel."""
        binding, link = self._binding, self._binding.link
        binding.reserve()
        if scales:
            binding.aim_scales(*scales)
        binding.gather.own = own.data_ptr()
        binding.gather.copy = 0 if gathered is None else gathered.data_ptr()
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            link.launch(self._launch, min(self._chunks, link.sms(stream)), stream)
