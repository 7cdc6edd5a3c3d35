"""Small reductions go in packets, and large ones with flags. No result shows which."""

import pytest
import torch
from support import data

import distmm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(12))
def test_flags_at_sizes_that_packets_would_take(world, force, seed):
    force(packets=False)
    world.check_random_call(seed)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("matmul_reduce_scatter", 1),
        ("matmul_reduce_scatter_norm", 1),
        *((f"matmul_all_reduce{norm}", steps) for norm in ("", "_norm") for steps in (1, 2)),
    ],
)
@pytest.mark.sample
def test_both_give_the_same_bits_in_any_order(world, force, name, steps):
    """Rows of zeros, of infinities and of NaNs are data like any other."""
    operands = world.operands((37, 136), (136, 520), make=data.normal)
    for a, _ in operands:
        a[:2], a[2, 0] = 0, torch.inf
        a[3].view(torch.int16).fill_(-1)
    named = {"alpha": -1.0}  # which makes the zeros negative
    if name.endswith("_norm"):
        named["weight"] = data.normal((520,), torch.bfloat16, 0).to(world.device)

    def bits(packets):
        force(steps=steps, packets=packets)
        results = world.run(lambda g: getattr(distmm, name)(*operands[g.rank], g, **named))
        tensors = [x for y in results.values() for x in (y if "weight" in named else [y])]
        return torch.cat(tensors).view(torch.int16)

    first, *others = map(bits, (False, True, True, True, False, False, True))
    assert all(torch.equal(other, first) for other in others)
