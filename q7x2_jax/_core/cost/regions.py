"""Checks a program's regions, and writes out their copies."""

from q7x2_jax._core.cost.program import (
    BEGIN,
    COPY,
    END,
    PASS,
    REGION_MARKERS,
    Marker,
    Node,
    Program,
    Value,
)

_MOST_NODES = 2_000_000  # A region may hold copies, so a few markers can stand for very many ops.


def checked_regions(nodes: list[Node]) -> list[Node]:
    """Raises on a misused marker. Only the regions that are copied keep their markers."""
    markers = [x for x in nodes if _is_region_marker(x) and isinstance(x, Marker)]
    ignored = {x.number for x in markers if x.differentiated}
    copied = {x.number for x in markers if x.name == COPY}
    if refused := copied & ignored:
        raise ValueError(
            f"copy_region({min(refused)}) is under a gradient, where it would leave out the "
            "copies' backward passes. Trace every layer, or put one in a scan."
        )
    _check_order([x for x in markers if x.number not in ignored])
    return [
        x._replace(name=PASS)
        if isinstance(x, Marker) and _is_region_marker(x) and x.number not in copied
        else x
        for x in nodes
    ]


def _is_region_marker(node: Node) -> bool:
    return isinstance(node, Marker) and node.name in REGION_MARKERS


def _check_order(markers: list[Marker]) -> None:
    ended: set[int] = set()
    current = None
    for marker in markers:
        call = f"{marker.name}({marker.number})"
        if marker.name == BEGIN:
            if marker.number in ended or marker.number == current:
                raise ValueError(f"{call} reuses an id. Give each region its own.")
            if current is not None:
                raise ValueError(f"{call} is inside region {current}, and regions cannot be nested")
            current = marker.number
        elif marker.name == END:
            if marker.number != current:
                raise ValueError(f"{call} has no {BEGIN}({marker.number}) that is still open")
            ended.add(marker.number)
            current = None
        elif marker.number not in ended:
            raise ValueError(f"{call} comes before any {END}({marker.number})")
    if current is not None:
        raise ValueError(f"{BEGIN}({current}) has no {END}({current})")


def with_copies(nodes: list[Node], program: Program, results: set[int]) -> list[Node]:
    """The nodes as if each copy had been traced. `results` gains the copies' side results."""
    regions: dict[int, list[Node]] = {}
    written: list[Node] = []
    start = 0
    for node in nodes:
        if isinstance(node, Marker) and node.name == COPY:
            written += _copy(regions[node.number], node, program, results)
            if len(written) > _MOST_NODES:
                raise ValueError(f"the copies of regions come to more than {_MOST_NODES:,} ops")
            continue
        written.append(node._replace(name=PASS) if _is_region_marker(node) else node)
        if isinstance(node, Marker) and node.name == BEGIN:
            start = len(written) - 1
        elif isinstance(node, Marker) and node.name == END:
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
    return [*copies, at._replace(name=PASS, inputs=renamed(end.inputs))]
