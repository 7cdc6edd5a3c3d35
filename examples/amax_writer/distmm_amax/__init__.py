"""A matmul that also gives the largest magnitude in each 64 x 64 block, as FP8 scaling needs.

pip install examples/amax_writer
"""

import math
from pathlib import Path
from typing import Any

import torch

import distmm

HEADER = Path(__file__).resolve().with_name("amax_store.cuh")
SIDE = 64

# Making a writer reads its header, so that is done once.
_WRITER = distmm.Writer(HEADER, "amax::AmaxStore", {"amax": None})


def writer(amax: torch.Tensor) -> distmm.Writer:
    return _WRITER.with_params(amax=amax)


def matmul(a: torch.Tensor, b: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """`distmm.matmul` of two matrices, and each block's largest magnitude before rounding."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"a and b must be matrices, but have {a.ndim} and {b.ndim} dimensions")
    blocks = (math.ceil(a.shape[0] / SIDE), math.ceil(b.shape[1] / SIDE))
    amax = torch.empty(blocks, dtype=torch.float32, device=a.device)
    return distmm.matmul(a, b, writer=writer(amax), **options), amax
