"""Launches kernels/reductions.cuh, and works out what each thread must get."""

import random
from ctypes import c_int, c_uint64

import torch

from distmm.jit.build import Build, Struct

from .compiler import Compiler
from .machine import Machine

ROUNDS = 2


class Reductions(Struct):
    cpp = "Reductions"
    _fields_ = (("inputs", c_uint64), ("results", c_uint64), ("rounds", c_int))


def check_whole_block(compiler: Compiler, threads: int, seed: int) -> None:
    _check(compiler, seed, f"whole_block_kernel<{threads}>", "0", [range(threads)])


def check_two_teams(compiler: Compiler, first: int, second: int, seed: int) -> None:
    teams = [range(32, 32 + first), range(32 + first, 32 + first + second)]
    sizes = f"<{first}, {second}>"
    _check(compiler, seed, f"two_teams_kernel{sizes}", f"sizeof(TeamScratch{sizes})", teams)


def _check(compiler: Compiler, seed: int, entry: str, shared: str, teams: list[range]) -> None:
    threads, rng = teams[-1].stop, random.Random(seed)
    build = Build("reduce", ("kernels/reductions.cuh",), entry, (Reductions,), str(threads), shared)
    values = [[rng.randint(-999, 999) for _ in range(threads)] for _ in range(ROUNDS)]
    expected = torch.zeros(ROUNDS, threads, len(_results([0])), dtype=torch.int64)
    for turn, row in enumerate(values):
        for team in teams:
            expected[turn, team] = torch.tensor(_results(row[team.start : team.stop]))
    inputs, results = torch.tensor(values, dtype=torch.int32), torch.zeros_like(expected)
    with Machine(compiler, seed) as machine:
        machine.run(build, 1, Reductions(inputs.data_ptr(), results.data_ptr(), ROUNDS))
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def _results(values: list[int]) -> list[int]:
    def number(base: int, bits: int) -> int:
        total = 0
        for digit in values:
            total = (total * base + digit) % 2**bits
        return total

    def digits(bases: int, bits: int = 32) -> int:
        return sum(number(2 * i + 3, bits) for i in range(bases))

    scalars = [sum(values), sum(values) * 0x1234567891, max(values), min(values) * 0x40000001]
    return [*scalars, digits(1, 16), digits(2), digits(3), digits(5), digits(3)]
