"""From a recorded program to its kernels, and from those to events on streams."""

from collections import defaultdict

from q7x2_jax._core.cost.fusion import fused
from q7x2_jax._core.cost.profile import Profile
from q7x2_jax._core.cost.program import Fusion, Mark, Marker, Node, Program, Task, Value
from q7x2_jax._core.cost.regions import checked_regions, is_region_marker, with_copies
from q7x2_jax._core.cost.report import Event, Report


def kernels(program: Program) -> list[Task]:
    """The tasks that would be launched, in order, each with its stream."""
    nodes, results = checked_regions(program.nodes), set(program.results or ())
    if program.results is not None:
        nodes = _without_dead_code(nodes, results)
    return fused(*_on_streams(with_copies(nodes, program, results), results))


def _without_dead_code(nodes: list[Node], results: set[int]) -> list[Node]:
    """The nodes that a result, an effect or a region needs."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        is_root = node.has_effect if isinstance(node, Task) else is_region_marker(node)
        if is_root or any(x.buffer in needed for x in node.outputs):
            needed.update(x.buffer for x in node.inputs)
            kept.append(node)
    return kept[::-1]


def _on_streams(nodes: list[Node], results: set[int]) -> tuple[list[Task], set[int]]:
    """The tasks and results, with what the markers say applied and their names resolved."""
    sources: dict[int, int] = {}
    bindings: dict[int, list[Marker]] = {}  # The `wait_and_bind`s that a buffer came through.
    spent: set[int] = set()
    tasks = []

    def resolved(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(x._replace(buffer=sources.get(x.buffer, x.buffer)) for x in values)

    for node in nodes:
        inputs = resolved(node.inputs)
        if isinstance(node, Marker) and node.name == Mark.RECORD:
            tasks.append(Task(Mark.RECORD, inputs, node.outputs, None))
        elif isinstance(node, Marker):
            name, earlier = node.outputs[0].buffer, bindings.get(node.inputs[0].buffer, [])
            sources[name] = inputs[0].buffer
            bindings[name] = [*earlier, node] if node.name == Mark.BIND else earlier
        else:
            task = node._replace(inputs=inputs)
            found = [y for x in node.inputs for y in bindings.get(x.buffer, ())]
            found = sorted((y for y in found if id(y) not in spent), key=lambda y: y.outputs)
            if found and node.work is not None and not node.backward:
                spent.update(map(id, found))
                tokens = resolved(tuple(x for marker in found for x in marker.inputs[1:]))
                stream = found[-1].number
                task = task._replace(inputs=inputs + tokens, stream=stream, fusion=Fusion.NEVER)
            tasks.append(task)
    return tasks, {sources.get(x, x) for x in results}


def schedule(program: Program, profile: Profile) -> Report:
    """Starts each op at the latest of its stream's end, its tokens and its inputs."""
    ready: dict[int, float] = defaultdict(float)
    stream_ends: dict[int, float] = defaultdict(float)
    events = []
    for task in kernels(program):
        time = max((ready[x.buffer] for x in task.inputs), default=0.0)
        if (work := task.work) is not None:
            start, count = max(time, stream_ends[task.stream]), task.repeats
            amounts = count * profile.microseconds(work), count * work.flops, count * work.bytes
            events.append(Event(task.name, task.stream, start, *amounts))
            time = stream_ends[task.stream] = start + amounts[0]
        for x in task.outputs:
            ready[x.buffer] = time
    return Report(
        events=tuple(events),
        device=profile.name,
        source=profile.source,
        unknown=tuple(sorted(program.unknown & {event.name for event in events})),
        notes=tuple(sorted(program.notes)),
    )
