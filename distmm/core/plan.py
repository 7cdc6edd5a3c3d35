"""The one loop that runs every call: find its plan, allocate its results, launch."""

import copy
import math
from collections import OrderedDict
from collections.abc import Hashable
from functools import lru_cache, partial
from itertools import accumulate, filterfalse, zip_longest
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.communicator import keep
from distmm.comm.group import communicator, dry
from distmm.comm.memory import SharingError
from distmm.core import arrays, checks, choice, overlap, recording
from distmm.core.arrays import PLAIN, map_leaves
from distmm.core.recording import OPEN as OPEN_RECORDS
from distmm.jit.streams import capturing
from distmm.registry import REGISTRY

if TYPE_CHECKING:
    from distmm.core.operation import Given, Operation


_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_local_plans: dict[Hashable, Any] = OrderedDict()
# The addresses and strides at which a plan's `out` overlaps nothing.
_apart: dict[Hashable, Any] = OrderedDict()


class Plan:
    """A checked call with its kernels loaded. A call with the same key skips all that."""

    _entry: recording.Entry | None = None

    def __init__(self, checked: "Operation", given: "Given") -> None:
        self.checked = checked
        self.launch, device = checked.load(given.get("group")), given[checked.lead].device
        self._token = object()  # stands for it in `_apart`, which must not keep it alive
        self.allocators = [_allocator(x.shape, x.dtype, device) for x in checked.results]

    def with_outs(self, given: "Given") -> list[Tensor]:
        checked, results = self.checked, self.checked.outs(given)
        tensors = arrays.leaves(type(checked).arrays_and_out_in(given))
        places = self._token, *[(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
        if places not in _apart:
            overlap.check_outs(checked, given, results)
            keep(_apart, places, None)
        if len(self.allocators) == 1 and results[0] is not None:
            torch._C._increment_version(results)
            return results
        torch._C._increment_version(arrays.leaves(results))
        return [new() if x is None else x for new, x in zip_longest(self.allocators, results)]

    def entry(self, given: "Given") -> recording.Entry:
        """What a record says of the call that has just run."""
        group = given.get("group")
        link = group and communicator(group).node_link
        # Once the workspace has failed to grow, the same plan may run in another way each time.
        settled = link is None or link.fabric.refusal is None
        if settled and self._entry is not None:
            return self._entry
        checked = copy.copy(self.checked)  # `call` writes to it, and threads share the plan
        taken = choice.of_call(checked.call(group))
        operands = arrays.leaves([given[name] for name, x in checked.arrays.items() if x.required])
        entry = recording.Entry(
            checked.name,
            tuple([tuple(operand.shape) for operand in operands]),
            operands[0].dtype,
            taken.kernel,
            choice.why_it_falls_back(taken),
        )
        self._entry = entry if settled else None
        return entry


def key_of(operation: "type[Operation]", given: "Given") -> Any:
    """All that a call's plan depends on, or None if a kernel can't take its arrays as they are."""
    key = [operation, REGISTRY.version, operation.options_in(given)]
    if not _add_traits(key, operation.arrays_and_out_in(given)):
        return None
    for name, convert, freeze in operation.frozen:
        if (value := given[name]) is not None:
            value = given[name] = convert(name, value)
            key += name, freeze(value)
    return tuple(key)


def _add_traits(key: list[Any], values: Any) -> bool:
    for x in values:
        if x is None:
            key.append(None)
        elif type(x) in PLAIN:
            if x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                return False
            key += x.shape, x.dtype, x.layout, x.get_device() if x.is_cuda else x.device
        elif type(x) in (list, tuple) and _add_traits(key, x):
            key += list, len(x)
        else:
            return False
    return True


def get(operation: "type[Operation]", given: "Given", key: Any, plans: Any) -> Plan:
    """The key's plan, which is made and kept if there is none."""
    if plan := _find(plans, key):
        return plan
    if given["out"] is not None:  # calls that differ only in `out` share a plan, and so its kernels
        bare = given | {"out": None}
        plan = get(operation, bare, key_of(operation, bare), plans)
        for result, out in zip(plan.checked.results, operation.outs(given), strict=False):
            if out is not None:
                device = given[lead := operation.lead].device
                checks.check_out(out, result.shape, result.dtype, device, lead)
        return keep(plans, key, plan)
    # Without its shapes and counts, the key finds the first plan for such a call at any size.
    sizeless = key and (key[:3], *filterfalse(tuple.__instancecheck__, key))
    if first := _find(plans, sizeless):
        return keep(plans, key, Plan(first.checked.resized(given), given))
    return keep(plans, key, keep(plans, sizeless, Plan(operation.check(given), given)))


def _find(plans: dict[Hashable, Plan], key: Any) -> Plan | None:
    try:
        return plans.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        return None


def run(
    operation: "type[Operation]", given: "Given", key: Any = None, recorded: bool = True
) -> list[Tensor]:
    """The call's results. With no `key`, this first makes the tensors plain."""
    if key is None and (key := key_of(operation, given)) is None:
        given = operation.converted(given) | arrays.made_plain(operation.arrays, given)
        key = key_of(operation, given | {"out": map_leaves(Tensor.resolve_neg, given["out"])})
    comm = communicator(given["group"]) if operation.collective else None
    plans = _local_plans if comm is None else comm.plans
    plan, shared = _find(plans, key), None
    if plan is None:
        if comm is not None and comm.dry is not None and not capturing(comm.device.index):
            shared = comm.dry.link  # all ranks are in this process
        if shared is not None:
            shared.fabric.catch_up(shared.timeout)
        plan = get(operation, given, key, plans)
    if given["out"] is not None:
        results = plan.with_outs(given)
    else:
        new = plan.allocators
        results = [new[0]()] if len(new) == 1 else [each() for each in new]
    if comm is None:
        plan.launch(given, results)
        if OPEN_RECORDS and recorded:
            recording.note(plan.entry(given))
        return results
    try:
        if shared is None:
            comm.run(plan.launch, given, results)
        else:
            # Loading a kernel of torch's or making room could wait for the GPU, which this
            # process must not do once a kernel waits for a rank that is yet to come.
            spares = overlap.sparing_inputs(plan.checked, given, results)
            comm.run(plan.checked.load(dry(given["group"])), given, spares)
            shared.fabric.meet(shared.timeout)
            comm.run(plan.launch, given, results)
            shared.fabric.catch_up(shared.timeout)
    except SharingError as error:  # the workspace can't grow, and all ranks make the call again
        comm.warn_of_fallback(f"for this call, {error}")
        with comm.falling_back(str(error)):
            return run(operation, given, key, recorded)
    except faults.FAULTS:
        for result in results:
            result.fill_(math.nan)
        raise
    if OPEN_RECORDS and recorded:
        recording.note(plan.entry(given))
    return results


@lru_cache(16)
def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """Microseconds faster than `torch.empty`. The way that inductor uses takes the current GPU."""
    if (index := device.index) is None or 0 in shape:
        return partial(torch.empty(0, dtype=dtype, device=device).new_empty, *shape)
    strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1]
    general = partial(torch.empty, shape, dtype=dtype, device=device)
    return lambda: _empty_on_gpu(shape, strides, dtype) if _current_gpu() == index else general()
