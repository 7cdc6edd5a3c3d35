"""Our entries for the parallel styles. They differ in `forward`, and in some FP8 scales' shards."""

import copy
from functools import partial
from typing import Any

from torch import nn

from distmm.transformers import fp8, layouts, reports, rowwise, sliced_experts


def in_place_of(theirs: Any) -> Any:
    ours = copy.copy(theirs)
    ours.shard_param = partial(_shard_param, theirs)
    ours.install_forward = partial(_install_forward, theirs)
    return ours


def _shard_param(style: Any, module: nn.Module, param: str, *args: Any, **kwargs: Any) -> None:
    if not (param == "weight_scale_inv" and fp8.keeps_scales_whole(module)):
        style.shard_param(module, param, *args, **kwargs)


def _install_forward(style: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from transformers.distributed.tensor_parallel import MoeExpertsParallel, RowwiseParallel

    mesh: Any = args[0] if args else kwargs.get("mesh")
    if is_fp8 := fp8.is_linear(module):
        fp8.take_over(module, mesh)
    slices_experts = type(style) is MoeExpertsParallel
    obstacle = layouts.forward_obstacle(module) if slices_experts else _forward_obstacle(module)
    installed = style.install_forward(module, *args, **kwargs)
    if slices_experts:
        sliced_experts.take_over(module, mesh, style, obstacle)
    elif type(style) is not RowwiseParallel:
        if _sums_products(style):
            reason = f"distmm doesn't take the style {type(style).__name__}"
            reports.on_each_call(module, mesh, reason)
    elif obstacle is None:
        rowwise.take_over(module, mesh, style, is_fp8)
    elif not is_fp8:  # which has reported that
        reports.on_each_call(module, mesh, obstacle)
    return installed


def _forward_obstacle(module: nn.Module) -> str | None:
    is_plain = "forward" not in vars(module) and type(module).forward is nn.Linear.forward
    if is_plain or fp8.is_plain(module):
        return None
    return f"it is a {type(module).__name__} with a forward of its own"


def _sums_products(style: Any) -> bool:
    """Whether a user could expect its layers to be fused."""
    from transformers.distributed import tensor_parallel as theirs

    kinds = theirs.RowwiseParallel, theirs.AllReduceParallel, theirs.MoeExpertsParallel
    return isinstance(style, kinds)
