"""On real ranks, the shares that the suite `whole-layer` times add up to the model's layer."""

import pytest
import torch
from support.decoders import DENSE, WITH_EXPERTS
from support.machine import DEVICE
from support.training import assert_as_accurate_overall
from torch.utils._pytree import tree_map_only

from distmm.bench.decoder import Parts, Sizes, forward
from distmm.bench.decoder_steps import Alone
from distmm.bench.whole_layer import FORMS

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def share_of(whole, share, rank, ranks):
    def own(x, dim=0):
        return x.chunk(ranks, dim)[rank].contiguous()

    kv = ranks * share.kv_heads * share.head
    qkv = torch.cat([*map(own, whole.qkv.split([len(whole.qkv) - 2 * kv, kv, kv]))])
    up, down = own(whole.up), own(whole.down)
    if not share.experts:
        up, down = torch.cat([*map(own, whole.up.chunk(2))]), own(whole.down, 1)
    cache = {"keys": own(whole.keys, 1), "values": own(whole.values, 1)}
    return whole._replace(qkv=qkv, out=own(whole.out, 1), up=up, down=down, **cache)


@pytest.mark.parametrize("share", [DENSE, WITH_EXPERTS], ids=lambda share: share.name)
@pytest.mark.parametrize(("form", "sequences", "new"), [(0, 3, 1), (0, 1, 24), (1, 1, 24)])
def test_the_ranks_compute_the_whole_layer(group, share, form, sequences, new):
    form, rank, ranks = FORMS[form], group.rank, group.size
    split = ("heads", "kv_heads", "experts" if share.experts else "inner")
    model = share._replace(**{name: ranks * getattr(share, name) for name in split})
    torch.manual_seed(0)
    sizes = Sizes(model, 1, sequences, new, 24)
    batch, whole = sizes.random_batch(CPU, BF16), sizes.random_weights(CPU, BF16)

    own = batch.shard(rank, ranks) if form.shards else batch, share_of(whole, share, rank, ranks)
    own = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), own)
    found = forward(form.steps(group), Parts(), *own)
    wide = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype == BF16 else x, (batch, whole)
    )
    torchs, truth = forward(Alone(), Parts(), batch, whole), forward(Alone(), Parts(), *wide)
    for result, *others in zip(found, torchs, truth, strict=True):
        rows = [x.chunk(ranks)[rank] if form.shards else x for x in others]
        assert_as_accurate_overall(result.cpu(), *rows)
