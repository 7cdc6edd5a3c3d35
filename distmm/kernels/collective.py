"""What the built-in reduce-scatter kernels have in common."""

from typing import Any

from distmm.group.link import Link
from distmm.kernels.call import ReduceScatterCall


class Collective:
    """A kernel that compares signatures as part of its own work, so needs no separate meeting."""


class LinkKernel(Collective):
    """A kernel that sends through the slots of the group's workspace."""

    @classmethod
    def declines(cls, call: ReduceScatterCall) -> str | None:
        return call.group._team.unlinked


def link_of(call: ReduceScatterCall) -> Link[Any]:
    link = call.group._team.link
    assert link is not None
    return link
