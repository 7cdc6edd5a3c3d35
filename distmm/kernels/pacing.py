"""Which of an all-gather's sends can go beside the arithmetic, and when. Times are in cycles."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from distmm.kernels.chunks import LONGEST_BURST, Pass

# Beside a busy mainloop, about what a warp takes: to move a chunk to one peer, to store it to one
# more, and to see a burst land.
MOVE_CYCLES, STORE_CYCLES, LANDING_CYCLES = 4000, 600, 8000
# A block's warps that send while the others multiply.
SENDERS = 2
# Sending by panels must take at least this many chunks off the urgent sends, to be worth its waits.
LEAST_SAVED = 1024
_LATEST = 2**30


class Schedule(NamedTuple):
    urgent: list[Pass]  # for all warps, before the first tile
    paced: list[Pass]
    burst: int  # chunks, in the paced passes


def schedule(
    first_step: int,
    deadlines: Sequence[int],
    chunks: int,
    blocks: int,
    panels: int = 1,
    tile_cycles: int = 0,
) -> Schedule:
    """Leaves urgent as little as it can. Step 0 is always urgent, and its deadline is ignored.

    Narrow passes load the link most evenly, so wide ones are for senders that would fall behind.
    Of rows that a peer needs at once, only the first of several panels is urgent: it needs the
    others evenly over its first tile.
    """
    each, ranks = chunks / (SENDERS * blocks), len(deadlines)
    longest = max(1, min(LONGEST_BURST, int(each)))
    best = Schedule([Pass(first_step, ranks, 0, chunks)], [], 1)
    earliest = 1 + max(step for step in range(ranks) if step == 0 or deadlines[step] <= 0)

    def consider(paced: list[Pass], gain: int = 0) -> None:
        nonlocal best
        head = paced[0]
        urgent = [Pass(first_step, head.first_step, 0, chunks)]
        if head.first:
            urgent.append(
                Pass(head.first_step, head.end_step, 0, head.first, by_panels=head.by_panels)
            )
        if _sent(urgent) + gain < _sent(best.urgent):
            # Bursts as short as keep up with that pace.
            moving = sum(_move_cycles(p.end_step - p.first_step) for p in paced)
            spare = (paced[-1].due / each - moving) / len(paced)
            best = Schedule(urgent, paced, min(longest, math.ceil(LANDING_CYCLES / max(1, spare))))

    for cuts in _cuts(earliest, ranks):
        if _sent(best.urgent) == (earliest - first_step) * chunks:
            break
        if paced := _timed(cuts, deadlines, chunks, each, longest):
            consider(paced)
    if panels == 1 or (earliest - 1) * chunks < LEAST_SAVED:
        return best

    last_panel, first_panel = tile_cycles - tile_cycles // panels, chunks // panels
    later = [x if x > 0 else last_panel for x in deadlines]
    for cuts in (*_cuts(earliest, ranks), (ranks,)):
        if _sent(best.urgent) == (1 - first_step) * chunks + (earliest - 1) * first_panel:
            break
        if paced := _timed((1, *cuts), later, chunks, each, longest):
            paced[0].first, paced[0].by_panels = max(paced[0].first, first_panel), True
            consider(paced, 0 if best.paced and best.paced[0].by_panels else LEAST_SAVED)
    if best.paced and (head := best.paced[0]).by_panels:  # a panel must have landed by its time
        head.due = max(0, head.due - _move_cycles(head.end_step - 1) - LANDING_CYCLES)
    return best


def _cuts(earliest: int, ranks: int) -> Iterator[tuple[int, ...]]:
    """The bounds of every run of passes that ends with the last step, the longest runs first."""
    for count in reversed(range(1, ranks)):
        yield from ((*starts, ranks) for starts in combinations(range(earliest, ranks), count))


def _timed(
    cuts: Sequence[int], deadlines: Sequence[int], chunks: int, each: float, burst: int
) -> list[Pass]:
    """Each pass as late as it may be, or none if one is too late. The first may be cut short."""
    passes: list[Pass] = []
    latest = _LATEST
    for first, end in reversed(list(pairwise(cuts))):
        due = min(latest, *deadlines[first:end])
        if due <= 0:
            return []
        if passes:
            passes[0].start = due
        cycles = math.ceil(each * (_move_cycles(end - first) + LANDING_CYCLES / burst))
        passes.insert(0, Pass(first, end, chunks * max(0, cycles - due) // cycles, chunks, 0, due))
        latest = due - cycles
    return passes


def _move_cycles(steps: int) -> int:
    return MOVE_CYCLES + (steps - 1) * STORE_CYCLES


def _sent(passes: Sequence[Pass]) -> int:
    return sum((p.end_step - p.first_step) * (p.end - p.first) for p in passes)
