"""Small reductions go in packets, and large ones with flags. No result shows which."""

import pytest
import torch
from support import data

import distmm
from distmm.splits import chunk_counts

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


@pytest.mark.parametrize("name", ["matmul_reduce_scatter_norm", "matmul_all_reduce_norm"])
@pytest.mark.parametrize(
    ("norm", "m", "n"), [("rms", 9, 8712), ("layer", 3, 8712), ("rms", 600, 72)]
)
def test_the_norm_after_packets_has_the_bits_of_the_fused_norm(world, force, name, norm, m, n):
    """The residual is updated in place, so the sum needs room of its own."""
    operands = world.operands((m, 72), (72, n), make=data.normal)
    weight, shift = data.normal((2, n), torch.bfloat16, 0).to(world.device)
    residual = data.normal((m, n), torch.bfloat16, 1).to(world.device)

    def call(group):
        counts = chunk_counts(m, group.size)
        h = (residual if "all" in name else residual.split(counts)[group.rank]).clone()
        named = {"weight": weight, "norm": norm, "norm_bias": shift, "residual": h}
        return getattr(distmm, name)(
            *operands[group.rank], group, **named, out=(torch.empty_like(h), h)
        )

    def results(packets):
        force(packets=packets)
        return world.run(call)

    data.assert_same(results(True), results(False))
