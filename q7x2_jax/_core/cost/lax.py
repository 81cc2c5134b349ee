"""The work of JAX's primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from q7x2_jax._core.cost import work as _work
from q7x2_jax._core.cost.program import Fusion
from q7x2_jax._core.cost.work import Work, nbytes, size


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("""
    reshape transpose squeeze expand_dims broadcast_in_dim slice split unstack tile copy copy_p
    bitcast_convert_type stop_gradient name device_put sharding_constraint reshard mesh_cast
    layout_constraint pvary pcast pbroadcast random_wrap random_unwrap
""")
FREE = _names("iota empty empty2 axis_index platform_index create_token")
SELECTIONS = _names("gather dynamic_slice")  # They read only what they return.
_ELEMENTWISE = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex concatenate conj convert_element_type cos cosh digamma div eq eq_to erf
    erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le le_to lgamma log log1p
    log2 logistic lt lt_to max min mul ne neg nextafter not one_minus_square or pad
    population_count pow random_bits random_fold_in random_seed random_split real reduce_precision
    rem rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stack sub tan tanh threefry2x32 xor
""")
_REDUCTIONS = _names("""
    reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor argmax argmin
""")
_SWEEPS = _names("""
    cumsum cumprod cummax cummin cumlogsumexp reduce_window_sum reduce_window_max reduce_window_min
""")


def fusion_of(eqn: Any) -> Fusion:
    name = eqn.primitive.name
    if name in _ELEMENTWISE or name in SELECTIONS:
        return Fusion.ANYWHERE
    if name in _REDUCTIONS:  # A row's sum stays in the kernel that uses it, as in a norm.
        rank = eqn.invars[0].aval.ndim
        by_row = rank > 1 and tuple(eqn.params["axes"]) == (rank - 1,)
        return Fusion.ANYWHERE if by_row else Fusion.LAST
    return Fusion.LAST if name in _SWEEPS else Fusion.NEVER


def work_of(eqn: Any, read: Sequence[int]) -> Work | None:
    """An equation's work, given the bytes behind each operand. None if there is no formula."""
    operands, results = [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars]
    name, moved = eqn.primitive.name, sum(read) + nbytes(*results)
    if name in _FORMULAS:
        return _FORMULAS[name](eqn.params, operands, results, read)
    if name.startswith("scatter") or name == "dynamic_update_slice":  # XLA does them in place.
        update = operands[1 if name == "dynamic_update_slice" else 2]
        return _work.elementwise(size(update), sum(read[1:]) + nbytes(update))
    if fusion_of(eqn) is Fusion.NEVER:
        return None
    return _work.elementwise(size(operands[0] if name in _REDUCTIONS else results[0]), moved)


def _unit(params: Any, operands: Sequence[Any]) -> str:
    precision = params.get("precision")
    presets = lax.DotAlgorithmPreset
    if precision == presets.TF32_TF32_F32_X3:
        return "tf32x3"
    if precision in (presets.BF16_BF16_F32, presets.F16_F16_F32):
        return "bfloat16"
    each = precision if isinstance(precision, tuple) else (precision,)
    exact = lax.Precision.HIGHEST in each or presets.F32_F32_F32 in each
    return _work.product_unit(*(x.dtype for x in operands[:2]), tf32=not exact)


def _dot(params: Any, operands: Any, results: Any, read: Sequence[int]) -> Work:
    (axes, _), _ = params["dimension_numbers"]
    contracted = math.prod(operands[0].shape[axis] for axis in axes)
    moved = sum(read) + nbytes(*results)
    return _work.matmul(size(results[0]), contracted, moved, _unit(params, operands))


def _ragged_dot(params: Any, operands: Any, results: Any, read: Sequence[int]) -> Work:
    numbers, (lhs, _, sizes) = params["ragged_dot_dimension_numbers"], operands[:3]
    (axes, _), _ = numbers.dot_dimension_numbers
    (ragged,), groups = numbers.lhs_ragged_dimensions, sizes.shape[-1]
    elements, weights = size(results[0]), read[1]
    if ragged in axes:  # The weights' gradient: each group sums over its own rows.
        elements //= max(groups, 1)
    elif numbers.rhs_group_dimensions:
        weights = _work.used_groups(
            weights, groups, lhs.shape[ragged] * math.prod(sizes.shape[:-1])
        )
    moved = sum(read) - read[1] + weights + nbytes(*results)
    contracted = math.prod(lhs.shape[axis] for axis in axes)
    return _work.matmul(elements, contracted, moved, _unit(params, operands))


def _convolution(params: Any, operands: Any, results: Any, read: Sequence[int]) -> Work:
    kernel = operands[1]
    contracted = size(kernel) // max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
    # No arithmetic is spent on the zeros that a transposed convolution puts between its inputs.
    elements = size(results[0]) // math.prod(params["lhs_dilation"])
    moved = sum(read) + nbytes(*results)
    return _work.convolution(elements, contracted, moved, _unit(params, operands))


def _attention(params: Any, operands: Any, results: Any, read: Sequence[int]) -> Work:
    q, k, v = operands[:3]
    *batch, length, heads, key_size = q.shape
    return _work.attention(
        (*batch, heads, length, key_size),
        k.shape[-3],
        v.shape[-1],
        sum(read) + nbytes(*results),
        _unit(params, operands),
        window=params["window"],
        backward=len(results) > 1,
    )


_FORMULAS: dict[str, Callable[..., Work]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    "attention": _attention,
    "attention_backward": _attention,
}
