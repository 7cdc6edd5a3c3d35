"""Ranks on CPUs that pass for B200s. Rank 1's check fails, and takes longer than the timeout."""

import sys
import warnings
from types import SimpleNamespace

import torch

import distmm
from distmm.comm import devices
from distmm.jit import driver
from distmm.kernels.arch import gate

with distmm.init(device="cpu") as first:
    child = "import time; time.sleep(4); print('it is wrong'); exit(3)" if first.rank else ""
    devices.describe = lambda device: distmm.Device("gpu", "cuda", "sm_100a", "B200")
    driver.gpu = lambda index: SimpleNamespace(index=index, model=f"GPU {first.rank}")
    driver.version = lambda: 13000
    gate._command = lambda architecture, index: [sys.executable, "-c", child]

    warnings.simplefilter("always")
    with distmm.init(device="cpu", timeout=3) as group:
        x = torch.ones(8, 8, dtype=torch.bfloat16)
        print(distmm.explain(distmm.matmul_reduce_scatter, x, x, group))
