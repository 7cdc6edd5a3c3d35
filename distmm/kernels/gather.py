"""An all-gather of bytes through the workspace. Every size is a multiple of 16."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int, c_int64, c_uint32, c_uint64
from itertools import accumulate
from typing import Any

import torch

from distmm.comm import faults
from distmm.comm.control import Call
from distmm.comm.device_link import DeviceLink
from distmm.comm.devices import current_stream
from distmm.comm.faults import MAX_RANKS
from distmm.comm.host_link import Flags, HostLink
from distmm.comm.link import Link
from distmm.comm.workspace import Need, Workspace
from distmm.jit import survey
from distmm.jit.build import Build, Struct
from distmm.jit.launch import Launch
from distmm.kernels.slots import FLAG_BYTES, VECTOR_BYTES
from distmm.splits import ceil_div, round_up

Tensor = torch.Tensor

CHUNK_BYTES = 8192
# The most chunks that share one wait for their landing.
LONGEST_BURST = 16
_WARPS = 12


class Pass(Struct):
    cpp = "Pass"
    _fields_ = (
        ("first_step", c_int),
        ("end_step", c_int),
        ("first", c_uint32),
        ("end", c_uint32),
        ("start", c_uint32),
        ("due", c_uint32),
    )


class Gather(Struct):
    cpp = "Gather"
    _fields_ = (
        ("call", Call),
        ("landings", c_uint64 * MAX_RANKS),
        ("flags", c_uint64 * MAX_RANKS),
        ("buffer_bytes", c_int64),
        ("starts", c_int64 * (MAX_RANKS + 1)),
        ("own", c_uint64),
        ("copy", c_uint64),
        ("batches", c_int),
        ("passes", Pass * (2 * MAX_RANKS)),
        ("urgent_passes", c_int),
        ("all_passes", c_int),
        ("poll_cycles", c_uint32),
        ("urgent_burst", c_int),
        ("paced_burst", c_int),
        ("slack_cycles", c_uint32),
    )


def gather_build(ranks: int) -> Build:
    return Build(
        name="distmm_gather",
        includes=("comm/gather.cuh",),
        entry=f"gather_kernel<{ranks}>",
        parameters=(Gather,),
        threads=f"{_WARPS} * kWarpSize",
        shared_bytes="sizeof(BlockState)",
    )


def gather_need(batches: int, sizes: Sequence[int]) -> Need:
    """On a GPU, for ranks that have those bytes in each batch."""
    chunks = batches * ceil_div(max(sizes), CHUNK_BYTES)
    return Need(chunks * len(sizes) * FLAG_BYTES, batches * sum(sizes))


class GatherBinding:
    """Keeps a `Gather` pointed at the group's workspace. It starts with no send paced."""

    def __init__(
        self, link: DeviceLink, signature: str, batches: int, sizes: Sequence[int], gather: Gather
    ) -> None:
        self.link, self.gather = link, gather
        self.need = gather_need(batches, sizes)
        survey.note(self.need)
        self._signature = signature
        self._workspace: Workspace[int] | None = None
        gather.starts[: link.size + 1] = list(accumulate(sizes, initial=0))
        gather.batches = batches
        self.chunks = batches * ceil_div(sizes[link.rank], CHUNK_BYTES)  # of this rank
        self._each = self.chunks // (link.sm_count * _WARPS)
        gather.urgent_burst = max(1, min(self._each, LONGEST_BURST))
        self.plan([Pass(1, link.size, 0, self.chunks)], [])

    def plan(self, urgent: Sequence[Pass], paced: Sequence[Pass]) -> None:
        if not self._each:  # with fewer chunks than warps, a pass for each step keeps more busy
            urgent = [
                Pass(step, step + 1, wide.first, wide.end)
                for wide in urgent
                for step in range(wide.first_step, wide.end_step)
            ]
        urgent = [p for p in urgent if p.first_step < p.end_step]
        gather = self.gather
        gather.urgent_passes, gather.all_passes = len(urgent), len(urgent) + len(paced)
        gather.passes[: gather.all_passes] = [*urgent, *paced]

    def reserve(self) -> bool:
        """Make room for the call. Returns whether the workspace has moved since the last time."""
        link, gather = self.link, self.gather
        if link.fabric.workspace is self._workspace:
            return False
        workspace = self._workspace = link.reserve(self._signature, self.need)
        flag_bytes, gather.buffer_bytes = workspace.capacity
        gather.call = link.call(self._signature)
        gather.flags[: link.size] = workspace.views
        gather.landings[: link.size] = [view + flag_bytes for view in workspace.views]
        return True


