"""Turns a grid's row into a call of its op, and times it."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import q7x2_jax
from q7x2_jax._timing import durations_us
from q7x2_jax.shapes._grid_file import Case, format_shapes
from q7x2_jax.shapes._grids import ROPE

_DTYPES = {
    **dict.fromkeys(("BF16", "BFLOAT16"), jnp.bfloat16),
    **dict.fromkeys(("FLOAT16", "FP16"), jnp.float16),
    **dict.fromkeys(("FLOAT", "FLOAT32", "FP32"), jnp.float32),
}
# Inputs repeat this, since JAX's generator takes seconds to compile for each shape. Keys this
# small keep the rule stable even if it does not normalise them.
NOISE = np.random.default_rng(0).uniform(-0.08, 0.08, 10_007).astype(np.float32)


def measure(case: Case, repeats: int) -> list[float]:
    """The microseconds of `repeats` calls on random data, once compiled and warmed up."""
    function, make_arguments = prepare(case)
    compiled = jax.jit(function).lower(*jax.eval_shape(make_arguments, NOISE)).compile()
    if needs := compiled.memory_analysis():
        sizes = needs.argument_size_in_bytes, needs.output_size_in_bytes, needs.temp_size_in_bytes
        _check_memory(sum(sizes))
    durations = durations_us(compiled, jax.jit(make_arguments)(NOISE), repeats)
    if not any(durations):
        raise ValueError("the profiler saw no kernel")
    return durations


def prepare(case: Case) -> tuple[Callable[..., object], Callable[[np.ndarray], Sequence[Array]]]:
    """The function that the row times, and one that makes its arguments from `NOISE`."""
    op = _find(case)
    dtypes = [jnp.dtype(_DTYPES[name]) for name in case.input_types]
    tensors = list(zip(case.input_shapes, dtypes, strict=True))
    _check_memory(sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors))
    function = partial(op.run, case)

    def make_arguments(noise: np.ndarray) -> Sequence[Array]:
        inputs = [
            jnp.resize(jnp.asarray(noise[index:], dtype), shape)
            for index, (shape, dtype) in enumerate(tensors)
        ]
        return op.arguments(case, *inputs)

    results = jax.tree.leaves(jax.eval_shape(function, *jax.eval_shape(make_arguments, NOISE)))
    if (shapes := tuple(x.shape for x in results)) != case.output_shapes:
        raise ValueError(f"these inputs give the output shapes {format_shapes(shapes)}")
    return function, make_arguments


def _check_memory(size: int) -> None:
    """Raises early, since a host that runs out of memory ends the process without an error."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if limit is not None and size > limit:
        raise MemoryError


def _rope_arguments(case: Case, qkv: Array, angles: Array) -> Sequence[Array]:
    if qkv.ndim != 2 or angles.ndim != 1:
        raise ValueError("the inputs must have the shapes tokens,width;rotary_dim")
    tokens, head_dim = qkv.shape[0], dict(case.parameters)["head_dim"]
    widths = [shape[-1] for shape in case.output_shapes if shape]
    if len(widths) != 3 or head_dim == 0 or any(width % head_dim for width in widths):
        raise ValueError(f"the outputs must be q, k and v, in whole heads of {head_dim}")
    cache = q7x2_jax.rope_cache(tokens, angles.size, dtype=angles.dtype)
    weight = jnp.ones(head_dim, qkv.dtype)
    return qkv, cache, jnp.arange(tokens), weight, weight


def _rope(case: Case, qkv: Array, cache: Array, positions: Array, q: Array, k: Array) -> object:
    q_heads, kv_heads, _ = (shape[-1] // q.size for shape in case.output_shapes)
    return q7x2_jax.split_qkv_rmsnorm_rope(
        qkv, cache, positions, num_q_heads=q_heads, num_kv_heads=kv_heads, q_weight=q, k_weight=k
    )


def _rule_arguments(case: Case, *inputs: Array) -> Sequence[Array]:
    q, k, v, g, beta, *state = inputs
    return q, k, v, -jnp.abs(g), beta + 0.5, *state


def _rule(
    case: Case, q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None = None
) -> object:
    options = dict(case.parameters, output_final_state=len(case.output_shapes) > 1)
    options["normalize_qk"] = bool(options.get("normalize_qk"))
    return getattr(q7x2_jax, case.op)(q, k, v, g=g, beta=beta, initial_state=state, **options)


def _positional(case: Case, *arguments: Array) -> object:
    return getattr(q7x2_jax, case.op)(*arguments)


class _Op(NamedTuple):
    """How a row is run. `inputs` are named in order, and the last may be left out if `optional`."""

    inputs: str
    optional: bool = True
    parameters: tuple[str, ...] = ()
    run: Callable[..., object] = _positional
    arguments: Callable[..., Sequence[Array]] = lambda case, *inputs: inputs


_RULE = _Op("q k v g beta initial_state", True, ("normalize_qk",), _rule, _rule_arguments)
_OPS = {
    ROPE: _Op("qkv rotary_dim", False, ("head_dim",), _rope, _rope_arguments),
    "chunk_gated_delta_rule": _RULE._replace(parameters=("normalize_qk", "chunk_size")),
    "recurrent_gated_delta_rule": _RULE,
    "causal_conv1d": _Op("x weight bias"),
    "causal_conv1d_update": _Op("x state weight bias"),
    "gated_rmsnorm": _Op("x z weight"),
}


def _find(case: Case) -> _Op:
    """The row's op, if it can take the row's inputs and parameters."""
    if (op := _OPS.get(case.op)) is None:
        raise ValueError(f"Op must be one of {', '.join(_OPS)}, got {case.op!r}")
    names, given = op.inputs.split(), len(case.input_shapes)
    if not len(names) - op.optional <= given <= len(names):
        listed = f"{', '.join(names[:-1])} and {'optionally ' * op.optional}{names[-1]}"
        raise ValueError(f"{case.op} takes {listed}, got {given} inputs. Is --op right?")
    if unknown := [name for name, _ in case.parameters if name not in op.parameters]:
        raise ValueError(f"{case.op} has no parameter {unknown[0]}")
    if unknown := [name for name in case.input_types if name not in _DTYPES]:
        raise ValueError(f"types must be DT_BF16, DT_FLOAT16 or DT_FLOAT, got DT_{unknown[0]}")
    if any(0 in shape for shape in case.input_shapes):
        raise ValueError("an input is empty, so there is nothing to time")
    return op
