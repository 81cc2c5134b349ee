"""Merges neighbouring elementwise ops and reductions, roughly as XLA does."""

from collections import Counter, defaultdict

from q7x2_jax._core.cost.program import Fusion, Task, Value
from q7x2_jax._core.cost.work import elementwise

_NAMES_SHOWN = 3


def fused(tasks: list[Task], results: set[int]) -> list[Task]:
    """The tasks, with each op whose result need not be stored moved into those that read it."""
    readers: dict[int, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks):
        for x in task.inputs:
            readers[x.buffer].add(index)
    kernels: dict[int, set[int]] = {}  # The last ops of the kernels in which a task runs.
    members: dict[int, list[Task]] = defaultdict(list)
    for index, task in reversed(list(enumerate(tasks))):
        users = {user for x in task.outputs for user in readers[x.buffer]}
        homes = {home for user in users for home in kernels[user]}
        can_move = (
            task.fusion is Fusion.ANYWHERE
            and not any(x.buffer in results for x in task.outputs)
            and all(tasks[i].fusion is not Fusion.NEVER for i in users)
            and all(tasks[i].scope == task.scope for i in users)
        )
        # An op that writes more than it reads is cheaper to repeat than to store.
        grows = sum(x.bytes for x in task.inputs) < sum(x.bytes for x in task.outputs)
        kernels[index] = homes if can_move and homes and (len(homes) == 1 or grows) else {index}
        for home in kernels[index]:
            members[home].append(task)
    return [_merged(members[index][::-1]) for index in sorted(members)]


def _merged(members: list[Task]) -> Task:
    last = members[-1]
    if last.fusion is Fusion.NEVER:
        return last
    inner = {x.buffer for task in members for x in task.outputs}
    inputs = tuple(x for task in members for x in task.inputs if x.buffer not in inner)
    flops = sum(task.work.flops for task in members if task.work)
    names = list(dict.fromkeys(task.name for task in members))
    name = "+".join(names[:_NAMES_SHOWN] + ["…"] * (len(names) > _NAMES_SHOWN))
    work = elementwise(flops, _bytes_read(inputs) + sum(x.bytes for x in last.outputs))
    return last._replace(name=name, inputs=inputs, work=work)


def _bytes_read(inputs: tuple[Value, ...]) -> int:
    """A kernel reads a buffer once, however many of its ops want it."""
    wanted: Counter[int] = Counter()
    for x in inputs:
        wanted[x.buffer] = min(wanted[x.buffer] + x.bytes, x.whole)
    return wanted.total()
