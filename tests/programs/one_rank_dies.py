"""Rank 2 is killed outright at the given moment. The others must get an error, and go on."""

import os
import signal
import sys

import torch

import distmm

device, moment = sys.argv[1:]


def multiply(group, m):
    x = torch.ones(m, 64, dtype=torch.bfloat16, device=group.device)
    distmm.matmul_reduce_scatter(x, x[:64], group)
    group.synchronize()


def reach(now):
    if now == moment and os.environ["RANK"] == "2":
        os.kill(os.getpid(), signal.SIGKILL)


with distmm.init(device=device) as patient:  # waits out the imports and the compiles
    multiply(patient, 64), multiply(patient, 65536)
try:
    reach("init")
    with distmm.init(device=device, timeout=3) as group:
        multiply(group, 64)
        reach("call")
        multiply(group, 64)
        reach("growth")
        multiply(group, 65536)
except distmm.PeerTimeoutError as error:
    print(f"PeerTimeoutError: {error}")
assert torch.ones(3, device=device).sum() == 3
