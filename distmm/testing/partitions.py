"""Disjoint shares of one GPU's SMs, as green contexts."""

from functools import cache

import torch
from cuda.bindings import driver as cu

from distmm.jit.driver import Gpu, check

_GRANULE = 8  # SMs


@cache  # never destroyed: torch's allocator and cuBLAS keep the streams that they have seen
def partitions(gpu: Gpu, n: int) -> tuple[int, list[torch.cuda.Stream]]:
    """The number of SMs in each of n equal shares, and a stream on each."""
    with gpu.current():
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = check(cu.cuDeviceGetDevResource(gpu.handle, kind))
        # The SMs' physical grouping can leave fewer shares of a size than their count suggests.
        for size in range(gpu.sm_count // n // _GRANULE * _GRANULE, 0, -_GRANULE):
            shares, made, _ = check(cu.cuDevSmResourceSplitByCount(n, whole, 0, size))
            if made == n:
                break
        else:
            raise ValueError(f"n is {n}, but this GPU's {gpu.sm_count} SMs don't split that far")
        streams = []
        for share in shares:
            description = check(cu.cuDevResourceGenerateDesc([share], 1))
            flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            context = check(cu.cuGreenCtxCreate(description, gpu.handle, flags))
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = check(cu.cuGreenCtxStreamCreate(context, flags, 0))
            streams.append(torch.cuda.ExternalStream(int(stream), gpu.index))
    return min(int(share.sm.smCount) for share in shares), list(streams)
