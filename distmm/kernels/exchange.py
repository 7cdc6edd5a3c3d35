"""The parameters of csrc/comm/exchange.cuh, which every GPU reduction takes."""

import struct
from ctypes import c_int, c_int64, c_uint32, c_uint64
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from distmm.comm.control import Call
from distmm.comm.device_link import DeviceLink
from distmm.comm.faults import MAX_RANKS
from distmm.comm.workspace import Workspace
from distmm.jit.build import Struct, fields
from distmm.kernels import call as calls
from distmm.kernels import mirrored
from distmm.kernels.call import COLS, AllReduceCall, Bias, ReduceScatterCall
from distmm.kernels.norm import Norm, NormBinding
from distmm.kernels.slots import (
    CELL_BYTES,
    FLAG_BYTES,
    VECTOR_BYTES,
    SlotLayout,
    is_small,
    steps_of,
)
from distmm.kernels.spec import KernelSpec, LinkKernel

CPP_TYPES = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.float64: "double",
}


class Coord(Struct):
    _fields_ = (("batch", c_int), ("row", c_int), ("col", c_int))


class BandOrder(Struct):
    _fields_ = (("band", c_int),)


class Shard(Struct):
    _fields_ = fields(
        ("origin extent", Coord),
        ("panel_shift panels", c_int),
        ("slot flags", c_uint64),
        ("buffer_bytes row_bytes", c_int64),
    )


# Fills one in a fifth of the time that ctypes takes.
_SHARD = struct.Struct("8i2Q2q")


class TensorSink(Struct):
    _fields_ = fields(
        ("data bias", c_uint64),
        ("batch_stride row_stride", c_int64),
        ("extent", Coord),
        ("average aligned", c_int),
    )


class Exchange(Struct):
    _fields_ = (
        ("call", Call),
        ("shards", Shard * MAX_RANKS),
        ("slots", c_uint64),
        ("slot_bytes", c_int64),
        ("sink", TensorSink),
        ("corner", Coord),
        ("sum_order", BandOrder),
        ("poll_cycles", c_uint32),
        ("most_cells", c_int),
        ("norm", Norm),
    )


class Protocol(NamedTuple):
    """One of csrc/comm/reductions.cuh. An all-reduce in one step runs the reduce-scatter's.

    With packets the norm is a launch of its own.
    """

    normed: bool
    steps: int
    dtypes: tuple[torch.dtype, ...]  # of the operands, the wire and the result
    ranks: int
    packets: bool = False
    quantizes: bool = False  # the norm

    @classmethod
    def of(cls, call: ReduceScatterCall, layout: SlotLayout) -> "Protocol":
        dtypes = call.dtype, call.wire_dtype, call.out_dtype
        normed = call.norm is not None and not layout.packets
        quantizes = bool(normed and call.norm and call.norm.quantize)
        return cls(normed, layout.steps, dtypes, len(call.counts), layout.packets, quantizes)

    @classmethod
    def each(cls, operation: str, dtype: torch.dtype, ranks: int) -> list["Protocol"]:
        """All that an operation may take, with the default result and wire dtypes."""
        dtypes = dtype, calls.default_out_dtype(dtype), calls.default_out_dtype(dtype)
        steps = (1, 2) if "all_reduce" in operation and ranks > 1 else (1,)
        return [cls(operation.endswith("_norm"), n, dtypes, ranks) for n in steps]

    @property
    def cpp(self) -> str:
        operands, wire, out = self.dtypes
        name = ("Norm" if self.normed else "Sum") + ("OfShard", "OfAll")[self.steps - 1]
        types = ", ".join(CPP_TYPES[x.to_real()] for x in (wire, calls.accumulator(operands), out))
        last = ", InPackets" * self.packets + ", e4m3" * self.quantizes
        return f"{name}<{types}, {self.ranks}{last}>"

    @property
    def label(self) -> str:
        suffix = "_all" * (self.steps - 1) + "_norm" * self.normed
        return f"{suffix}-{calls.dtype_name(self.dtypes[0])}"


def fits_packets(wire: torch.dtype) -> bool:
    """Half of a float64 may be any bits, so a packet could look empty."""
    return wire.itemsize <= 4


