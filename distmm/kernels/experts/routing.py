"""The launches that take tokens to their experts and sum what comes back."""

from ctypes import c_int, c_int64, c_uint64, sizeof
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.control import Call
from distmm.comm.device_link import DeviceLink
from distmm.comm.faults import MAX_RANKS
from distmm.comm.workspace import Need, Workspace
from distmm.jit import driver
from distmm.jit.build import Build, Struct, fields, layout_checks
from distmm.jit.launch import Launch
from distmm.jit.streams import current_stream
from distmm.kernels.call import FP8, SCALE_BLOCK, GroupMoeCall, MoeCall, dtype_name
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.experts.products import Tokens
from distmm.kernels.slots import CELL_BYTES, VECTOR_BYTES
from distmm.kernels.tensors import padded_like
from distmm.splits import ceil_div, round_up

_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_VECTOR = 8  # values of a token
_DISPATCH_WARPS, _COMBINE_WARPS = 16, 7
_SENDING_BLOCKS_AN_SM, _COMBINE_BLOCKS_AN_SM = 4, 3
# What a warp has in flight: picks that it sorts, vectors that it sends, and vectors that it sums.
_SORTED, _SENT, _SUMMED = 256, 128, 32
_SENT_PICK_BYTES = 16
# From the first of the tokens' rows to the last; see csrc/experts/token_loader.cuh.
FURTHEST_BYTES = 2**36


class Picks(Struct):
    _fields_ = fields(
        ("ids weights", c_uint64),
        ("first_expert", c_int64),
        ("experts tokens top_k wide_ids weight_type", c_int),
    )


class Route(Struct):
    _fields_ = fields(("token remote slot", c_uint64), ("_weight expert", c_int))


class Routes(Struct):
    _fields_ = fields(("rows offsets", c_uint64), ("experts", c_int))


class Pull(Struct):
    _fields_ = fields(("drawn", c_uint64), ("bytes lead pace", c_int))


class TokenPart(Struct):
    _fields_ = fields(("routes", Routes), ("first", c_uint64), ("offset bytes", c_int))


class Dispatch(Struct):
    _fields_ = fields(
        ("picks", Picks),
        ("routes", Routes),
        ("pull", Pull),
        ("sources", c_uint64 * 2),
        ("source_strides", c_int64 * 2),
        ("parts vectors pushed team sorting_blocks", c_int),
        ("token_bytes slot_bytes picks_offset ends_offset inbox_bytes buffer_bytes", c_int64),
        ("inboxes", c_uint64),
        ("outboxes origins slots", c_uint64 * MAX_RANKS),
        ("call", Call),
    )


class Spoiled(Struct):
    _fields_ = (("data", c_uint64), ("count", c_int64))


class Combine(Struct):
    _fields_ = fields(
        ("picks", Picks),
        ("slots", c_uint64),
        ("slot_bytes buffer_bytes", c_int64),
        ("out", c_uint64),
        ("out_stride", c_int64),
        ("of_weights", c_uint64),
        ("vectors skips_unknown", c_int),
        ("gradients", Spoiled * 4),
        ("call", Call),
    )


ROUTE = Build(
    name="distmm_route",
    label="moe_route",
    includes=("experts/dispatch.cuh",),
    entry="route_kernel",
    parameters=(Dispatch,),
    threads=f"{_DISPATCH_WARPS} * kWarpSize",
    shared_bytes="sizeof(LaunchBarrier)",
    early=True,
)


@cache
def routing_builds(dtype: torch.dtype, quantizes: bool, alone: bool) -> tuple[Build, ...]:
    """The dispatch and the combine, and for a group the launch that makes the routes."""
    element, label = CPP_TYPES[dtype], dtype_name(dtype) + "-alone" * alone
    dispatch = Build(
        name="distmm_dispatch",
        label=f"moe_dispatch-{label}{'-quantizing' * quantizes}",
        includes=("experts/dispatch.cuh",),
        prelude=f"{layout_checks(Route)}\nstatic_assert(sizeof(SentPick) == {_SENT_PICK_BYTES});",
        entry=f"dispatch_kernel<{element}, {str(quantizes).lower()}, {str(alone).lower()}>",
        parameters=(Dispatch,),
        threads="kDispatchWarps * kWarpSize",
        shared_bytes="sizeof(SortScratch)",
        early=True,
    )
    combine = Build(
        name="distmm_combine",
        label=f"moe_combine-{label}",
        includes=("experts/combine.cuh",),
        entry=f"combine_kernel<{element}, {str(alone).lower()}>",
        parameters=(Combine,),
        threads="kCombineWarps * kWarpSize",
        shared_bytes="sizeof(LaunchBarrier)",
        early=True,
    )
    return (dispatch, combine) if alone else (dispatch, combine, ROUTE)


