"""Whether a result is right, with torch's own error as the yardstick."""

import torch
from torch import Tensor

from distmm.errors import DistmmError

# Two right results differ in their rounding, so one may be this many times further from the truth.
ALLOWANCE = 2


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The largest error, over the largest exact value. NaN if the result holds one."""
    if exact.numel() == 0:
        return 0.0
    return float((result - exact).abs().max() / exact.abs().max())


def require_agreement(result: Tensor, baseline: Tensor, what: str, roundings: int = 1) -> None:
    """Both were rounded to their dtype a few times, so they may differ by a few of its steps."""
    step = torch.finfo(result.dtype).eps * (1 if result.itemsize == 2 else 16)
    error = relative_error(result.float(), baseline.float())
    if not error <= ALLOWANCE * step * roundings**0.5:
        raise DistmmError(f"{what} is wrong, by {error:.3g} of the largest value; it is not timed")
