"""Choosing a call's kernel from the registry, and saying why."""

from dataclasses import dataclass, replace
from typing import Any

from distmm.comm import faults
from distmm.comm.devices import describe
from distmm.errors import DistmmError, FallbackError
from distmm.kernels import windows
from distmm.kernels.call import GroupCall, MatmulCall, ReduceScatterCall, changed
from distmm.kernels.spec import Barrier, Collective, Kernel, KernelSpec, LinkKernel
from distmm.registry import REGISTRY, Device, KernelClass, Registration

# Each with its reason, and whether it has the flags to be offered the call.
Declined = list[tuple[Registration, str, bool]]


@dataclass(frozen=True)
class Explanation:
    """Which kernel and transport a call takes."""

    operation: str
    device: Device
    kernel: Any  # its class; None if every kernel declines, so that the call would raise
    transport: str
    declined: tuple[tuple[KernelClass, str], ...]  # the more specific kernels, with their reasons
    fallback: bool  # whether `strict` refuses the call

    def __str__(self) -> str:
        name = self.kernel and self.kernel.__qualname__ + " (a fallback)" * self.fallback
        lines = [
            f"{self.operation} on {self.device}",
            f"  kernel: {name or 'none takes this call'}",
            f"  transport: {self.transport}",
            *(f"  {kernel.__qualname__} declined: {reason}" for kernel, reason in self.declined),
        ]
        if self.fallback and not self.declined:
            lines.append("  no fused kernel is registered for this device")
        return "\n".join(lines)


def specify(call: MatmulCall, strict: bool = False) -> KernelSpec:
    """The chosen kernel's spec, within whatever it needs to serve the call."""
    device, entry, declined = chosen = _choose(call)
    if strict and (choice := _explain(call, *chosen)).fallback and choice.kernel:
        raise FallbackError(f"strict is set, and this call would fall back: {choice}")
    if entry is None:
        reasons = "".join(f"; {other.kernel.__qualname__}: {why}" for other, why, _ in declined)
        if call.writer:
            reasons += (
                ". A writer is part of distmm's own kernel, which needs a Hopper or Blackwell GPU"
                + ", and ranks that map each other's memory" * isinstance(call, GroupCall)
            )
        raise DistmmError(f"no kernel takes this {call.operation} on {device}{reasons}")
    kernel = entry.kernel
    if isinstance(call, GroupCall):
        call = changed(call, signature=faults.extend(call.signature, kernel=kernel.__qualname__))
    if call.empty:
        return KernelSpec(Barrier, call)
    spec = kernel.specify(call) if issubclass(kernel, Kernel) else KernelSpec(kernel, call)
    if isinstance(call, GroupCall) and not issubclass(kernel, Collective):
        return KernelSpec(Barrier, call, parts=(spec,))
    if isinstance(call, ReduceScatterCall) and issubclass(kernel, LinkKernel) and not call.writer:
        return windows.within_limit(spec)
    return spec


def explain(call: MatmulCall) -> Explanation:
    return _explain(call, *_choose(call))


def _explain(call: MatmulCall, device: Device, entry: Any, declined: Declined) -> Explanation:
    reasons = tuple((other.kernel, reason) for other, reason, _ in declined)
    if entry is None:
        return Explanation(call.operation, device, None, "none", reasons, True)
    # A user's special case may decline in favour of the fused kernel: that is no fallback.
    fallback = any(other.builtin and offered for other, _, offered in declined)
    fallback |= entry.builtin and device.type == "gpu" and not entry.target.arch
    transport = _transport(entry.kernel, call)
    choice = Explanation(call.operation, device, entry.kernel, transport, reasons, fallback)
    # A kernel that is made of others knows better how good it is, and how its data travels.
    amend = getattr(entry.kernel, "amend", None) if entry.builtin else None
    return amend(choice, call) if amend else choice


def with_first_part(choice: Explanation, inner: Explanation, call: GroupCall) -> Explanation:
    """A kernel made of other operations is the best there is on a CPU and across nodes."""
    fallback = inner.fallback or (choice.fallback and not call.comm.node_by_node)
    declined = choice.declined + tuple(x for x in inner.declined if x not in choice.declined)
    return replace(choice, transport=inner.transport, declined=declined, fallback=fallback)


def _choose(call: MatmulCall) -> tuple[Device, Registration | None, Declined]:
    """The most specific kernel that doesn't decline."""
    device = call.comm.target if isinstance(call, GroupCall) else describe(call.device)
    declined: Declined = []
    flags = call.flags
    for entry in REGISTRY.candidates(call.operation, device):
        lacking = flags and [flag for flag in flags if not getattr(entry.kernel, flag, False)]
        declines = getattr(entry.kernel, "declines", None)
        reason = f"it doesn't set {lacking[0]}" if lacking else declines and declines(call)
        if not reason:
            return device, entry, declined
        declined.append((entry, str(reason), not lacking))
    return device, None, declined


def _transport(kernel: KernelClass, call: MatmulCall) -> str:
    if not isinstance(call, GroupCall):
        return "none"
    if issubclass(kernel, LinkKernel) and call.comm.link is not None:
        return call.comm.link.fabric.name
    return call.comm.network.backend if issubclass(kernel, Collective) else "the kernel's own"
