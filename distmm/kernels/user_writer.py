"""A user's writer: its build, and its `Params`, whose layout the compiler tells us."""

import ctypes
import math
import numbers
import re
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from distmm.errors import DistmmError
from distmm.jit.build import Build, Struct
from distmm.jit.cache import compiled
from distmm.kernels import gemm
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall, WriterCode, dtype_name
from distmm.kernels.exchange import CPP_TYPES, BandOrder, Protocol
from distmm.kernels.slots import CELL_BYTES
from distmm.kernels.tile import Tile

_HEADER = "writers/user_writer.cuh"
PEERS_HEADER = "comm/peers.cuh"
_ADDRESS = struct.Struct("P")
_BROKEN_RULE = re.compile(r'error: static assertion failed with "writer: (.*)"')


class CppType(NamedTuple):
    name: str
    dtype: torch.dtype
    format: str  # for `struct`, if a Python number can stand for one


_TYPES = (
    *(CppType(CPP_TYPES[d], d, "") for d in (torch.float8_e4m3fn, torch.bfloat16, torch.float16)),
    CppType("float", torch.float32, "=f"),
    CppType("double", torch.float64, "=d"),
    CppType("bool", torch.bool, "=?"),
    CppType("signed char", torch.int8, "=b"),
    CppType("short", torch.int16, "=h"),
    CppType("int", torch.int32, "=i"),
    CppType("long", torch.int64, "=q"),
    CppType("long long", torch.int64, "=q"),
    CppType("unsigned char", torch.uint8, "=B"),
    CppType("unsigned short", torch.uint16, "=H"),
    CppType("unsigned int", torch.uint32, "=I"),
    CppType("unsigned long", torch.uint64, "=Q"),
    CppType("unsigned long long", torch.uint64, "=Q"),
)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    pointer: bool
    type: CppType | None  # of the number, or of what is pointed to

    def write(self, params: Any, value: Any) -> None:
        if self.pointer:
            _ADDRESS.pack_into(params, self.offset, self._address_of(value))
            return
        assert self.type is not None
        whole = not self.type.dtype.is_floating_point
        if not isinstance(value, numbers.Integral if whole else numbers.Real):
            raise self._wrong("an integer" if whole else "a number", type(value).__name__)
        try:
            struct.pack_into(self.type.format, params, self.offset, value)
        except (struct.error, OverflowError):
            raise ValueError(
                f"params[{self.name!r}] is {value}, which a C++ {self.type.name} can't hold"
            ) from None

    def _address_of(self, value: Any) -> int:
        if value is None:
            return 0
        if not isinstance(value, torch.Tensor):
            raise self._wrong("an array or None", type(value).__name__)
        if self.type is not None and value.dtype != self.type.dtype:
            raise self._wrong(f"an array of {self.type.dtype}", str(value.dtype))
        return value.data_ptr()

    def _wrong(self, wanted: str, given: str) -> TypeError:
        declared = (self.type.name if self.type else "") + " pointer" * self.pointer
        return TypeError(
            f"params[{self.name!r}] must be {wanted}, not {given}: "
            f"the writer declares it as {declared.strip()}"
        )


