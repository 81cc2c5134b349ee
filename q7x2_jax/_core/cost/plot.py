"""Draws an estimate's timeline."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from q7x2_jax._core.extras import needs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")
_MOST_OUTLINED = 200  # More outlines than this would hide the bars.


def timeline(groups: Mapping[str, Sequence[Any]], title: str) -> "Figure":
    """Draws groups of `Event`s. The first groups get a colour each, and the rest share grey."""
    with needs("matplotlib", "Report.plot"):
        from matplotlib import pyplot
        from matplotlib.patches import Patch

    named = list(groups.items())
    series = [(name, list(events), c) for (name, events), c in zip(named, _COLOURS, strict=False)]
    if rest := [x for _, events in named[len(_COLOURS) :] for x in events]:
        series.append(("other ops", rest, "0.7"))
    streams = sorted({x.stream for events in groups.values() for x in events})
    outline = 0.5 * (sum(map(len, groups.values())) <= _MOST_OUTLINED)

    height = 1.2 + 0.5 * len(streams) + 0.08 * len(series)
    figure, axes = pyplot.subplots(figsize=(10, height), layout="constrained")
    pyplot.close(figure)  # Or a notebook would show it twice: as the result, and as an open figure.
    for _, events, colour in series:
        for row, stream in enumerate(streams):
            bars = [(x.start_us, x.duration_us) for x in events if x.stream == stream]
            axes.broken_barh(bars, (row - 0.35, 0.7), fc=colour, ec="white", lw=outline, snap=False)
    axes.set_yticks(range(len(streams)), [f"stream {stream}" for stream in streams])
    axes.invert_yaxis()
    axes.margins(x=0)
    axes.set_xlabel("time (µs)")
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if series:
        handles = [Patch(color=colour, label=name) for name, _, colour in series]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure
