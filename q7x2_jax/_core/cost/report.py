"""The result of an estimate."""

import html
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from q7x2_jax._core.cost.plot import timeline
from q7x2_jax._core.writing import write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADER = ("op", "calls", "time (µs)", "share", "GFLOP", "MB")


@dataclass(frozen=True)
class Event:
    """One op on one stream.

    Attributes:
        name: The op's, or those of several that run as one kernel, joined by `+`.
        stream: 0, unless `wait_and_bind` named another.
        start_us: Counted from the start of the first op.
        duration_us: With the cost of its launch.
        flops: Its arithmetic, with two for a multiply-add.
        bytes: What it reads from the device's memory and writes to it.
    """

    name: str
    stream: int
    start_us: float
    duration_us: float
    flops: int
    bytes: int


@dataclass(frozen=True, repr=False)
class Report:
    """What a function would cost on a device, as `estimate` returns it. It prints as its `table`.

    Attributes:
        events: The ops, in the order in which they are issued.
        device: The name of the device's profile.
        source: Where that profile's figures come from.
        unknown: The ops that have no formula, and are charged only their bytes.
        notes: What else had to be assumed.
    """

    events: tuple[Event, ...]
    device: str
    source: str
    unknown: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def total_us(self) -> float:
        """When the last stream finishes."""
        return max((x.start_us + x.duration_us for x in self.events), default=0.0)

    @property
    def flops(self) -> int:
        """The arithmetic of all events."""
        return sum(x.flops for x in self.events)

    @property
    def bytes(self) -> int:
        """The memory traffic of all events."""
        return sum(x.bytes for x in self.events)

    def table(self) -> str:
        """A row for each name of an op, the costliest first."""
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], "", *self._remarks()])

    def plot(self) -> "Figure":
        """A timeline with a row for each stream, as a matplotlib figure."""
        return timeline(self._by_name(), f"Estimate: {self._headline()}")

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for Perfetto or `chrome://tracing`, with a track for each stream."""
        trace: list[dict[str, Any]] = [
            {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": self.device}}
        ]
        for stream in sorted({x.stream for x in self.events}):
            track = {"name": f"stream {stream}"}
            trace.append({"ph": "M", "pid": 0, "tid": stream, "name": "thread_name", "args": track})
        for x in self.events:
            place = {"pid": 0, "tid": x.stream, "ts": x.start_us, "dur": x.duration_us}
            amounts = {"flops": x.flops, "bytes": x.bytes}
            trace.append({"ph": "X", "name": x.name, **place, "args": amounts})
        write_json(Path(path), {"traceEvents": trace, "displayTimeUnit": "ns"})

    def __repr__(self) -> str:
        return f"<Report: {self._headline()}, {len(self.events)} events>"

    def __str__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            sides = ["left"] + ["right"] * (len(cells) - 1)
            inner = "".join(
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{inner}</tr>"

        *rows, total = self._rows()
        body = "".join(row("td", cells) for cells in rows)
        return (
            f"<table><thead>{row('th', _HEADER)}</thead><tbody>{body}</tbody>"
            f"<tfoot>{row('th', total)}</tfoot></table>"
            f"<p>{'<br>'.join(map(html.escape, self._remarks()))}</p>"
        )

    def _by_name(self) -> dict[str, list[Event]]:
        groups = defaultdict(list)
        for event in self.events:
            groups[event.name].append(event)
        return dict(sorted(groups.items(), key=lambda item: -sum(x.duration_us for x in item[1])))

    def _rows(self) -> list[tuple[str, ...]]:
        """The ops' rows, and then their sum."""
        busy = sum(x.duration_us for x in self.events)
        rows: list[tuple[str, ...]] = []
        for name, events in [*self._by_name().items(), ("all ops", list(self.events))]:
            time = sum(x.duration_us for x in events)
            flops, moved = sum(x.flops for x in events), sum(x.bytes for x in events)
            share = f"{time / busy:.1%}" if busy else "-"
            amounts = f"{flops / 1e9:,.2f}", f"{moved / 1e6:,.2f}"
            rows.append((name, f"{len(events):,}", f"{time:,.1f}", share, *amounts))
        return rows

    def _headline(self) -> str:
        return f"{self.total_us:,.1f} µs on {self.device}"

    def _remarks(self) -> list[str]:
        streams = len({x.stream for x in self.events})
        overlap = f", over {streams} streams" if streams > 1 else ""
        remarks = [f"Total: {self._headline()}{overlap}.", f"Profile: {self.source}."]
        if self.unknown:
            remarks.append(f"Unknown ops, charged only their bytes: {', '.join(self.unknown)}.")
        return [*remarks, *self.notes]