class UserWriter:
    """One writer for one result dtype, or for one reduction.

    Making it checks the contract and the members' names.
    """

    def __init__(self, code: WriterCode, use: torch.dtype | Protocol, arch: str) -> None:
        self._code = code
        self._peers = use.ranks if isinstance(use, Protocol) else 0
        self._argument = use.cpp if isinstance(use, Protocol) else CPP_TYPES[use]
        self._includes = (_HEADER, PEERS_HEADER)[: 1 + bool(self._peers)]
        self.cpp = f"decltype(user_writer::named<{self._argument}, {code.type_name}>())"
        self.inlined = f'#include "{_HEADER}"\n{code.text}'
        answer = self._ask(arch)
        # What it holds of each of a tile's elements, and sends with each cell.
        self.itemsize, self.extra_bytes = answer("distmm_itemsize"), answer("distmm_extra")
        narrowing = answer("distmm_narrowing")
        self._cell_cols = narrowing * CELL_BYTES // self.itemsize
        size, alignment, bias = (answer(f"distmm_{name}") for name in ("size", "align", "bias"))
        self._bias = Member("bias", bias, _ADDRESS.size, True, None) if bias < size else None
        self.needs_sync = bool(answer("distmm_needs_sync"))
        self._members = []
        for i, name in enumerate(code.members):
            offset, nbytes, pointer, place = (
                answer(f"distmm_{fact}{i}") for fact in ("offset", "size", "pointer", "place")
            )
            kind = _TYPES[place] if place < len(_TYPES) else None
            if not (pointer or (kind and kind.format)):
                kinds = "a pointer, an integer, a bool, a float or a double"
                raise self.error(f"must declare {name} as {kinds}")
            self._members.append(Member(name, offset, nbytes, bool(pointer), kind))
        if code.described:
            self._check_all_given(answer("distmm_inherited"), size, alignment)
            if narrowing != code.narrowing:
                fault = f"needs narrowing={narrowing}, but its Writer has {code.narrowing}"
                raise self.error(fault)
        fields = (("_bytes", ctypes.c_uint8 * size),)
        self.params_type = type(f"{self.cpp}::Params", (Struct,), {"_fields_": fields})

    def among(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Those whose output is whole cells wide."""
        return [tile for tile in tiles if tile.cols % self._cell_cols == 0]

    def fitted(self, tile: Tile, offered: Sequence[Tile]) -> Tile:
        """That tile if it suits, and else the nearest in size that does."""

        def distance(other: Tile) -> tuple[float, int]:
            ratio = other.rows * other.cols / (tile.rows * tile.cols)
            return abs(math.log(ratio)), abs(other.cluster - tile.cluster)

        return tile if self.among([tile]) else min(self.among(offered), key=distance)

    def build(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        tile: Tile,
        order: type[Struct] = BandOrder,
    ) -> Build:
        return gemm.gemm_build(
            (architecture, dtype, tile),
            (self._includes[-1], self.cpp, self.params_type),
            self._peers or 1,
            order,
            # An early start would run its `init` beside the last launch, whose results it may read.
            early=False,
            name="distmm_user_writer",
            inlined=self.inlined,
            label="grouped_" * architecture.traits.ragged
            + f"writer-{dtype_name(dtype)}-{tile.name}"
            + f"-{self._peers}ranks" * bool(self._peers),
        )

    def fill(self, params: Struct, bias: torch.Tensor | None, values: Mapping[str, Any]) -> None:
        if self._bias is not None:
            self._bias.write(params, bias)
        elif bias is not None and not self._peers:  # PeerWriter adds it to the sum
            raise ValueError(
                f"bias is given, but the Params of {self._code.type_name} has no pointer bias"
            )
        for member in self._members:
            member.write(params, values[member.name])

    def _ask(self, arch: str) -> Any:
        """Compile a stub whose constants answer our questions, and return their reader."""
        checked = "CheckedForPeers" if self._peers else "Checked"
        lines = [
            f"using Checked = user_writer::{checked}<{self.cpp}, {self._argument}>;",
            "using Params = Checked::Params;",
            'extern "C" {',
            "__device__ int distmm_itemsize = Checked::itemsize, distmm_extra = Checked::extra;",
            "__device__ int distmm_inherited = Checked::inherited;",
            f"__device__ int distmm_narrowing = user_writer::narrowing<{self.cpp}>();",
            "__device__ int distmm_size = sizeof(Params), distmm_align = alignof(Params);",
            "__device__ int distmm_bias = user_writer::bias_offset<Params>();",
            f"__device__ int distmm_needs_sync = {self.cpp}::needs_sync;",
            "}",
        ]
        listed = ", ".join(kind.name for kind in _TYPES)
        for i, name in enumerate(self._code.members):
            member = f"decltype(Params::{name})"
            lines += [
                f"template <class P> concept Has{i} = requires(P p) {{ p.{name}; }};",
                f'static_assert(Has{i}<Params>, "writer: lacks {name} in its Params");',
                'extern "C" {',
                f"__device__ int distmm_offset{i} = __INTADDR__(&((Params*)0)->{name});",
                f"__device__ int distmm_size{i} = sizeof({member});",
                f"__device__ int distmm_pointer{i} = user_writer::is_pointer<{member}>;",
                f"__device__ int distmm_place{i} = user_writer::place_among<{member}, {listed}>();",
                "}",
            ]
        questions = Build(
            name="distmm_writer_layout",
            includes=self._includes,
            inlined=self._code.text,
            prelude="\n".join(["namespace distmm_layout {", *lines, "}"]),
            entry="user_writer::do_nothing",
            parameters=(),
            threads="1",
        )
        try:
            return compiled(questions, arch).constant
        except DistmmError as error:
            first = next((line for line in str(error).splitlines() if "error" in line), "")
            if broken := _BROKEN_RULE.search(first):
                raise self.error(broken[1]) from None
            raise

    def _check_all_given(self, end: int, size: int, alignment: int) -> None:
        """A gap that padding can't explain is a member left out: perhaps a pointer, left null."""
        given = sorted(filter(None, [*self._members, self._bias]), key=lambda m: m.offset)
        for offset, step in [*((m.offset, m.size) for m in given), (size, 0)]:
            if offset - end >= alignment and size > 1:  # an empty struct has one byte
                before = [m.name for m in given if m.offset < end]
                where = f"after {before[-1]}" if before else "at the start"
                fault = f"has a member {where} in its Params for which params has no value"
                raise self.error(fault)
            end = offset + step

    def error(self, fault: str) -> TypeError:
        return TypeError(f"the writer {self._code.type_name} in {self._code.header} {fault}")


user_writer = lru_cache(maxsize=256)(UserWriter)


def no_tile_for(call: MatmulCall, offered: Sequence[Tile]) -> str | None:
    """Why a local writer can't narrow any of these tiles to whole cells, if it can't."""
    assert call.writer is not None
    cols = call.writer.narrowing * CELL_BYTES // call.out_dtype.itemsize
    if any(tile.cols % cols == 0 for tile in offered):
        return None
    return (
        f"a narrowing of {call.writer.narrowing} to {dtype_name(call.out_dtype)} needs a tile "
        f"{cols} columns wide, and it has none for {dtype_name(call.dtype)} operands"
    )
