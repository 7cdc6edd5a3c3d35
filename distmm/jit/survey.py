"""Finds what kernels would take, by constructing them while nothing is loaded or allocated."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_noted: ContextVar[set[Hashable] | None] = ContextVar("noted", default=None)


@contextmanager
def taken() -> Iterator[set[Hashable]]:
    """Collects what is noted in the block. A kernel made there can't run, and must not be kept."""
    noted: set[Hashable] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def active() -> bool:
    return _noted.get() is not None


def note(demand: Hashable) -> None:
    if (noted := _noted.get()) is not None:
        noted.add(demand)