class Mail(NamedTuple):
    """The sizes of csrc/experts/dispatch.cuh, in bytes. The ranks agree on them."""

    part: int  # of a token's row: its values, or its gradient
    row: int  # with any scales
    token: int  # from one row to the next, with room for a pull's word
    slot: int
    picks_offset: int
    ends_offset: int
    inbox: int
    pulls: bool

    @classmethod
    def of(cls, call: MoeCall, pulls: bool) -> "Mail":
        backward, scaled = call.wanted is not None, call.dtype == FP8
        part = round_up(call.n * call.dtype.itemsize, VECTOR_BYTES)
        scales = round_up(ceil_div(call.n, SCALE_BLOCK) * torch.float32.itemsize, VECTOR_BYTES)
        row = part * (1 + backward) + scales * scaled
        token = round_up(row + VECTOR_BYTES * pulls, CELL_BYTES)
        slot = round_up(call.n * call.out_dtype.itemsize + VECTOR_BYTES * 2 * backward, CELL_BYTES)
        ends = call.m * (token + call.top_k * _SENT_PICK_BYTES)
        inbox = round_up(ends + call.experts * torch.int32.itemsize, CELL_BYTES)
        return cls(part, row, token, slot, call.m * token, ends, inbox, pulls)

    def need(self, call: MoeCall) -> Need:
        """The dispatch and the combine are two epochs, so each has one of the two buffers."""
        return Need(0, max(call.ranks * self.inbox, call.m * call.top_k * self.slot))


class Routed(NamedTuple):
    """One call's routes, as its other launches take them."""

    offsets: Tensor
    part: TokenPart
    pull: Pull
    held: Any  # what their addresses point to

    @property
    def landed(self) -> "Routed":
        """For launches after the one that pulls."""
        return self._replace(pull=Pull())

    @property
    def gradients(self) -> "Routed":
        part = self.part
        return self.landed._replace(part=TokenPart(part.routes, part.first, part.bytes, part.bytes))


