"""Makes `jax.nn.dot_product_attention` one equation while a function is traced for an estimate.

JAX writes that function out as a T × T product and a softmax, which leave no mark in a jaxpr. So
the two private functions that it calls are replaced during a trace. The switch is part of JAX's
trace context: other threads are not affected, and no cached trace crosses over in either direction.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

_estimating = jax.make_user_context(default_value=False)
_replacing = threading.RLock()

# Operands: q, k, v, the bias, mask and lengths that are given, and lastly any cotangent.
forward, backward = Primitive("attention"), Primitive("attention_backward")


def _batch(primitive: Primitive, operands: Sequence[Any], dims: Any, **params: Any) -> Any:
    size = next(x.shape[d] for x, d in zip(operands, dims, strict=True) if d is not None)
    moved = (batching.bdim_at_front(x, d, size) for x, d in zip(operands, dims, strict=True))
    results = primitive.bind(*moved, **params)
    return results, [0] * len(results)


for _primitive, _count in ((forward, 1), (backward, 3)):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *operands, count=_count, **_: operands[:count])
    batching.primitive_batchers[_primitive] = partial(_batch, _primitive)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(window: Any, *operands: Any) -> Any:
    return forward.bind(*operands, window=window)[0]


def _forward_rule(window: Any, *operands: Any) -> Any:
    out = _attend(window, *operands)
    return out, (*operands, out)


def _backward_rule(window: Any, saved: Any, cotangent: Any) -> Any:
    return *backward.bind(*saved, cotangent, window=window), *[None] * (len(saved) - 4)


_attend.defvjp(_forward_rule, _backward_rule)


def _result(given: dict[str, Any], window: Any) -> Any:
    names = "query", "key", "value", "bias", "mask", "q_seqlen", "kv_seqlen"
    out = _attend(window, *(given[name] for name in names if given.get(name) is not None))
    return (out, jax.lax.stop_gradient(out[..., 0])) if given["return_residual"] else out


def _instead_of_xla(given: dict[str, Any]) -> Any:
    left, right = given["local_window_size"] or (None, None)
    return _result(given, (left, 0 if given["is_causal"] else right))


def _instead_of_cudnn(given: dict[str, Any]) -> Any:
    width = given["sliding_window_length"]
    is_causal = "CAUSAL" in given["mask_type"].name or width is not None
    result = _result(given, (None if width is None else width - 1, 0 if is_causal else None))
    return (result[0], jnp.swapaxes(result[1], 1, 2)) if given["return_residual"] else result


_STAND_INS = {
    "_dot_product_attention_xla": _instead_of_xla,
    "cudnn_dot_product_attention": _instead_of_cudnn,
}


def _switch(original: Callable[..., Any], stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _estimating.value:
        return original(*args, **kwargs)
    return stand_in(inspect.signature(original).bind(*args, **kwargs).arguments)


@contextlib.contextmanager
def attention_as_one_op() -> Iterator[None]:
    from jax._src.nn import functions

    if _estimating.value:
        yield
        return
    with _replacing, _estimating(True), contextlib.ExitStack() as undo:
        for name, stand_in in _STAND_INS.items():
            original = getattr(functions, name)
            undo.callback(setattr, functions, name, original)
            setattr(functions, name, partial(_switch, original, stand_in))
        yield
