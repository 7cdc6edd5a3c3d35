"""A row-parallel linear layer as one `matmul_all_reduce`."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from distmm.comm import names
from distmm.core import arrays, fallbacks
from distmm.nn import fused
from distmm.ops.all_reduce import matmul_all_reduce
from distmm.transformers import fp8, reports

_ROLE = "_distmm_rowwise"


class _Role(NamedTuple):
    mesh: DeviceMesh
    group_name: str
    style: Any
    takes_shards: bool  # whether a plain input is this rank's share of the features already
    theirs: Callable[..., Any]
    fall_back: fallbacks.FallBack


def take_over(layer: nn.Module, mesh: DeviceMesh, style: Any, is_fp8: bool) -> None:
    """`layer` has the style's forward pass, which stays for the calls that ours can't take."""
    if mesh.ndim != 1 or style.output_layouts != Replicate() or not style.use_local_output:
        reason = "its style doesn't sum over a 1-D mesh into a plain tensor on every rank"
        reports.on_each_call(layer, mesh, reason)
        return
    group_name, fall_back = names.of_process_group(mesh.get_group()), reports.reporter(layer, mesh)
    takes_shards = style.input_layouts == Shard(-1)
    setattr(layer, _ROLE, _Role(mesh, group_name, style, takes_shards, layer.forward, fall_back))
    layer.forward = MethodType(_fp8_forward if is_fp8 else _forward, layer)


def _forward(layer: nn.Linear, input: Any) -> Any:
    role, weight, bias = getattr(layer, _ROLE), layer.weight, layer.bias  # they may be computed
    if not fused.has_rowwise_parameters(weight, bias, role.mesh):
        role.fall_back("its parameters are quantised, or are not sharded as its style shards them")
        return role.theirs(input)
    if not (isinstance(input, DTensor) or arrays.dispatchable(input)) or input.ndim < 2:
        role.fall_back("its input is not a plain tensor or a DTensor of 2 dimensions or more")
        return role.theirs(input)
    group: Any = names.Named(role.group_name)
    own = _own_features(layer, input, role)
    return matmul_all_reduce(own, fused.local(weight).T, group, bias=fused.local(bias))


def _fp8_forward(layer: nn.Linear, input: Any) -> Any:
    role = getattr(layer, _ROLE)
    if fp8.obstacle(layer, input.to_local() if isinstance(input, DTensor) else input):
        return role.theirs(input)  # which reaches the layer's own product, and that reports
    group: Any = names.Named(role.group_name)
    return matmul_all_reduce(group=group, **fp8.arguments(layer, _own_features(layer, input, role)))


def _own_features(layer: nn.Linear, x: Tensor, role: _Role) -> Tensor:
    if isinstance(x, DTensor) or not role.takes_shards:
        (x,), _ = role.style.transform_inputs_pre_forward(layer, (x,), {}, role.mesh)
    return x.to_local() if isinstance(x, DTensor) else x
