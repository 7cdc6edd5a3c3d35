"""What the tests of training share."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import data
from support.machine import DEVICE, HOPPER


def leaf(*shape, dtype=torch.float64, seed=0):
    real, imaginary = data.normal((2, *shape), torch.float64, seed)
    values = torch.complex(real, imaginary) if dtype.is_complex else real
    return values.to(DEVICE, dtype, copy=True).requires_grad_()


def with_gradients(function, inputs, seed=0):
    """The outputs, then the inputs' gradients under a random weighting of the outputs."""
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    weights = [leaf(*y.shape, dtype=y.dtype, seed=seed + i).detach() for i, y in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights)]


def assert_as_accurate_overall(result, torchs, truth):
    """As `data.assert_as_accurate`, but by the errors' norms. A model's largest one is erratic."""
    assert result.shape == truth.shape
    assert (result - truth).norm() <= 2 * (torchs - truth).norm()


def runs_by_name(calls):
    counts = Counter()
    for entry in calls:
        counts[entry.name] += entry.runs
    return counts


def is_fused(entry):
    """Whether a recorded call took this device's best kernel, which on Hopper is distmm's own."""
    if not HOPPER:
        return DEVICE == "cuda" or not entry.fallback
    # The kernel of `moe_all_reduce` counts as a fallback if that of its experts is one.
    return not entry.fallback and entry.kernel.__name__.startswith(("Hopper", "MoeThenSum"))


class Collectives(TorchDispatchMode):
    """Counts distmm's collectives and torch's, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # comes back here with the collectives that it needs
        space, name = function.name().split("::")
        if (space == "distmm" or "c10d" in space) and name not in _LOCAL:
            self.counts[name] += 1
        return function(*args, **kwargs or {})


_LOCAL = ("matmul", "wait_tensor", "_wrap_tensor_autograd")
