"""Choosing a call's kernel, and saying why."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from distmm.errors import DistmmError, FallbackError
from distmm.kernels.call import MatmulCall, ReduceScatterCall
from distmm.kernels.collective import Collective, LinkKernel, link_of
from distmm.ops.arrays import as_tensors
from distmm.registry import REGISTRY, Device, KernelClass

_Function = TypeVar("_Function", bound=Callable[..., Any])

_explainers: dict[Callable[..., Any], Callable[..., "Explanation"]] = {}


@dataclass(frozen=True)
class Explanation:
    """Which kernel and transport a call takes."""

    operation: str
    device: Device
    kernel: KernelClass
    transport: str
    declined: tuple[tuple[KernelClass, str], ...]  # the more specific kernels, with their reasons
    fallback: bool  # whether `strict` refuses the call

    def __str__(self) -> str:
        lines = [
            f"{self.operation} on {self.device}",
            f"  kernel: {self.kernel.__qualname__}{' (a fallback)' if self.fallback else ''}",
            f"  transport: {self.transport}",
            *(f"  {kernel.__qualname__} declined: {reason}" for kernel, reason in self.declined),
        ]
        if self.fallback and not self.declined:
            lines.append("  no fused kernel is registered for this device")
        return "\n".join(lines)


def choose(operation: str, device: Device, call: MatmulCall) -> Explanation:
    """The most specific kernel that doesn't decline."""
    declined: list[tuple[KernelClass, str]] = []
    builtin_declined = False
    for entry in REGISTRY.candidates(operation, device):
        declines = getattr(entry.kernel, "declines", None)
        if reason := declines and declines(call):
            declined.append((entry.kernel, str(reason)))
            builtin_declined |= entry.builtin
            continue
        # A user's special case may decline in favour of the fused kernel: that is no fallback.
        unfused = entry.builtin and device.type == "gpu" and not entry.target.arch
        transport = _transport(entry.kernel, call)
        return Explanation(
            operation, device, entry.kernel, transport, tuple(declined), builtin_declined or unfused
        )
    reasons = "".join(f"; {kernel.__qualname__}: {reason}" for kernel, reason in declined)
    raise DistmmError(f"no kernel takes this {operation} on {device}{reasons}")


def permitted(choice: Explanation, strict: bool) -> KernelClass:
    if strict and choice.fallback:
        raise FallbackError(f"strict is set, and this call would fall back: {choice}")
    return choice.kernel


def explained_by(explainer: Callable[..., Explanation]) -> Callable[[_Function], _Function]:
    """`explainer` takes all the operation's arguments by name, with tensors for its arrays."""

    def decorate(function: _Function) -> _Function:
        _explainers[function] = explainer
        return function

    return decorate


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel and transport `function(*args, **kwargs)` takes, and why others declined.

    Runs nothing, and involves no other rank.
    """
    if not callable(function) or function not in _explainers:
        names = ", ".join(f"distmm.{operation.__name__}" for operation in _explainers)
        raise TypeError(f"function must be one of {names}, not {function!r}")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    names_of_arrays = ("a", "b", "bias", "out")
    tensors = as_tensors(*(arguments[name] for name in names_of_arrays))
    arguments.update(zip(names_of_arrays, tensors, strict=True))
    del arguments["out"]
    return _explainers[function](**arguments)


def _transport(kernel: KernelClass, call: MatmulCall) -> str:
    if not isinstance(call, ReduceScatterCall):
        return "none"
    if issubclass(kernel, LinkKernel):
        return link_of(call).fabric.name
    return (
        call.group._team.network.backend if issubclass(kernel, Collective) else "the kernel's own"
    )
