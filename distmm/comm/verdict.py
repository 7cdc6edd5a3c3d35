"""Runs the checks that built-in kernels want before their first use, and agrees on the result."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from distmm.comm import devices
from distmm.comm.channel import Channel
from distmm.registry import REGISTRY

Check = Callable[[torch.device], str | None]


def wanted_on(device: torch.device) -> set[Check]:
    target = devices.describe(device)
    kernels = (e.kernel for e in REGISTRY.entries() if e.builtin and e.matches(target))
    architectures = (getattr(kernel, "architecture", None) for kernel in kernels)
    return {x.self_check for x in architectures if hasattr(x, "self_check")}  # type: ignore[union-attr]


def agree(channel: Channel, device: torch.device, warn: bool) -> str | None:
    """Collective. Why the lowest rank that failed a check did so, if any did."""
    checks = wanted_on(device)
    with ThreadPoolExecutor(1) as pool:
        own = pool.submit(lambda: next(filter(None, (check(device) for check in checks)), None))
        # A check may outlast the timeout, so the ranks keep asking until all have finished.
        while True:
            wait([own], min(1.0, channel.timeout / 4))
            if all(channel.exchange(own.done(), "init")):
                break
    failures = channel.exchange(own.result(), "init")
    reason = next((f"on rank {r}, {why}" for r, why in enumerate(failures) if why), None)
    if reason and warn and channel.rank == 0:
        message = f"distmm falls back to cuBLAS on every rank: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return reason
