"""An FP8 linear layer's own product as one `matmul`. A parallel style wraps that."""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from distmm.core import arrays
from distmm.ops.matmul import matmul
from distmm.transformers import reports, scales

_FALL_BACK, _CUT, _MISSHARDED = "_distmm_fall_back", "_distmm_cut", "_distmm_missharded"


def is_linear(layer: nn.Module) -> bool:
    from transformers.integrations.finegrained_fp8 import FP8Linear

    return isinstance(layer, FP8Linear)


def is_plain(layer: nn.Module) -> bool:
    """Whether it is an FP8 layer whose `forward` is transformers' plain one, or ours."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    return getattr(layer.forward, "__func__", None) in (FP8Linear.forward, _forward)


def take_over(layer: nn.Module, mesh: DeviceMesh | None) -> None:
    """A style may call it again, so that the reports know the group."""
    if is_plain(layer):
        setattr(layer, _FALL_BACK, reports.reporter(layer, mesh))
        layer.forward = MethodType(_forward, layer)
    elif not hasattr(layer, _FALL_BACK):
        setattr(layer, _FALL_BACK, None)
        reason = f"it is a {type(layer).__name__} with a forward of its own"
        reports.on_each_call(layer, mesh, reason)


def keeps_scales_whole(layer: Any) -> bool:
    """Asked when its weight has been sharded. transformers would chunk the scales likewise.

    That is wrong where a shard starts within a block, so there each rank keeps all the scales.
    """
    weight = layer.weight
    if not isinstance(weight, DTensor) or not is_plain(layer):
        return False
    layout, mesh = weight.placements[0], weight.device_mesh
    dim = getattr(layout, "dim", None)
    if dim is None or scales.format_obstacle(layer, weight, layer.weight_scale_inv):
        return False
    length, packed = weight.shape[dim], getattr(layout, "split_factor", 1)
    if mesh.size(0) == 1 or not scales.splits_blocks(length, mesh.size(0) * packed):
        return False
    if type(layout) is not Shard:
        setattr(layer, _MISSHARDED, True)
        return False
    setattr(layer, _CUT, scales.Cut.of(dim % 2, length, mesh.get_local_rank(0), mesh.size(0)))
    return True


def obstacle(layer: Any, x: Any) -> str | None:
    if reason := scales.format_obstacle(layer, layer.weight, layer.weight_scale_inv):
        return reason
    if hasattr(layer, _MISSHARDED):
        return reports.MISSCALED
    if not arrays.dispatchable(x) or x.ndim < 2:
        return "its input is not a plain tensor of 2 dimensions or more"
    return scales.call_obstacle(x, layer.bias)


def arguments(layer: Any, x: Tensor) -> dict[str, Any]:
    """Those of this rank's product."""
    weight, scale, bias = map(_local, (layer.weight, layer.weight_scale_inv, layer.bias))
    a, b, scale_b = scales.operands(x, weight, scale, getattr(layer, _CUT, None))
    return {"a": a, "b": b, "scale_b": scale_b, "bias": None if bias is None else bias.to(x.dtype)}


def _forward(layer: Any, input: Any) -> Any:
    reason = obstacle(layer, input)
    if reason is None:
        return matmul(**arguments(layer, input))
    getattr(layer, _FALL_BACK)(reason)
    weight, scale, cut = layer.weight, layer.weight_scale_inv, getattr(layer, _CUT, None)
    readable = not (scales.format_obstacle(layer, weight, scale) or hasattr(layer, _MISSHARDED))
    if not readable or (cut is None and weight.device.type != "cpu"):
        return type(layer).forward(layer, input)
    # transformers' FP8 kernels serve neither a CPU nor such a shard. This is its other path.
    weight = scales.dequantised(weight, scale, input.dtype, cut)
    bias = None if layer.bias is None else layer.bias.to(input.dtype)
    return functional.linear(input, weight, bias)


def _local(x: Any) -> Any:
    return x.to_local() if isinstance(x, DTensor) else x
