"""The reductions under test, and the kernels that run many of them in one launch."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import torch

from distmm.jit.build import Build, Struct


class Arrays(Struct):
    cpp = "Arrays"
    _fields_ = (("of_case", ctypes.c_void_p * 64), ("rounds", ctypes.c_int))


@dataclass(frozen=True)
class Case:
    """Names from cases.cuh. A thread's value is `parts` elements of `dtype`."""

    take: str
    cpp: str
    dtype: torch.dtype
    parts: int = 1


INTEGERS = {
    "signed char": torch.int8,
    "u8": torch.uint8,
    "short": torch.int16,
    "u16": torch.uint16,
    "int": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "u64": torch.uint64,
}
FLOATS = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
}


def hash_case(part, parts, path=None):
    take = f"TakeJoinBy<ReducePath::{path}>" if path else "TakeJoin"
    return Case(take, f"Hash<{part}, {parts}>", INTEGERS[part], parts)


EVERY_SCALAR = tuple(
    Case(take, cpp, dtype)
    for cpp, dtype in (INTEGERS | FLOATS).items()
    for take in ("TakeSum", "TakeMax", "TakeMin")
)
# One of each shape of code. Sizes alternate, since neighbours may share a scratch.
EVERY_PATH = (
    Case("TakeSum", "float", torch.float32),
    hash_case("u8", 17),
    Case("TakeSum", "i64", torch.int64),
    hash_case("u8", 3),
    hash_case("u32", 16),
    Case("TakeMax", "float", torch.float32),
    hash_case("u16", 3),
    hash_case("u32", 4),
    Case("TakeMin", "double", torch.float64),
)
MOMENTS = Case("TakeMoments", "Vector<float, 2>", torch.float32, 2)
SOFTMAX = Case("TakeSoftmax", "Vector<float, 2>", torch.float32, 2)
# Its floats are viewed as integers.
ARG_MAX = Case("TakeArgMax", "ArgMax<>", torch.int32, 2)
OTHERS = (MOMENTS, SOFTMAX, ARG_MAX, hash_case("u32", 3, "tree"), hash_case("u32", 6, "shuffle"))
EVERYTHING = tuple(dict.fromkeys(EVERY_PATH + EVERY_SCALAR + OTHERS))


@dataclass(frozen=True)
class Kernel:
    """Runs `cases` in turn, on teams of `threads` that `layout` places in a block."""

    layout: str
    threads: int
    cases: tuple[Case, ...]

    def __str__(self):
        return f"{self.layout}_{self.threads}"

    @property
    def teams(self):
        return 2 if self.layout == "two_teams" else 1

    def build(self):
        calls = "\n".join(
            f"run_case<{case.take}, {case.cpp}>(reducer, place, a.of_case[{i}], a.rounds);"
            for i, case in enumerate(self.cases)
        )
        entry = (
            f"DISTMM_DEVICE void entry(const Arrays& a) {{\n"
            f"{self.layout}<{self.threads}>([&](auto reducer, Place place) {{\n{calls}\n}});\n}}"
        )
        subset = self.layout != "whole_block"
        return Build(
            name=f"reducer_{self}",
            includes=("ptx/clock.cuh", "reduce/block_reducer.cuh", "reduce/monoids.cuh"),
            entry="entry",
            parameters=(Arrays,),
            threads=str(self.teams * self.threads + (32 if subset else 0)),
            shared_bytes=f"{self.teams} * sizeof(Scratch<{self.threads}>)" if subset else "0",
            # As text, so that the cache sees a change to it.
            prelude=Path(__file__).with_name("cases.cuh").read_text() + entry,
        )
