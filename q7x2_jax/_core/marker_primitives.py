"""The markers as JAX primitives: identities that stay in a jaxpr through every transformation."""

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def check_id(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    return int(value)


def check_stream(value: Any) -> int:
    if check_id("stream_id", value) < 0:
        raise ValueError(f"stream_id must not be negative, got {value}")
    return int(value)


def _identity(name: str) -> Primitive:
    """A primitive that returns its first operand."""
    primitive = Primitive(f"q7x2_{name}")
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda context, x, *_, **__: [x])
    batching.primitive_batchers[primitive] = lambda operands, dims, **params: (
        primitive.bind(*operands, **params),
        dims[0],
    )
    return primitive


def _region(name: str) -> Primitive:
    primitive = _identity(name)
    mark = partial(primitive.bind, differentiated=True)
    ad.deflinear2(primitive, lambda cotangent, x, *, number, **_: [mark(cotangent, number=number)])
    # This replaces the JVP rule from `deflinear2`, which would not set `differentiated`.
    # The tangent is marked too: a gradient may drop the primal result, and its marker with it.
    ad.primitive_jvps[primitive] = lambda primals, tangents, *, number, **_: (
        mark(*primals, number=number),
        mark(*tangents, number=number),
    )
    return primitive


def _record_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return record.bind(*primals, **params), ad.Zero(jax.core.ShapedArray((), jax.dtypes.float0))


begin, end, copy = map(_region, ("mark_region_begin", "mark_region_end", "copy_region"))

bind = _identity("wait_and_bind")
ad.primitive_jvps[bind] = lambda primals, tangents, **params: (
    bind.bind(*primals, **params),
    tangents[0],
)
ad.primitive_transposes[bind] = lambda cotangent, x, *deps, **_: [cotangent, *[None] * len(deps)]

record = Primitive("q7x2_record")
record.def_impl(lambda x, **_: jnp.asarray(np.int32(0)))
record.def_abstract_eval(lambda x, **_: jax.core.ShapedArray((), np.int32))
mlir.register_lowering(record, mlir.lower_fun(lambda x, **_: np.int32(0), multiple_results=False))
batching.primitive_batchers[record] = lambda xs, dims, **params: (record.bind(*xs, **params), None)
ad.primitive_jvps[record] = _record_jvp
