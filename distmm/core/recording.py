"""`record`: a count of the calls that ran, and of the layers that fell back."""

import io
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from distmm.kernels.call import dtype_name

_TABLE_WIDTH = 160

# The open records, which all threads share. The run loop asks only whether there are any.
OPEN: list["Record"] = []
_lock = threading.Lock()


class Entry(NamedTuple):
    """One line of a record: an operation's calls of one shape, or a layer that fell back."""

    name: str
    shapes: tuple[tuple[int, ...], ...] = ()  # of the operands, as they were passed
    dtype: torch.dtype | None = None
    kernel: type | None = None
    fallback: str | None = None  # the reason
    runs: int = 0


class Record:
    """Iterating gives its entries, in the order in which each first ran."""

    def __init__(self) -> None:
        self._runs: Counter[Entry] = Counter()

    def __iter__(self) -> Iterator[Entry]:
        with _lock:
            return iter([entry._replace(runs=runs) for entry, runs in self._runs.items()])

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        if not self:
            return "No call ran through distmm, and no layer fell back."
        # Few programs print a record, so the others needn't wait for these.
        from rich.console import Console
        from rich.table import Table

        table = Table(box=None, pad_edge=False)
        for title in (
            "operation or layer",
            "shapes",
            "dtype",
            "runs",
            "kernel",
            "fell back, since",
        ):
            table.add_column(title, overflow="fold", justify="right" if title == "runs" else "left")
        for entry in self:
            shapes = ", ".join(str(list(shape)) for shape in entry.shapes)
            dtype = dtype_name(entry.dtype) if entry.dtype else None
            kernel = entry.kernel.__name__ if entry.kernel else None
            table.add_row(entry.name, shapes, dtype, str(entry.runs), kernel, entry.fallback)
        text = io.StringIO()
        plain = Console(
            file=text, width=_TABLE_WIDTH, color_system=None, markup=False, force_jupyter=False
        )
        plain.print(table)
        return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


@contextmanager
def record() -> Iterator[Record]:
    """Count the calls that this process makes within the block, on any thread.

    Printing the result gives a table: each operation and shape, how often it ran, its kernel, and
    why any call or parallel layer fell back. It involves no other rank.
    """
    calls = Record()
    with _lock:
        OPEN.append(calls)
    try:
        yield calls
    finally:
        with _lock:
            OPEN.remove(calls)


def note(entry: Entry) -> None:
    with _lock:
        for calls in OPEN:
            calls._runs[entry] += 1
