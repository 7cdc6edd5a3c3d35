"""Each collective operation as a call on small integers, with what every rank must get."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import distmm
from support import data

REDUCE_SCATTER, ALL_REDUCE, ALL_GATHER = NAMES = (
    "matmul_reduce_scatter",
    "matmul_all_reduce",
    "all_gather_matmul",
)
NAMES += ("matmul_reduce_scatter_norm", "matmul_all_reduce_norm")


class Case(NamedTuple):
    operands: list
    call: Callable  # on a group, and perhaps `out`; gives the result, or a norm's `h`
    expected: Callable  # for the operands as they are now; gives every rank's

    def check(self, results):
        expected = self.expected()
        for rank, result in results.items():
            data.assert_same(result, expected[rank])


def case(world, name, m, n, k, dtype=torch.bfloat16, seed=0, **options):
    """`m` is the product's."""
    function, counts = getattr(distmm, name), world.groups[0].counts(m)
    if name == ALL_GATHER:
        operands = world.operands(lambda rank: (counts[rank], k), (k, n), dtype, seed)

        def products():
            whole = torch.cat([a for a, _ in operands])
            return [data.promised_product(whole, b, **options) for _, b in operands]

        def gather(group, out=None):
            return function(*operands[group.rank], group, counts=counts, out=out, **options)

        return Case(operands, gather, products)

    operands = world.operands((m, k), (k, n), dtype, seed)
    weight = torch.ones(n, dtype=torch.bfloat16, device=world.device)

    def sums():
        dim = options.get("scatter_dim", 0)
        total = data.promised_sum(
            operands, **{k: v for k, v in options.items() if k != "scatter_dim"}
        )
        return world.shards(total, dim) if "scatter" in name else [total] * world.size

    def reduce(group, out=None):
        if name.endswith("norm"):
            pair = None if out is None else (None, out)
            return function(*operands[group.rank], group, weight=weight, out=pair, **options)[1]
        return function(*operands[group.rank], group, out=out, **options)

    return Case(operands, reduce, sums)
