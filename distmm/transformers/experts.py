"""Our entries for the functions that run one device's experts."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distmm.ops.moe import moe
from distmm.transformers import layouts, reports, scales

_FURTHER = "it got further arguments than the tokens and their routing"


def in_place_of(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def forward(
        experts: Any,
        hidden_states: Any,
        top_k_index: Any,
        top_k_weights: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        found = _FURTHER if rest or more else layouts.arguments(experts, x, weights)
        if isinstance(found, str):
            reports.of_experts(experts, found)
            if x.device.type == "cpu" and _can_dequantise(experts):
                return _dequantised(experts, x, ids, weights)
            return theirs(experts, x, ids, weights, *rest, **more)
        if experts._is_expert_parallel:  # an id past the last stands for another rank's expert
            ids = torch.where(ids < experts.num_experts, ids, -1)
        return moe(x, ids, weights, **found).to(x.dtype)

    return forward


def _can_dequantise(experts: Any) -> bool:
    return layouts.is_fp8(experts) and not (
        scales.format_obstacle(experts, experts.down_proj, experts.down_proj_scale_inv)
        or layouts.block_obstacle(experts)
    )


def _dequantised(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """transformers has no FP8 kernels for a CPU, and would have dequantised as it loaded."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    wide = copy.copy(experts)
    wide._parameters = {
        name: scales.dequantised(
            getattr(experts, name), getattr(experts, f"{name}_scale_inv"), x.dtype
        )
        for name in layouts.names(experts).values()
    }
    return grouped_mm_experts_forward(wide, x, ids, weights)
