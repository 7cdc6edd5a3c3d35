"""The tests' one way to a tile or a protocol that distmm wouldn't choose for their sizes."""

from contextlib import contextmanager
from dataclasses import replace

from distmm.kernels.spec import Kernel
from distmm.registry import REGISTRY


@contextmanager
def forcing(**choices):
    """Within it, every built-in kernel class is replaced by its `forcing(**choices)`."""
    before = REGISTRY._entries
    REGISTRY._entries = {
        key: replace(entry, kernel=entry.kernel.forcing(**choices))
        if issubclass(entry.kernel, Kernel)
        else entry
        for key, entry in before.items()
    }
    REGISTRY.version += 1
    try:
        yield
    finally:
        REGISTRY._entries = before
        REGISTRY.version += 1
