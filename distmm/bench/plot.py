"""One panel for each table: a bar for each contender's time, as a share of the slowest's."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from distmm.bench.report import tables
from distmm.bench.timing import Row
from distmm.splits import ceil_div

_COLOURS = ("#1f6fb2", "#8c8c8c", "#cfcfcf")


def draw(path: Path, rows: Sequence[Row], hardware: str) -> None:
    timed = tables([row for row in rows if row.times])
    across = 2 if len(timed) > 1 else 1
    down = max(1, ceil_div(len(timed), across))
    figure = Figure(figsize=(6.5 * across, 3.4 * down), layout="constrained")
    figure.suptitle(f"Median time, lower is better ({hardware})")
    for index, (title, members) in enumerate(timed.items(), 1):
        axes = figure.add_subplot(down, across, index)
        names = list(members[0].times)
        width = 0.8 / len(names)
        for place, name in enumerate(names):
            shares = [r.times[name].median / max(r.times.values()).median for r in members]
            centres = [i - 0.4 + (place + 0.5) * width for i in range(len(members))]
            axes.bar(centres, shares, width, color=_COLOURS[place])
        axes.set_xticks(range(len(members)), [row.case for row in members], rotation=40, ha="right")
        axes.tick_params(labelsize=8)
        axes.set(title=title, ylabel="share of the slowest", ylim=(0, 1.2))
        # Given as labels of the bars, names that start with an underscore would be left out.
        axes.legend(names, ncols=len(names), loc="upper center", fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)
