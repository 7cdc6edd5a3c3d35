"""Tells `record` of the layers that keep transformers' own path."""

import functools
import traceback
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from distmm.comm import names
from distmm.core import fallbacks

MISSCALED = "its packed shards end within FP8 blocks, which transformers then scales wrongly"
_PATH = "transformers' own path"
_PARALLEL = "_distmm_parallel"


def reporter(layer: nn.Module, mesh: DeviceMesh | None) -> fallbacks.FallBack:
    """For use while a style is being applied to the layer."""
    group_name = None
    if mesh is not None and mesh.ndim == 1:
        group_name = names.of_process_group(mesh.get_group())
    return fallbacks.reporter(_name_of(layer), _PATH, group_name, loud=(MISSCALED,))


def on_each_call(layer: nn.Module, mesh: DeviceMesh | None, reason: str) -> None:
    theirs, fall_back = layer.forward, reporter(layer, mesh)

    @functools.wraps(theirs)
    def forward(*args: Any, **kwargs: Any) -> Any:
        fall_back(reason)
        return theirs(*args, **kwargs)

    layer.forward = forward


def for_parallel_experts(experts: nn.Module, mesh: DeviceMesh) -> fallbacks.FallBack:
    """From now on `of_experts` leaves this layer out, so that a call is counted once."""
    setattr(experts, _PARALLEL, True)
    return reporter(experts, mesh)


def of_experts(experts: nn.Module, reason: str) -> None:
    if not hasattr(experts, _PARALLEL):
        _of_class(type(experts).__name__, reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _of_class(name: str, reason: str) -> None:
    """For a layer that no style is applied to, so that neither its path nor a group is known."""
    fallbacks.note(name, reason)


def _name_of(layer: nn.Module) -> str:
    """Its path from the model, which transformers and peft know but don't tell a style."""
    for frame, _ in traceback.walk_stack(None):
        theirs = frame.f_globals.get("__name__", "").startswith(("transformers.", "peft."))
        if theirs and isinstance(model := frame.f_locals.get("model"), nn.Module):
            return fallbacks.path_of(layer, model)
    return type(layer).__name__
