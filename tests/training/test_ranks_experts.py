import random
import re

import torch
from support import data, moe

import distmm
from examples import train_experts


def test_the_example_follows_one_process(group, capsys):
    assert train_experts.compare(group, steps=12)
    if group.rank == 0:
        first, last = re.search(r"from (\S+) to (\S+)\.", capsys.readouterr().out).groups()
        assert float(last) < 0.7 * float(first)


def test_both_collectives_compile_whole(group):
    rng, device = random.Random(0), group.device
    layer = moe.random_layer(rng, "swiglu", (2 * group.size, 24, 16), moe.BF16, device)
    tokens = moe.random_tokens(rng, 9, 2, 24, range(2 * group.size), moe.BF16, device, "dense")
    given = tokens | layer.share(2 * group.rank, 2).given

    def layers(given):
        x = distmm.moe(**given, group=group, max_tokens=given["x"].shape[0] + 1)
        return distmm.moe_all_reduce(**given | {"x": x}, group=group, first_expert=2 * group.rank)

    each = layers, torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    data.assert_same(*(moe.gradients(function, given, given["x"]) for function in each))
