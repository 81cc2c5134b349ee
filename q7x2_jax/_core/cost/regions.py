"""Checks a program's regions, and writes out their copies."""

from typing import TypeGuard

from q7x2_jax._core.cost.program import Mark, Marker, Node, Program, Value

_MOST_NODES = 2_000_000  # A region may hold copies, so a few markers can stand for very many ops.


def is_region_marker(node: Node) -> TypeGuard[Marker]:
    return isinstance(node, Marker) and node.name in (Mark.BEGIN, Mark.END, Mark.COPY)


def checked_regions(nodes: list[Node]) -> list[Node]:
    """Raises on a misused marker. Only the regions that are copied keep their markers."""
    markers = list(filter(is_region_marker, nodes))
    ignored = {x.number for x in markers if x.differentiated}
    copied = {x.number for x in markers if x.name == Mark.COPY}
    if refused := copied & ignored:
        raise ValueError(
            f"copy_region({min(refused)}) is under a gradient, where it would leave out the "
            "copies' backward passes. Trace every layer, or put one in a scan."
        )
    _check_order([x for x in markers if x.number not in ignored])
    return [
        x._replace(name=Mark.PASS) if is_region_marker(x) and x.number not in copied else x
        for x in nodes
    ]


def _check_order(markers: list[Marker]) -> None:
    ended: set[int] = set()
    current = None
    for marker in markers:
        call = f"{marker.name}({marker.number})"
        if marker.name == Mark.BEGIN:
            if marker.number in ended or marker.number == current:
                raise ValueError(f"{call} reuses an id. Give each region its own.")
            if current is not None:
                raise ValueError(f"{call} is inside region {current}, and regions cannot be nested")
            current = marker.number
        elif marker.name == Mark.END:
            if marker.number != current:
                raise ValueError(f"{call} has no {Mark.BEGIN}({marker.number}) that is still open")
            ended.add(marker.number)
            current = None
        elif marker.number not in ended:
            raise ValueError(f"{call} comes before any {Mark.END}({marker.number})")
    if current is not None:
        raise ValueError(f"{Mark.BEGIN}({current}) has no {Mark.END}({current})")


def with_copies(nodes: list[Node], program: Program, results: set[int]) -> list[Node]:
    """The nodes as if each copy had been traced. `results` gains the copies' side results."""
    regions: dict[int, list[Node]] = {}
    written: list[Node] = []
    start = 0
    for node in nodes:
        if isinstance(node, Marker) and node.name == Mark.COPY:
            written += _copy(regions[node.number], node, program, results)
            if len(written) > _MOST_NODES:
                raise ValueError(f"the copies of regions come to more than {_MOST_NODES:,} ops")
            continue
        written.append(node._replace(name=Mark.PASS) if is_region_marker(node) else node)
        if isinstance(node, Marker) and node.name == Mark.BEGIN:
            start = len(written) - 1
        elif isinstance(node, Marker) and node.name == Mark.END:
            regions[node.number] = written[start:]
    return written


def _copy(region: list[Node], at: Marker, program: Program, results: set[int]) -> list[Node]:
    begin, *body, end = region
    names = {begin.outputs[0].buffer: at.inputs[0].buffer}

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(x._replace(buffer=names.get(x.buffer, x.buffer)) for x in values)

    copies: list[Node] = []
    for node in body:
        for x in node.outputs:
            names[x.buffer] = next(program.numbers)
            if x.buffer in results:
                results.add(names[x.buffer])
        changes: dict = {"inputs": renamed(node.inputs), "outputs": renamed(node.outputs)}
        copies.append(node._replace(**changes, repeats=node.repeats * at.repeats // begin.repeats))
    return [*copies, at._replace(name=Mark.PASS, inputs=renamed(end.inputs))]
