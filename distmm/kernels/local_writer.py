"""The writers that store one weight's product on this GPU, for `matmul` and the all-gather."""

from ctypes import c_uint64
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmm.jit.build import Struct
from distmm.jit.tensor_map import SWIZZLE_BYTES
from distmm.kernels.call import GATED, GroupedCall, MatmulCall
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.slots import CELL_ROWS
from distmm.kernels.tensors import describe_output, describe_ragged, describe_target, line_bytes
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.kernels.user_writer import UserWriter

# csrc/writers/transposed_store.cuh stores boxes of so many rows, and boxes of one step.
_PIECE_ROWS = 32
_FUNCTIONS = {
    None: "Identity",
    "relu": "Relu",
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "silu": "Silu",
}

# Each tensor that TMA can't address, with the one that the kernel fills in its place.
StandIns = list[tuple[Tensor, Tensor]]


class LocalStoreParams(Struct):
    _fields_ = (("bias", c_uint64),)


class ActivatedParams(Struct):
    _fields_ = (("bias", c_uint64), ("up_bias", c_uint64))


class LocalWriter(NamedTuple):
    header: str
    cpp: str
    params: type[Struct]
    maps: int = 1
    gated: bool = False
    inlined: str = ""  # the text of a user's writer

    @classmethod
    def of(cls, call: MatmulCall, tile: Tile) -> "LocalWriter":
        options = call.activation, call.keeps_input, call.accumulate
        return built_in(call.out_dtype, bool(tile.down), *options)

    @classmethod
    def of_user(cls, user: UserWriter) -> "LocalWriter":
        return cls("", user.cpp, user.params_type, inlined=user.inlined)


def cpp_activation(name: Any) -> str:
    return f"Gated<{_FUNCTIONS[GATED[name]]}>" if name in GATED else _FUNCTIONS[name]


@cache
def built_in(
    out: torch.dtype,
    trimmed: bool,
    activation: Any = None,
    keeps: bool = False,
    accumulates: bool = False,
    narrows: bool = True,
) -> LocalWriter:
    if not (trimmed or activation or accumulates):
        return LocalWriter(
            "writers/local_store.cuh", f"LocalStore<{CPP_TYPES[out]}>", LocalStoreParams
        )
    gated, function = activation in GATED, cpp_activation(activation)
    if accumulates:
        header, name, maps = "accumulating", "Accumulating", 1
    elif keeps:
        header, name, maps = "activated", "Keeping", 2 + gated
    elif trimmed:
        header, name, maps = "transposed", "Transposed", 2 + 2 * narrows
        function += f", {str(narrows).lower()}"
    else:
        header, name, maps = "activated", "Activated", 1
    cpp = f"{name}Store<{CPP_TYPES[out]}, {function}>"
    return LocalWriter(f"writers/{header}_store.cuh", cpp, ActivatedParams, maps, gated)


def describe_for_trimmed(out: Tensor) -> tuple[tuple[Any, Any], Tensor]:
    """As `describe_output`, with both of the descriptors that a trimmed tile's cells need."""
    pieces, target = describe_output(out, (_PIECE_ROWS,))
    return (pieces, describe_target(target, (ROW_STEP,))), target


class StoreBinding:
    """Keeps such a writer's descriptors and `params`, or a user's, aimed at a call's tensors."""

    def __init__(
        self, call: MatmulCall, tile: Tile, maps: Any, params: Any, user: UserWriter | None
    ) -> None:
        self._maps, self._params, self._user = maps, params, user
        self._trimmed, self._accumulates = bool(tile.down), call.accumulate
        cols = tile.cols // (1 + call.gated)
        self._box = CELL_ROWS, line_bytes(cols, call.out_dtype.itemsize)
        lines = SWIZZLE_BYTES, tile.cut * call.out_dtype.itemsize
        self._cut_boxes = [(rows, *lines) for rows in (_PIECE_ROWS, ROW_STEP) if tile.cut]
        self._ragged = isinstance(call, GroupedCall)
        self._aim: object = None
        self.targets: list[tuple[int, int, int]] = []  # each one's address, pitch and row, in bytes

    def aim(self, bias: Any, out: Tensor, kept: Tensor | None, values: Any) -> StandIns:
        """The caller copies the stand-ins back afterwards. That of `out` comes first."""
        if self._user:
            self._user.fill(self._params, bias, values)
        elif type(bias) is tuple:
            self._params.bias, self._params.up_bias = map(Tensor.data_ptr, bias)
        else:
            self._params.bias = 0 if bias is None else bias.data_ptr()
        aim = out.data_ptr(), out.stride(), kept is None or (kept.data_ptr(), kept.stride())
        if aim == self._aim:
            return []
        self._aim, self.targets, maps, stand_ins = None, [], self._maps, []
        parts = () if kept is None else kept.tensor_split(len(maps) - 1, -1)
        for i, tensor in enumerate((out, *parts)):
            if self._trimmed:
                whole, target = describe_for_trimmed(tensor)
                maps[:] = *whole, *([describe_target(target, x) for x in self._cut_boxes] or whole)
            else:
                maps[i], target = describe_output(tensor, self._box)
            if self._ragged:
                maps[i], size = describe_ragged(target, self._box), target.itemsize
                self.targets.append(
                    (target.data_ptr(), target.stride(0) * size, target.shape[1] * size)
                )
            if target is not tensor:
                stand_ins.append((tensor, target.copy_(tensor) if self._accumulates else target))
        self._aim = None if stand_ins else aim
        return stand_ins
