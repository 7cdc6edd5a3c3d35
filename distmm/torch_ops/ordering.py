"""Keeps a compiled graph's collectives as the program has them.

A compiler that dropped one, repeated it or moved it past another could choose differently on each
rank, since their sizes may differ. An effect forbids that, but torch then fails on an operator
that a checkpoint within the graph would recompute, so those are marked to be saved.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

_library = torch.library.Library("distmm", "FRAGMENT")


def keep_in_order(name: str, operator: Any) -> None:
    _library._register_effectful_op(name, EffectType.ORDERED)
    operator.register_torch_dispatch(_CachingTorchDispatchMode, _overrule_policy)


def save_traced_node() -> None:
    """For a fake kernel. torch 2.11 marks a checkpoint's nodes in this way, with no policy."""
    marks = traceback.get_current_meta()
    if "recompute" in marks:
        marks["recompute"] = CheckpointPolicy.MUST_SAVE


def _overrule_policy(mode: Any, operator: Callable[..., Any], *call: Any) -> Any:
    policy = mode.policy_fn
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        mode.policy_fn = lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(operator, *call)
    finally:
        mode.policy_fn = policy
