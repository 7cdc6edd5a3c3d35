"""The errors that distmm raises. A bad argument is a plain `ValueError` or `TypeError`."""

from collections.abc import Iterable


class DistmmError(RuntimeError):
    """The base of distmm's own errors."""


class PeerTimeoutError(DistmmError):
    """Another rank didn't take part in time, or has left. `ranks` holds the missing ones."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class MismatchError(DistmmError):
    """The ranks made different calls."""


class FallbackError(DistmmError):
    """`strict` is set, and the call would not take the fused kernel."""


class RegistrationError(DistmmError):
    """Two kernels claim the same operation and device, or a plug-in failed to load."""
