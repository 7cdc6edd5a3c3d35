"""Bounded waits on the host."""

import os
import time
from collections.abc import Iterator

_YIELD_SECONDS = 0.002
_LONGEST_SLEEP = 0.005


def polls(timeout: float) -> Iterator[None]:
    """Yield once for each poll until the timeout, leaving the core to other ranks in between."""
    yield
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        if waited < _YIELD_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 32, _LONGEST_SLEEP))
        yield
    yield  # this process may itself have been held up since its last poll
