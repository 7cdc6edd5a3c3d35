"""What the built-in collective kernels have in common."""

from collections.abc import Callable
from typing import Any

from distmm.comm.link import Link
from distmm.kernels.call import GroupCall


class Collective:
    """A kernel that compares signatures as part of its own work, so needs no separate barrier."""

    takes_fp8 = True


class LinkKernel(Collective):
    """A kernel that sends through the group's workspace."""

    @classmethod
    def declines(cls, call: Any) -> str | None:
        unlinked: str | None = call.group._team.unlinked
        return unlinked


def link_of(call: GroupCall) -> Link[Any]:
    link = call.group._team.link
    assert link is not None
    return link


def after_barrier(call: GroupCall, kernel: Callable[..., None] | None) -> Callable[..., None]:
    """Compares the ranks' calls, and then runs a kernel that doesn't, if there is any work."""

    def wait_and_run(*tensors: Any, **named: Any) -> None:
        team = call.group._team
        team.barrier(call.signature)
        if kernel is not None and not team.rehearsing:
            kernel(*tensors, **named)

    return wait_and_run
