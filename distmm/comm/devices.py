"""Choosing a rank's device, and describing it to the registry."""

from functools import cache
from typing import Any

import torch

from distmm.jit import driver
from distmm.registry import Device


def parse(device: Any) -> torch.device:
    """A `device` argument as a torch device. A GPU's index may still be open."""
    if type(device).__module__.startswith("cupy") and hasattr(device, "id"):
        device = device.id
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        raise TypeError(
            f"device must be an int, a string or a torch or CuPy device, not {device!r}"
        )
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device {device!r} is not a device: {error}") from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA GPU, not {parsed}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        raise ValueError(f"device is {parsed}, but this process sees {count} GPUs")
    return parsed


def activate(wanted: torch.device | None, local_rank: int) -> torch.device:
    """Settle the rank's device, and make it current."""
    if wanted is None:
        wanted = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if wanted.type == "cpu":
        return wanted
    index: int | None = wanted.index
    if index is None:
        index = driver.selected_gpu()
    if index is None:
        index = local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    gpu = driver.gpu(device.index)
    return Device("gpu", "cuda", gpu.arch, gpu.model)
