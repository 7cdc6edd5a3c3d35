"""Reads a layer of transformers' experts as the arguments of `moe`, or says why it can't."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distmm.core import arrays
from distmm.kernels.call import GATED, SCALE_BLOCK
from distmm.transformers import scales

# Any other is a choice of particular code, which stands.
_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")
_WITH_GATE = {plain: gated for gated, plain in GATED.items()}
_FP8_GATE_OPTIONS = ("gate_softcap", "swiglu_alpha", "limit")


def forward_obstacle(experts: nn.Module) -> str | None:
    """For a parallel style, which would bypass the layer's `forward`. Ask before it wraps that."""
    from transformers.integrations import moe

    theirs = getattr(type(experts).forward, "__globals__", None) is vars(moe)
    if "forward" in vars(experts) or not theirs:
        return f"it is a {type(experts).__name__} with a forward of its own"
    return None


def obstacle(experts: Any) -> str | None:
    """What stands in the way whatever the weights and tokens are."""
    if (chosen := experts.config._experts_implementation) not in _IMPLEMENTATIONS:
        return f"its experts_implementation is {chosen!r}"
    if experts.has_post_expert_norm:
        return "it normalises each expert's output"
    if experts.has_gate and not experts.is_concatenated:
        return "its gate's columns are interleaved with the others"
    if experts.has_gate and not _has_plain_gate(experts):
        return "it has a gate function of its own"
    if _activation(experts) is None:
        return f"distmm's experts don't have the activation {type(experts.act_fn).__name__}"
    return None


def arguments(experts: Any, x: Any, expert_weights: Any) -> dict[str, Any] | str:
    """The layer's keywords for `moe`, or else the reason. All ranks come to the same answer."""
    if reason := obstacle(experts):
        return reason
    found: dict[str, Any] = {"activation": _activation(experts)}
    for side, name in names(experts).items():
        weight = getattr(experts, name)  # once, since it may be computed
        if not arrays.dispatchable(weight):
            return "its weights are not plain tensors"
        if is_fp8(experts):
            scale = getattr(experts, f"{name}_scale_inv")
            if reason := scales.format_obstacle(experts, weight, scale):
                return reason
            weight, found[f"scale_{side}"] = weight.detach(), scale.detach().mT
        found[f"w_{side}"] = weight if experts.is_transposed else weight.mT
        if experts.has_bias:
            found[f"bias_{side}"] = getattr(experts, f"{name}_bias")
    return _call_obstacle(experts, x, expert_weights, found) or found


def names(experts: Any) -> dict[str, str]:
    """Those of its two weights."""
    return {"in": "gate_up_proj" if experts.has_gate else "up_proj", "out": "down_proj"}


def is_fp8(experts: nn.Module) -> bool:
    from transformers.integrations.finegrained_fp8 import FP8Experts

    return isinstance(experts, FP8Experts)


def block_obstacle(experts: Any) -> str | None:
    """A checkpoint scales the gate by itself, and transformers joins the two grids of scales."""
    if experts.has_gate and experts.down_proj.shape[-1] % SCALE_BLOCK:
        return "its gate ends within a block of FP8 scales"
    return None


def _call_obstacle(experts: Any, x: Tensor, weights: Tensor, found: dict[str, Any]) -> str | None:
    if not (arrays.dispatchable(x) and arrays.dispatchable(weights)) or x.ndim != 2:
        return "its tokens are not a plain tensor of 2 dimensions"
    if is_fp8(experts):
        return block_obstacle(experts) or scales.call_obstacle(x, weights)
    dtypes = {x.dtype, found["w_in"].dtype, found["w_out"].dtype}
    narrowed = {torch.float32, torch.bfloat16, torch.float16}
    if len(dtypes) > 1 and not (torch.is_autocast_enabled(x.device.type) and dtypes <= narrowed):
        return "its weights don't have the dtype of its tokens"
    return None


def _has_plain_gate(experts: Any) -> bool:
    # Not from a package of transformers: torch 2.11's compiler can't import its lazy modules.
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.integrations.moe import _default_apply_gate

    if "_apply_gate" in vars(experts):
        return False
    gate = type(experts)._apply_gate
    if gate is FP8Experts._apply_gate:
        return all(getattr(experts, option) is None for option in _FP8_GATE_OPTIONS)
    return gate is _default_apply_gate


def _activation(experts: Any) -> str | None:
    from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

    kinds = {
        nn.ReLU: "relu",
        nn.SiLU: "silu",
        SiLUActivation: "silu",
        GELUActivation: "gelu",
        GELUTanh: "gelu_tanh",
        NewGELUActivation: "gelu_tanh",
    }
    name = "silu" if experts.act_fn is functional.silu else kinds.get(type(experts.act_fn))
    return _WITH_GATE.get(name) if name and experts.has_gate else name
