import torch

import distmm


def test_fails_on_rank_1():
    group = distmm.init(device="cpu")
    assert group.rank != 1, "rank 1 is told to fail"
    distmm.matmul_reduce_scatter(torch.ones(4, 4), torch.ones(4, 4), group)
