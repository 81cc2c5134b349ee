"""The work of q7x2's ops: what the JAX front end finds in the function behind each."""

from collections.abc import Sequence
from typing import Any

import jax
from torch import Tensor

from q7x2_jax._core.cost.jaxpr import trace
from q7x2_jax._core.cost.profile import Profile
from q7x2_jax._core.cost.schedule import kernels
from q7x2_jax._core.cost.work import Work
from torch_bridge._core.definition import Job, static
from torch_bridge._core.dtypes import jax_dtype, narrowed_dtype
from torch_bridge._core.register import PRIVATE_OPS
from torch_bridge._core.runtime import start_jax
from torch_bridge._estimate.aten import touched
from torch_bridge._watching import tensors_in


def work_of(
    op: Any, args: Sequence[Any], outputs: Sequence[Tensor], profile: Profile
) -> tuple[str, Work] | None:
    """The event's name and work, or None if this is not the private op behind a built-in one."""
    definition, backward = PRIVATE_OPS.get(op.name(), (None, False))
    if definition is None or definition.declaration is None:
        return None
    cotangents, wanted = (args[0], tuple(args[1])) if backward else ((), None)
    args, count = args[2 * backward :], len(definition.signature.tensors)
    job: Any = Job(definition, static(args[count:]), wanted)
    name = definition.declaration.name + "_backward" * backward
    tasks = kernels(trace(job, [_abstract(x) for x in (*args[:count], *cotangents)], {}, profile))
    works = [(task.name, task.work) for task in tasks if task.work is not None]
    # The bridge folds what stands around an op's primitive into the call.
    named = [pair for pair in works if pair[1].kind != "elementwise"]
    if named:
        return max(named, key=lambda pair: profile.microseconds(pair[1]))
    moved = touched(*tensors_in((cotangents or args[:count], outputs)))
    return name, Work("elementwise", sum(x.flops for _, x in works), moved)


def _abstract(x: Tensor | None) -> Any:
    start_jax()
    if x is None:
        return None
    return jax.ShapeDtypeStruct(x.shape, jax_dtype(narrowed_dtype("a tensor", x.dtype)))