class Router:
    """The caller holds a lock from `dispatch` to `combine`, and makes the GPU's context current."""

    def __init__(self, call: MoeCall, mail: Mail, pushed: int) -> None:
        self._call, self._mail = call, mail
        self._gpu = gpu = driver.gpu(call.device.index)
        self._link = cast(DeviceLink, call.comm.link) if isinstance(call, GroupMoeCall) else None
        self._workspace: Workspace[int] | None = None
        self._dispatch, self._combine = job, sums = Dispatch(), Combine()
        builds = routing_builds(call.out_dtype, call.dtype == FP8, self._link is None)
        jobs = zip(builds, (job, sums, job), strict=False)
        self._send, self._sum, *self._route = (Launch(gpu, *pair) for pair in jobs)
        picks = job.picks
        picks.first_expert, picks.top_k = call.first_expert or 0, call.top_k
        picks.experts, job.routes.experts = call.ranks * call.experts, call.experts
        job.parts = 1 + (call.wanted is not None)
        job.vectors = sums.vectors = ceil_div(call.n, _VECTOR)
        job.pushed, job.pull.bytes, job.token_bytes = pushed, mail.row, mail.token
        job.slot_bytes = sums.slot_bytes = mail.slot
        job.picks_offset, job.ends_offset = mail.picks_offset, mail.ends_offset
        job.inbox_bytes, sums.skips_unknown = mail.inbox, call.first_expert is not None

    def reserve(self) -> None:
        link, job, sums = self._link, self._dispatch, self._combine
        if link is None or link.fabric.workspace is self._workspace:
            return
        call, inbox = cast(GroupMoeCall, self._call), self._mail.inbox
        workspace = link.reserve(call.signature, self._mail.need(call))
        flag_bytes, job.buffer_bytes, _ = workspace.capacity
        buffers = [view + flag_bytes for view in workspace.views]
        if job.buffer_bytes + link.size * inbox > FURTHEST_BYTES:
            raise ValueError(f"moe needs a workspace of at most {FURTHEST_BYTES} bytes; limit it")
        job.inboxes = sums.slots = buffers[link.rank]
        for peer, buffer in enumerate(buffers):
            # On a mirror, what goes to a peer takes that peer's own inbox here.
            taker, sender = (link.rank, peer) if link.fabric.mirrored else (peer, link.rank)
            job.outboxes[peer] = buffers[taker] + sender * inbox
            job.origins[peer], job.slots[peer] = buffer + taker * inbox, buffer
        job.call, sums.buffer_bytes = link.call(call.signature), job.buffer_bytes
        sums.call = link.call(faults.extend(call.signature, step="combine"))
        self._workspace = workspace

    def dispatch(self, tokens: Tokens) -> Routed:
        call, job, link = self._call, self._dispatch, self._link
        count, backward = len(tokens.x), tokens.arriving is not None
        ids, weights = tokens.ids.contiguous(), tokens.weights
        weights = (weights if weights.dtype in _WEIGHT_TYPES else weights.float()).contiguous()
        picks = job.picks
        picks.ids, picks.wide_ids, picks.tokens = ids.data_ptr(), ids.itemsize == 8, count
        picks.weight_type = _WEIGHT_TYPES[weights.dtype]
        self._combine.picks = picks
        # Forward the weights meet the outputs, and backward they meet the gradient that arrives.
        picks.weights, self._combine.picks.weights = (
            weights.data_ptr() * on for on in (backward, not backward)
        )
        sources = [*map(_in_vectors, (tokens.x, tokens.arriving)[: job.parts])]
        for i, source in enumerate(sources):
            job.sources[i] = source.data_ptr()
            job.source_strides[i] = source.stride(0) * source.itemsize
        words = call.rows * sizeof(Route) // torch.int32.itemsize
        table = ids.new_empty(words + 2 + call.experts, dtype=torch.int32)
        offsets = table[words + 2 :]
        job.routes.rows, job.routes.offsets = table.data_ptr(), offsets.data_ptr()
        job.pull.drawn = (offsets.data_ptr() - sizeof(c_uint64)) * self._mail.pulls
        far = count * job.source_strides[0] > FURTHEST_BYTES
        staged = link is not None or backward or call.dtype == FP8 or far
        own = None if link else self._own_buffers(sources[0], staged)

        stream = current_stream(self._gpu.index)
        sms = self._gpu.sms_of(stream)
        job.team = min(_DISPATCH_WARPS, 1 << (max(ids.numel() - 1, 0) // _SORTED).bit_length())
        job.sorting_blocks = ceil_div(picks.experts * job.team, _DISPATCH_WARPS)
        pieces = staged * count * job.parts * ceil_div(job.vectors, _SENT)
        # Few pieces go one to a block, but many fill every warp.
        wanted = min(pieces, max(sms, pieces // _DISPATCH_WARPS))
        self._queue(
            self._send, job.sorting_blocks + min(wanted, sms * _SENDING_BLOCKS_AN_SM), stream
        )
        if link is not None:
            warps = ceil_div(call.m * call.top_k, 32) + link.size
            self._queue(self._route[0], min(ceil_div(warps, 2 * _DISPATCH_WARPS), sms), stream)
            if link.dry:  # the matmuls still run, and read what the route would have set
                table[words:].zero_()
        part = TokenPart(job.routes, job.inboxes, 0, self._mail.part)
        return Routed(offsets, part, job.pull, (ids, weights, sources, own))

    def combine(self, out: Tensor, of_weights: Tensor | None = None, *of_experts: Any) -> None:
        """`out` is as `summable` gives it. The gradients are contiguous, or None."""
        sums, stream = self._combine, current_stream(self._gpu.index)
        for i, x in enumerate(of_experts):
            sums.gradients[i] = Spoiled() if x is None else Spoiled(x.data_ptr(), x.numel())
        sums.out, sums.out_stride = out.data_ptr(), out.stride(0) * out.itemsize
        sums.of_weights = 0 if of_weights is None else of_weights.data_ptr()
        blocks = ceil_div(len(out) * ceil_div(sums.vectors, _SUMMED), _COMBINE_WARPS)
        most = self._gpu.sms_of(stream) * _COMBINE_BLOCKS_AN_SM
        self._queue(self._sum, max(1, min(blocks, most)), stream)

    def _own_buffers(self, x: Tensor, staged: bool) -> Tensor:
        """Without a group: the slots, and the tokens' rows unless `x` serves as it is."""
        job, mail, count = self._dispatch, self._mail, len(x)
        slots = count * self._call.top_k * mail.slot
        own = x.new_empty(slots + staged * count * mail.token, dtype=torch.uint8)
        job.slots[0] = self._combine.slots = own.data_ptr()
        job.inboxes = job.outboxes[0] = own.data_ptr() + slots if staged else x.data_ptr()
        job.token_bytes = mail.token if staged else job.source_strides[0]
        return own

    def _queue(self, launch: Launch, blocks: int, stream: int) -> None:
        if self._link is None:
            launch.queue(blocks, stream)
        else:
            self._link.launch(launch, blocks, stream)


def summable(out: Tensor) -> Tensor:
    """`out` if the combine can store its rows in vectors, or else a stand-in."""
    return out if _has_vectors(out) else padded_like(out)


def _has_vectors(x: Tensor) -> bool:
    sizes = x.data_ptr() | (x.stride(0) | x.shape[1]) * x.itemsize
    return x.stride(1) == 1 and sizes % VECTOR_BYTES == 0


def _in_vectors(x: Tensor) -> Tensor:
    """With zeros after each row, up to the end of its last vector."""
    if _has_vectors(x):
        return x
    return x.new_zeros(len(x), round_up(x.shape[1], _VECTOR))[:, : x.shape[1]].copy_(x)
