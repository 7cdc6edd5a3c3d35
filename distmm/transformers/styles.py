"""Our entries for the parallel styles. They shard as transformers' do, and differ in `forward`."""

import copy
from functools import partial
from typing import Any

from torch import nn

from distmm.transformers import reports, rowwise


def in_place_of(theirs: Any) -> Any:
    ours = copy.copy(theirs)
    ours.install_forward = partial(_install_forward, theirs)
    return ours


def _install_forward(style: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from transformers.distributed.tensor_parallel import RowwiseParallel

    has_own_forward = "forward" in vars(module) or type(module).forward is not nn.Linear.forward
    installed = style.install_forward(module, *args, **kwargs)
    mesh: Any = args[0] if args else kwargs.get("mesh")
    if _is_fp8(module):
        reports.on_each_call(module, mesh, "distmm doesn't take transformers' FP8 layers")
    elif type(style) is not RowwiseParallel:
        if _sums_products(style):
            reason = f"distmm doesn't take the style {type(style).__name__}"
            reports.on_each_call(module, mesh, reason)
    elif has_own_forward:
        reason = f"it is a {type(module).__name__} with a forward of its own"
        reports.on_each_call(module, mesh, reason)
    else:
        rowwise.take_over(module, mesh, style)
    return installed


def _is_fp8(module: nn.Module) -> bool:
    from transformers.integrations.finegrained_fp8 import FP8Linear

    return isinstance(module, FP8Linear)


def _sums_products(style: Any) -> bool:
    """Whether a user could expect its layers to be fused. Experts report for themselves."""
    from transformers.distributed import tensor_parallel as theirs

    return isinstance(style, (theirs.RowwiseParallel, theirs.AllReduceParallel))
