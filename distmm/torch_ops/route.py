"""An operation's public function, which takes each call by the shortest way that is right for it.

A plain call goes straight to the run loop. One that needs gradients goes through autograd, and
one that the compiler or a dispatch mode must see goes through the operator.
"""

import functools
import inspect
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch as modes

from distmm.comm.group import Group, communicator
from distmm.comm.names import Named
from distmm.comm.start import group_named
from distmm.core import arrays, checks
from distmm.core.operation import Given, Operation
from distmm.core.plan import key_of, run
from distmm.registry import OPERATIONS
from distmm.torch_ops import autograd, operators, writers

_Function = TypeVar("_Function", bound=Callable[..., Any])

_autocasting = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing = torch._C._is_tracing
_included, _PRE_DISPATCH = torch._C._dispatch_tls_is_dispatch_key_included, DispatchKey.PreDispatch
_transforming = torch._C._are_functorch_transforms_active


def defines(operation: type[Operation]) -> Callable[[_Function], _Function]:
    """Makes the function and the operator from a `def` that is a signature and a docstring."""

    def decorate(declared: _Function) -> _Function:
        for each in (operation, *operation.variants):
            each.complete(inspect.signature(declared))
            operators.define(each)
        if "writer" in operation.arguments:
            writers.define(operation)
        resolve = operation.resolve

        def enter(given: Given) -> Any:
            chosen = resolve(given)
            # Globals are read faster than torch's C++ state. The modes include pre-dispatch ones.
            watched = is_dynamo_compiling() or modes._is_in_torch_dispatch_mode or _dispatch_modes()
            watched = watched or profiler._is_profiler_enabled or forward_ad._current_level >= 0
            if not (watched or _autocasting() or _tracing() or _transforming()):
                key = key_of(chosen, given)
                if key is not None and type(given.get("group")) is not Named:
                    return chosen.pack(given, run(chosen, given, key))
            return chosen.pack(given, _route(chosen, given))

        function = _by_name(operation.signature, enter)
        function.__defaults__, function.__kwdefaults__ = declared.__defaults__, operation.defaults
        OPERATIONS[functools.update_wrapper(function, declared)] = operation
        return cast(_Function, function)

    return decorate


def _by_name(signature: inspect.Signature, enter: Callable[[Given], Any]) -> Any:
    """A function of those parameters that passes them on in a dict, faster than `**kwargs` can."""
    bare = [inspect.Parameter(p.name, p.kind) for p in signature.parameters.values()]
    entries = ", ".join(f"{name!r}: {name}" for name in signature.parameters)
    source = f"lambda enter: lambda {str(inspect.Signature(bare))[1:-1]}: enter({{{entries}}})"
    return eval(compile(source, __file__, "eval"), globals())(enter)


def _route(operation: type[Operation], given: Given) -> list[Any]:
    if operation.collective and not isinstance(given["group"], (Group, Named)):
        communicator(given["group"])
    if not isinstance(given[operation.lead], Tensor):
        return _untraced(_on_other_arrays, operation, given)
    tensors = arrays.as_tensors(operation.arrays, given)
    if is_dynamo_compiling() or _autocasting():
        tensors = operation.autocast(tensors)
    results = _on_tensors(operation, tensors)
    for i, out in enumerate(_outs(operation, given)):
        results[i] = results[i] if out is None else out
    return results


def _on_other_arrays(operation: type[Operation], given: Given) -> list[Any]:
    """NumPy's or CuPy's."""
    with arrays.stream_of(given[operation.lead], operation.lead):
        results = _on_tensors(operation, arrays.as_tensors(operation.arrays, given))
        pairs = zip_longest(results, _outs(operation, given))
        return [arrays.given_back(x, given[operation.lead], out) for x, out in pairs]


def _on_tensors(operation: type[Operation], given: Given) -> list[Any]:
    tensors = arrays.leaves([given[name] for name in (*operation.arrays, "out")])
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    compiling = torch.compiler.is_compiling()
    # With gradients or autocast, torch handles subclasses and `vmap` around the operator.
    lenient = compiling or tracked or _autocasting()
    unusual = not compiling and (_transforming() or forward_ad._current_level >= 0)
    if unusual:
        autograd.refuse_transforms(operation, tensors, lenient)
    for name in ("out", "writer"):
        if tracked and given.get(name) is not None:
            raise ValueError(f"{name} can't be used with tensors that require gradients")
    seen = compiling or (unusual and lenient) or _dispatch_modes() or _tracing()
    seen = seen or (modes._is_in_torch_dispatch_mode and _included(_PRE_DISPATCH))
    if given.get("writer") is not None and not (seen and writers.takes(given["writer"])):
        return _untraced(_eagerly, operation, given, False)
    if seen or any(lenient or arrays.wrapped(x) for x in tensors if type(x) not in arrays.PLAIN):
        return _by_operator(operation, given)
    return _eagerly(operation, given, tracked)


def _eagerly(operation: type[Operation], given: Given, tracked: bool) -> list[Any]:
    if isinstance(given.get("group"), Named):
        given = given | {"group": group_named(given["group"].name, given[operation.lead].device)}
    step = autograd.run_tracked if tracked else run
    if not profiler._is_profiler_enabled:
        return step(operation, given)
    inputs = [given[name] for name in operation.arrays]
    with torch._C._profiler._RecordFunctionFast(f"distmm::{operation.name}", inputs):
        return step(operation, given)


def _by_operator(operation: type[Operation], given: Given) -> list[Any]:
    # The dispatcher would take a tensor on the meta device as a request for shapes alone.
    a, group = given[operation.lead], given.get("group")
    known = group.device if isinstance(group, Group) and a.is_meta else None
    checks.check_arrays(operation.arrays, given, known)
    checks.check_device(operation.lead, a)
    outs = _outs(operation, given)
    call = operators.call if given.get("writer") is None else writers.call
    results = call(operation, operation.for_operator(operation.converted(given)))
    for i, out in enumerate(outs):
        if out is not None and out is not results[i]:
            checks.check_out(out, results[i].shape, results[i].dtype, a.device, operation.lead)
            results[i] = out.copy_(results[i])
    return results


def _outs(operation: type[Operation], given: Given) -> list[Any]:
    return [] if given["out"] is None else operation.outs(given)


def _untraced(function: Callable[..., list[Any]], *args: Any) -> list[Any]:
    return (torch.compiler.disable(function) if is_dynamo_compiling() else function)(*args)
