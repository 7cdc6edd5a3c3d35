"""Choosing a call's kernel, and saying why."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distmm.errors import DistmmError, FallbackError
from distmm.jit import survey
from distmm.kernels.call import FP8, GroupCall, MatmulCall
from distmm.kernels.collective import Collective, LinkKernel, link_of
from distmm.ops import arrays
from distmm.registry import REGISTRY, Device, KernelClass

_Function = TypeVar("_Function", bound=Callable[..., Any])

_explainers: dict[Callable[..., Any], tuple[Callable[..., "Explanation"], tuple[str, ...]]] = {}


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
        if call.dtype == FP8 and not getattr(entry.kernel, "takes_fp8", False):
            declined.append((entry.kernel, "it doesn't set takes_fp8"))
            continue
        if call.writer and not getattr(entry.kernel, "takes_writer", False):
            declined.append((entry.kernel, "it doesn't set takes_writer"))
            continue
        if reason := declines and declines(call):
            declined.append((entry.kernel, str(reason)))
            builtin_declined |= entry.builtin
            continue
        # A user's special case may decline in favour of the fused kernel: that is no fallback.
        unfused = entry.builtin and device.type == "gpu" and not entry.target.arch
        transport = _transport(entry.kernel, call)
        choice = Explanation(
            operation, device, entry.kernel, transport, tuple(declined), builtin_declined or unfused
        )
        return _with_first_step(choice, call) if entry.builtin else choice
    reasons = "".join(f"; {kernel.__qualname__}: {reason}" for kernel, reason in declined)
    if call.writer:
        reasons += (
            ". A writer is part of distmm's own kernel, which needs a Hopper or Blackwell GPU"
        )
    raise DistmmError(f"no kernel takes this {operation} on {device}{reasons}")


def _with_first_step(choice: Explanation, call: Any) -> Explanation:
    """A kernel made of other operations is the best there is on a CPU and across nodes."""
    first_step = getattr(choice.kernel, "first_step", None)
    if first_step is None:
        return choice
    inner = first_step(call)
    fallback = inner.fallback or (choice.fallback and not call.group._team.node_by_node)
    declined = choice.declined + tuple(x for x in inner.declined if x not in choice.declined)
    return replace(choice, transport=inner.transport, declined=declined, fallback=fallback)


def permitted(choice: Explanation, strict: bool) -> KernelClass:
    if strict and choice.fallback:
        raise FallbackError(f"strict is set, and this call would fall back: {choice}")
    if survey.active() and not choice.kernel.__module__.startswith("distmm."):
        return _Unmade
    return choice.kernel


class _Unmade:
    """Stands for a user's kernel in a survey, since its constructor may do anything."""

    def __init__(self, call: MatmulCall) -> None:
        pass


def explained_by(
    explainer: Callable[..., Explanation], lists: tuple[str, ...] = ()
) -> Callable[[_Function], _Function]:
    """`explainer` takes all the operation's arguments by name, with tensors for its arrays."""

    def decorate(function: _Function) -> _Function:
        _explainers[function] = explainer, lists
        return function

    return decorate


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel and transport `function(*args, **kwargs)` takes, and why others declined.

    Runs nothing of the call, and involves no other rank.
    """
    arguments = bind(function, args, kwargs)
    return _explainers[function][0](**with_tensors(function, arguments))


def bind(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operation's arguments, by name."""
    if not callable(function) or function not in _explainers:
        names = ", ".join(f"distmm.{operation.__name__}" for operation in _explainers)
        raise TypeError(f"function must be one of {names}, not {function!r}")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def with_tensors(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The same without `out`, and with tensors for the arrays."""
    arguments = {name: value for name, value in arguments.items() if name != "out"}
    given = {name: arguments[name] for name in arrays.NAMES if name in arguments}
    return arguments | arrays.as_tensors(given, _explainers[function][1])


def _transport(kernel: KernelClass, call: MatmulCall) -> str:
    if not isinstance(call, GroupCall):
        return "none"
    if issubclass(kernel, LinkKernel):
        return link_of(call).fabric.name
    return (
        call.group._team.network.backend if issubclass(kernel, Collective) else "the kernel's own"
    )
