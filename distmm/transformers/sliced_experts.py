"""A layer in which each rank has a slice of every expert, as one `moe_all_reduce`."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from distmm.comm import names
from distmm.core import fallbacks
from distmm.ops.moe import moe_all_reduce
from distmm.transformers import layouts, reports, scales

_ROLE = "_distmm_sliced"


class _Role(NamedTuple):
    mesh: DeviceMesh
    group_name: str
    style: Any
    theirs: Callable[..., Any]
    fall_back: fallbacks.FallBack


def take_over(experts: nn.Module, mesh: DeviceMesh, style: Any, obstacle: str | None) -> None:
    """`experts` has the style's forward pass, which stays for the calls that ours can't take.

    Ours bypasses the style's hooks, which would sum the inputs' gradients a second time.
    """
    fall_back = reports.for_parallel_experts(experts, mesh)
    if obstacle := obstacle or _shard_obstacle(experts, mesh):
        reports.on_each_call(experts, mesh, obstacle)
        return
    _slice_scales(experts, mesh)
    group_name = names.of_process_group(mesh.get_group())
    setattr(experts, _ROLE, _Role(mesh, group_name, style, experts.forward, fall_back))
    experts.forward = MethodType(_forward, experts)


def _slice_scales(experts: nn.Module, mesh: DeviceMesh) -> None:
    """Shards FP8 scales as their weights are, which transformers does only if a plan names them."""
    if not layouts.is_fp8(experts):
        return
    for name in layouts.names(experts).values():
        weight, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        whole = isinstance(weight, DTensor) and not isinstance(scale, DTensor)
        if whole and not scales.format_obstacle(experts, weight, scale):
            shards = distribute_tensor(scale, mesh, weight.placements, src_data_rank=None)
            setattr(experts, f"{name}_scale_inv", nn.Parameter(shards, scale.requires_grad))


def _shard_obstacle(experts: Any, mesh: DeviceMesh) -> str | None:
    if mesh.ndim != 1:
        return "its mesh is not 1-D"
    return reports.MISSCALED if _splits_blocks(experts, mesh) else None


def _splits_blocks(experts: Any, mesh: DeviceMesh) -> bool:
    return (
        layouts.is_fp8(experts)
        and scales.is_our_scheme(experts.block_size, experts.activation_scheme)
        and scales.splits_blocks(experts.down_proj.shape[-1], mesh.size())
    )


def _forward(experts: nn.Module, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    role, x, ids, weights = getattr(experts, _ROLE), hidden_states, top_k_index, top_k_weights
    with role.style.context_around_forward(experts, role.mesh):
        found = layouts.arguments(experts, x, weights)
    if isinstance(found, str):
        role.fall_back(found)
        return role.theirs(x, ids, weights)
    group: Any = names.Named(role.group_name)
    return moe_all_reduce(x, ids, weights, group=group, **found).to(x.dtype)
