"""Keeps a compiled graph's collectives as the program has them.

A compiler that dropped one, repeated it or moved it past another could choose differently on each
rank, since their sizes may differ. An effect forbids that: it chains the collectives of each pass
by a token.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.utils.checkpoint import _CachingTorchDispatchMode

from distmm.torch_ops import checkpoints

_library = torch.library.Library("distmm", "FRAGMENT")


def keep_in_order(name: str, operator: Any) -> None:
    _library._register_effectful_op(name, EffectType.ORDERED)
    operator.register_torch_dispatch(_CachingTorchDispatchMode, checkpoints.overrule_policy)


def note_traced(operator: Any) -> None:
    """For a fake kernel. Inductor is slow to import, but is there by now if it is to be used."""
    checkpoints.save_traced_node()
    if lowering := sys.modules.get("torch._inductor.lowering"):
        lowering.lowerings[operator._opoverload] = partial(_lower, lowering, operator._opoverload)


def _lower(lowering: Any, overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor files an effect's order under a name that its scheduler never looks up."""
    graph = lowering.V.graph
    start, previous = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
    results = lowering.fallback_handler(overload, add_to_fallback_set=False)(*args, **kwargs)
    for step in graph.operations[start:]:
        if previous is not None and getattr(step, "op_overload", None) is overload:
            graph.additional_buffer_deps[step.get_operation_name()].add(previous.get_name())
    return results