class ExchangeKernel(LinkKernel):
    _binding: "ExchangeBinding"
    _launch: Any  # queues the kernel

    @classmethod
    def steps(cls, call: ReduceScatterCall) -> int:
        return (len(call.counts) > 1 and cls.forced_steps) or steps_of(call)

    @classmethod
    def _layout(cls, call: ReduceScatterCall, sends_packets: bool) -> SlotLayout:
        layout = SlotLayout.for_call(call, cls.steps(call))
        # A mirror that owns nothing would never receive the packets that it sends.
        unreceived = cast(DeviceLink, call.comm.link).fabric.mirrored and not layout.boxes[0].cells
        if unreceived or not sends_packets or not fits_packets(call.wire_dtype):
            return layout
        return layout._replace(packets=cls._takes_packets(call, is_small(layout)))

    @classmethod
    def declines(cls, call: ReduceScatterCall) -> str | None:
        resizes = call.wire_dtype.itemsize != call.out_dtype.itemsize
        # The next kernel's norm has other bits, so it takes a batch-invariant call of any M.
        whatever_m = call.norm and call.batch_invariant and len(call.counts) > 1
        if isinstance(call, AllReduceCall) and resizes and (whatever_m or cls.steps(call) > 1):
            return "its two steps need a wire_dtype of the result's size"
        return super().declines(call)

    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **named: Any) -> None:
        if norm := self._binding.norm:
            y, weight = named.pop("normed"), named.pop("weight")
            residual, shift = named.pop("residual"), named.pop("norm_bias")
            if (scales := named.pop("normed_scales", None)) is not None:
                norm.aim_scales(scales)
            if not norm.aim(out, y, residual, weight, shift):
                launch = partial(self._launch, a, b, bias, **named)
                return norm.through_copies(launch, out, y, residual, weight, shift)
        self._launch(a, b, bias, out, **named)


class ExchangeBinding:
    """Keeps an `Exchange` pointed at the group's workspace and at the caller's tensors.

    To the kernels a complex number is two reals side by side.
    """

    def __init__(self, spec: KernelSpec, exchange: Exchange, norm: Norm | None = None) -> None:
        """`norm` is another launch's, if that takes it."""
        call: ReduceScatterCall = spec.call
        assert spec.layout is not None
        self.link = cast(DeviceLink, call.comm.link)
        self.parts = parts = 2 if call.dtype.is_complex else 1
        self.shape = (call.batch, call.m, call.n * parts)
        self.layout = spec.layout
        self.exchange, self.norm = exchange, call.norm and NormBinding(call, norm or exchange.norm)
        self._signature = call.signature
        self._need = spec.need
        self._workspace: Workspace[int] | None = None
        self._aim: object = None
        self._itemsize = call.out_dtype.itemsize
        self._bias_offset = call.starts[self.link.rank] * self._itemsize if call.axis == COLS else 0

        own = self.layout.boxes[self.link.rank]
        self._panel_shift = (CELL_BYTES // self.layout.itemsize).bit_length() - 1
        if self.link.fabric.mirrored:
            self.layout = mirrored.alike(self.layout, self.shape, 1 << self._panel_shift)
        self._spare_bytes = own.spare_cols * self._itemsize // parts
        exchange.slot_bytes = self.layout.slot_bytes
        exchange.most_cells = self.layout.most_cells
        exchange.sum_order.band = 1
        self._sink = exchange.sink
        self._sink.average = call.average
        if isinstance(call, AllReduceCall):
            exchange.corner, self._sink.extent = own.origin, self.shape
        else:
            exchange.corner = 0, 0, -own.spare_cols
            self._sink.extent = *own.extent[:2], own.extent[2] - own.spare_cols

    def reserve(self) -> bool:
        """Make room for the call. Returns whether the slots have moved since the last time."""
        link, exchange = self.link, self.exchange
        if link.fabric.workspace is self._workspace:
            return False
        workspace = self._workspace = link.reserve(self._signature, self._need)
        start, buffer_bytes, packet_bytes = workspace.capacity
        if self.layout.packets:
            start, buffer_bytes = workspace.capacity.packets_offset, packet_bytes
        slot = start + link.rank * self.layout.slot_bytes
        # On a mirror, what goes to an owner takes that owner's own slot and flags here.
        slot_step, flag_step = (
            (self.layout.slot_bytes, FLAG_BYTES) if link.fabric.mirrored else (0, 0)
        )
        exchange.call = link.call(self._signature)
        exchange.slots = workspace.views[link.rank] + start
        for owner, (box, base) in enumerate(zip(self.layout.boxes, workspace.views, strict=True)):
            sides = *box.origin, *box.extent, self._panel_shift, box.panels
            place = base + slot + owner * slot_step, base + owner * flag_step, buffer_bytes
            _SHARD.pack_into(exchange.shards, owner * _SHARD.size, *sides, *place, box.row_bytes)
        return True

    def aim(self, bias: Bias, out: Tensor) -> None:
        bias_address = 0 if bias is None else bias.data_ptr() + self._bias_offset
        aim = address, strides, _ = out.data_ptr(), out.stride(), bias_address
        if aim == self._aim:
            return
        self._aim, sink = aim, self._sink
        batch_stride, row_stride = calls.outer(strides)
        sink.data, sink.bias = address, bias_address
        sink.batch_stride = batch_stride * self.parts
        sink.row_stride = row_stride * self.parts
        offsets = address | self._spare_bytes | (batch_stride | row_stride) * self._itemsize
        sink.aligned = offsets % VECTOR_BYTES == 0