class DeviceGather:
    def __init__(
        self, link: DeviceLink, signature: str, sizes: Sequence[int], batches: int = 1
    ) -> None:
        self._binding = GatherBinding(link, signature, batches, sizes, Gather())
        self._launch = Launch(link.gpu, gather_build(link.size), self._binding.gather)
        self._chunks = batches * sum(ceil_div(size, CHUNK_BYTES) for size in sizes)

    def __call__(self, own: Tensor, gathered: Tensor | None) -> None:
        binding, link = self._binding, self._binding.link
        binding.reserve()
        binding.gather.own = own.data_ptr()
        binding.gather.copy = 0 if gathered is None else gathered.data_ptr()
        stream = current_stream(link.gpu.index)
        with link.gpu.current():
            link.launch(self._launch, min(self._chunks, link.sms(stream)), stream)


class HostGather:
    """Each rank puts its bytes in its own workspace, from which the others read them."""

    def __init__(self, link: HostLink, signature: str, sizes: Sequence[int]) -> None:
        self._link, self._signature, self._sizes = link, signature, list(sizes)
        survey.note(_host_need(sizes))

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        link = self._link
        workspace = link.reserve(self._signature, _host_need(self._sizes))
        flag_bytes, buffer_bytes = workspace.capacity

        def slot(buffer: int, rank: int) -> Tensor:
            memory = torch.frombuffer(workspace.views[rank], dtype=torch.uint8)
            return memory[flag_bytes + buffer * buffer_bytes :][: self._sizes[rank]]

        def send(buffer: int) -> None:
            slot(buffer, link.rank).copy_(own)

        buffer = link.exchange(self._signature, send)
        torch.cat([slot(buffer, rank) for rank in range(link.size)], out=gathered)


def _host_need(sizes: Sequence[int]) -> Need:
    return Need(ctypes.sizeof(Flags), max(sizes))


def link_gather(
    link: Link[Any], signature: str, sizes: Sequence[int]
) -> Callable[[Tensor, Tensor], None]:
    """In as many parts as `max_workspace_bytes` calls for."""
    on_gpu = isinstance(link, DeviceLink)
    kind: Any = DeviceGather if on_gpu else HostGather
    limit, most = link.fabric.limit, max(sizes)
    while limit is not None:
        part = [min(size, most) for size in sizes]
        needed = (gather_need(1, part) if on_gpu else _host_need(part)).total(
            link.fabric.memory.granule
        )
        if needed <= limit:
            break
        if most == VECTOR_BYTES:
            raise ValueError(
                f"max_workspace_bytes is {limit}, but this call takes at least {needed}"
            )
        most = round_up(most // 2, VECTOR_BYTES)
    if most == max(sizes):
        whole: Callable[[Tensor, Tensor], None] = kind(link, signature, sizes)
        return whole
    parts = []
    for first in range(0, max(sizes), most):
        part = [max(0, min(size - first, most)) for size in sizes]
        parts.append((first, part, kind(link, faults.extend(signature, at=first), part)))

    def in_parts(own: Tensor, gathered: Tensor) -> None:
        places = gathered.split(list(sizes))
        for first, part, gather in parts:
            landed = own.new_empty(sum(part))
            gather(own[first : first + most], landed)
            for place, data in zip(places, landed.split(part), strict=True):
                place[first : first + most] = data

    return in_parts
