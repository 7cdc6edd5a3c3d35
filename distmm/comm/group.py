"""The ranks that compute together."""

import copy
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from distmm.comm.communicator import Communicator
from distmm.registry import operation_of
from distmm.splits import chunk_counts

_Group = TypeVar("_Group", bound="Group")


class Group:
    """The ranks that compute together. `distmm.init` makes one; it is a context manager."""

    def __init__(self, communicator: Communicator, name: str = "") -> None:
        self._comm = communicator
        self._name = name

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def device(self) -> torch.device:
        return self._comm.device

    @property
    def name(self) -> str:
        """What the operators take. It is unique within this process."""
        return self._name

    @property
    def workspace_bytes(self) -> int:
        """The memory that this rank holds for its peers' partials."""
        link = self._comm.node_link
        return 0 if link is None else link.fabric.workspace_bytes

    def counts(self, n: int) -> list[int]:
        """Each rank's share of a length `n` by default: what `torch.chunk` gives."""
        try:
            n = n if isinstance(n, (int, torch.SymInt)) else operator.index(n)  # stays symbolic
        except TypeError:
            raise TypeError(f"n must be an integer, not {n!r}") from None
        if n < 0:
            raise ValueError(f"n must not be negative, but is {n}")
        return list(chunk_counts(n, self._comm.size))

    def prepare(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Get ready for `function(*args, **kwargs)`, and for the same call with any smaller M.

        Collective. It compiles and loads the kernels and grows the workspace, so that those calls
        may then be captured in CUDA graphs. It changes none of the arguments.
        """
        operation_of(function).preparation(self, args, kwargs).carry_out()

    def workspace_needed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
        """What `workspace_bytes` would be after that `prepare` on a new group.

        Runs nothing, and involves no other rank.
        """
        return int(operation_of(function).preparation(self, args, kwargs).workspace_bytes())

    def check(self) -> None:
        """Raise a fault that a finished call recorded. Doesn't wait."""
        self._comm.check()

    def synchronize(self) -> None:
        """Wait for the group's calls and the current stream, then `check`."""
        self._comm.synchronize()

    def close(self) -> None:
        """Release the group, with the other ranks, and raise a fault not yet reported.

        Graphs that captured its calls must not be replayed afterwards.
        """
        self._comm.close(abandon=False)

    def __enter__(self: _Group) -> _Group:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._comm.close(abandon=kind is not None)

    def __repr__(self) -> str:
        state = ", closed" if self._comm.closed else ""
        return f"Group(rank={self.rank}, size={self.size}, device={self.device}{state})"


def dry(group: Group) -> Group:
    """The same rank on its communicator's `dry` link, if it has one."""
    twin = copy.copy(group)
    twin._comm = group._comm.dry or group._comm
    return twin


def communicator(group: Any) -> Communicator:
    """The working parts behind a group. This is the package's one way to them."""
    if not isinstance(group, Group):
        raise TypeError(f"group must be what distmm.init returns, not {type(group).__name__}")
    return group._comm
