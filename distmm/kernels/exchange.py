"""The parameters of csrc/comm/exchange.cuh, which every GPU reduce-scatter takes."""

from ctypes import c_float, c_int, c_int64, c_uint32, c_uint64
from typing import cast

import torch

from distmm.group.control import Call
from distmm.group.device_link import DeviceLink
from distmm.group.faults import MAX_RANKS
from distmm.group.workspace import Workspace
from distmm.jit.build import Struct
from distmm.kernels.call import COLS, ReduceScatterCall
from distmm.kernels.collective import link_of
from distmm.kernels.slots import CELL_BYTES, VECTOR_BYTES, SlotLayout

CPP_TYPES = {
    torch.float8_e4m3fn: "e4m3",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.float64: "double",
}


class Coord(Struct):
    cpp = "Coord"
    _fields_ = (("batch", c_int), ("row", c_int), ("col", c_int))


class BandOrder(Struct):
    cpp = "BandOrder"
    _fields_ = (("band", c_int),)


class Piece(Struct):
    cpp = "Piece"
    _fields_ = (
        ("origin", Coord),
        ("extent", Coord),
        ("panel_shift", c_int),
        ("panels", c_int),
        ("slot", c_uint64),
        ("flags", c_uint64),
        ("half_bytes", c_int64),
        ("row_bytes", c_int64),
    )


class TensorSink(Struct):
    cpp = "TensorSink"
    _fields_ = (
        ("data", c_uint64),
        ("bias", c_uint64),
        ("batch_stride", c_int64),
        ("row_stride", c_int64),
        ("extent", Coord),
        ("divisor", c_int),
        ("reciprocal", c_float),
        ("aligned", c_int),
    )


class Exchange(Struct):
    cpp = "Exchange"
    _fields_ = (
        ("call", Call),
        ("pieces", Piece * MAX_RANKS),
        ("slots", c_uint64),
        ("slot_bytes", c_int64),
        ("sink", TensorSink),
        ("spare_cols", c_int),
        ("sum_order", BandOrder),
        ("poll_cycles", c_uint32),
    )


class ExchangeBinding:
    """Keeps an `Exchange` pointed at the group's workspace and at the caller's tensors.

    To the kernels a complex number is two reals side by side.
    """

    def __init__(self, call: ReduceScatterCall, exchange: Exchange) -> None:
        self.link = cast(DeviceLink, link_of(call))
        self.parts = parts = 2 if call.dtype.is_complex else 1
        self.shape = (call.batch, call.m, call.n * parts)
        counts = [count * parts for count in call.counts] if call.axis == COLS else call.counts
        self.layout = SlotLayout.of(
            self.shape, call.axis, counts, call.wire_dtype.itemsize // parts
        )
        self.exchange = exchange
        self._signature = call.signature
        self._need = self.layout.need
        self._workspace: Workspace[int] | None = None
        self._aim: object = None
        self._itemsize = call.out_dtype.itemsize
        self._bias_offset = call.starts[self.link.rank] * self._itemsize * (call.axis == COLS)

        own = self.layout.boxes[self.link.rank]
        exchange.spare_cols = own.spare_cols
        self._panel_shift = (CELL_BYTES * parts // call.wire_dtype.itemsize).bit_length() - 1
        self._spare_bytes = own.spare_cols * self._itemsize // parts
        exchange.slot_bytes = self.layout.slot_bytes
        exchange.sum_order.band = 1
        self._sink = exchange.sink
        self._sink.extent = Coord(*own.extent[:2], own.extent[2] - own.spare_cols)
        self._sink.divisor = self.link.size if call.average else 1
        self._sink.reciprocal = 1 / self._sink.divisor

    def reserve(self) -> bool:
        """Make room for the call. Returns whether the slots have moved since the last time."""
        link, exchange = self.link, self.exchange
        if link.fabric.workspace is self._workspace:
            return False
        workspace = self._workspace = link.reserve(self._signature, self._need)
        flag_bytes, half_bytes = workspace.capacity
        slot = flag_bytes + link.rank * self.layout.slot_bytes
        exchange.call = link.call(self._signature)
        exchange.slots = workspace.views[link.rank] + flag_bytes
        for owner, (box, base) in enumerate(zip(self.layout.boxes, workspace.views, strict=True)):
            exchange.pieces[owner] = Piece(
                Coord(*box.origin),
                Coord(*box.extent),
                self._panel_shift,
                box.panels,
                base + slot,
                base,
                half_bytes,
                box.row_bytes,
            )
        return True

    def aim(self, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        aim = address, strides, bias_address = (
            out.data_ptr(),
            out.stride(),
            0 if bias is None else bias.data_ptr() + self._bias_offset,
        )
        if aim == self._aim:
            return
        self._aim, sink = aim, self._sink
        batch_stride, row_stride = strides[0] if len(strides) == 3 else 0, strides[-2]
        sink.data, sink.bias = address, bias_address
        sink.batch_stride = batch_stride * self.parts
        sink.row_stride = row_stride * self.parts
        offsets = address | self._spare_bytes | (batch_stride | row_stride) * self._itemsize
        sink.aligned = offsets % VECTOR_BYTES == 0
