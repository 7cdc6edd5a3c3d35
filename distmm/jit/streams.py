"""The stream that a launch goes to, which is torch's current one."""

import torch

from distmm.jit import driver


def current_stream(index: int) -> int:
    """The raw handle, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(index)


def capturing(index: int) -> bool:
    return driver.capture_id(current_stream(index)) is not None


def refuse_in_capture(index: int, what: str) -> None:
    if capturing(index):
        raise ValueError(
            f"this call needs {what}, which can't be done while a CUDA graph is being captured. "
            "Pass the call to `group.prepare`, or make it once, before the capture."
        )
