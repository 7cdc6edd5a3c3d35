"""Every kernel on shapes whose tiles overhang and straddle, for a memory checker to watch."""

import torch

import distmm

with distmm.init(timeout=120) as group:
    for m, n, k in ((1, 8, 8), (203, 77, 40), (2100, 2056, 136)):
        for dtype in (torch.bfloat16, torch.float32):
            a, b, bias = (
                torch.ones(shape, dtype=dtype).to(group.device) for shape in ((m, k), (k, n), (n,))
            )
            assert (distmm.matmul(a, b, bias=bias).cpu() == k + 1).all()
            for dim in (0, 1):
                result = distmm.matmul_reduce_scatter(
                    a, b, group, scatter_dim=dim, op="avg", bias=bias
                )
                assert (result.cpu() == k + 1).all()
print("all right")
