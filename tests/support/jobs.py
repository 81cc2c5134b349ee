"""The steps that the direct path would take for a call, found without a GPU."""

import jax
import jax.numpy as jnp

from torch_bridge._core.definition import Definition, Job, static
from torch_bridge._direct.plan import _spec
from torch_bridge._direct.steps import flatten


def program_for(function, args, kwargs, card, *, backward=False):
    definition = Definition("q7x2::any", function, describe=None)
    tensors, options = definition.signature.split(args, kwargs)
    specs = [None if x is None else _spec(x) for x in tensors]
    job = Job(definition, static(options))
    if backward:
        results = jax.eval_shape(job.__call__, *specs)
        job = job._replace(
            wanted=tuple(x is not None and jnp.issubdtype(x.dtype, jnp.floating) for x in specs)
        )
        specs += results
    return flatten(job, specs, card)
