"""The one loop that runs every call: find its plan, allocate its results, launch."""

import math
from collections.abc import Hashable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from distmm.comm import faults
from distmm.comm.communicator import keep
from distmm.comm.group import Group, communicator
from distmm.comm.memory import SharingError
from distmm.core import arrays, overlap
from distmm.jit.streams import capturing
from distmm.registry import REGISTRY

if TYPE_CHECKING:
    from distmm.core.operation import Given, Operation

Tensor = torch.Tensor

_local_plans: dict[Hashable, Any] = {}


class Plan:
    """A checked call with its kernels loaded. A call with the same key skips all that."""

    def __init__(self, operation: "type[Operation]", given: "Given") -> None:
        self.checked = checked = operation.check(given)
        self.launch = checked.load(given.get("group"))
        device = given["a"].device
        # Microseconds faster than torch.empty with keywords.
        self.allocators = [
            partial(_prototype(result.dtype, device).new_empty, *result.shape)
            for result in checked.results
        ]

    def with_outs(self, given: "Given") -> list[Tensor]:
        outs = self.checked.outs(given)
        outs += [None] * (len(self.allocators) - len(outs))
        overlap.check_outs(self.checked, given, outs)
        torch.autograd.graph.increment_version([out for out in outs if out is not None])
        return [
            new() if out is None else out for new, out in zip(self.allocators, outs, strict=True)
        ]


def key_of(operation: "type[Operation]", given: "Given") -> Any:
    """All that a call's plan depends on, or None if a kernel can't take its arrays as they are."""
    key = [operation, REGISTRY.version, operation.options_in(given)]
    try:
        for array in operation.arrays_in(given):
            key.append(array if array is None else _traits(array))
        if given["out"] is not None:
            _traits(given["out"])
    except _NotPlain:
        return None
    for name, convert, freeze in operation.frozen:
        if (value := given[name]) is not None:
            value = given[name] = convert(name, value)
            key.append((name, freeze(value)))
    return tuple(key)


def run(operation: "type[Operation]", given: "Given", key: Any = None) -> list[Tensor]:
    """The call's results. With no `key`, this first makes the tensors plain."""
    if key is None and (key := key_of(operation, given)) is None:
        given = given | arrays.made_plain(operation.arrays, given)
        key = key_of(operation, given | {"out": None})
    comm = communicator(given["group"]) if operation.collective else None
    plans = _local_plans if comm is None else comm.plans
    try:
        plan = kept = plans.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        plan = kept = None
    if plan is None:
        plan = keep(plans, key, Plan(operation, given))
    results = [new() for new in plan.allocators] if given["out"] is None else plan.with_outs(given)
    if comm is None:
        plan.launch(given, results)
        return results
    try:
        if kept is None and comm.dry is not None and not capturing(comm.device.index):
            # One thread drives all ranks. Loading a kernel of torch's or making room could wait
            # for the GPU, which it must not once a kernel waits for a rank that is yet to come.
            spares = overlap.sparing_inputs(plan.checked, given, results)
            comm.run(plan.checked.load(Group(comm.dry)), given, spares)
        comm.run(plan.launch, given, results)
    except SharingError as error:  # the ranks have lost their link, and all make the call again
        comm.fall_back(str(error))
        comm.warn_of_fallback()
        return run(operation, given, key)
    except faults.FAULTS:
        for result in results:
            result.fill_(math.nan)
        raise
    return results


class _NotPlain(Exception):
    pass


def _traits(array: Any) -> Any:
    if type(array) in arrays.PLAIN:
        if array.is_neg() or (array.requires_grad and torch.is_grad_enabled()):
            raise _NotPlain
        return array.shape, array.dtype, array.device, array.layout
    if type(array) not in (list, tuple):
        raise _NotPlain
    return tuple([item if item is None else _traits(item) for item in array])


@cache
def _prototype(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)
