"""Parametric attention over ragged rows, and its pool."""

import numbers
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.parametric_attention import passes as triton
from pallas_kernels.parametric_attention.settings import LARGEST_WIDTH
from q7x2_jax._core.checks import Sizes, Spec, as_int32, host_values, static_hint
from q7x2_jax._core.cost.work import size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes, width_obstacle
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.parametric_attention import xla


def _results(sizes: Sizes, call: Any) -> Spec:
    if call.keys is None:
        sizes.match("query", call.query, "D")
    _check_lengths(host_values(call.lengths), sizes["T"])
    if (clip := call.logit_clip) is not None:
        if not isinstance(clip, numbers.Real):
            raise TypeError(f"logit_clip must be a number or None, got {clip!r}{static_hint(clip)}")
        if not float(clip) > 0:
            raise ValueError(f"logit_clip must be above 0, got {clip}")
    return Spec(call.x.shape, call.x.dtype)


_ROLES = {Role.TOKENS: "x keys", Role.LENGTHS: "lengths"}


@declare(
    _results, _ROLES, cost=lambda use: use.work("parametric_attention", 3 * size(use.arrays["x"]))
)
def parametric_attention(
    x: Float[Array, "T D"],
    query: Float[Array, " Dk"],
    lengths: Int[Array, " N"],
    *,
    keys: Float[Array, "T Dk"] | None = None,
    logit_clip: float | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "T D"]:
    """Each row of x times the softmax of `keys·query` within its sequence.

    Args:
        x: N sequences, end to end. Rows past the last are padding: they may hold NaN, and their
            output and gradient are 0.
        query: What the keys are compared with.
        lengths: Each sequence's rows. A negative one, or a sum above T, raises. If they are traced
            or on a GPU, the whole result is NaN instead.
        keys: By default x.
        logit_clip: Clips the logits to ± this; thinc uses 20. Gradients pass straight through.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x = jnp.array([[2.0], [4.0], [8.0]])
        >>> q7x2_jax.parametric_attention(x, jnp.zeros(1), jnp.array([2, 1])).tolist()
        [[1.0], [2.0], [8.0]]
    """
    return _run(attention, x, query, lengths, keys, logit_clip, implementation)


@declare(
    lambda sizes, call: _results(sizes, call)._replace(shape=sizes.shape("N D")),
    _ROLES,
    cost=lambda use: use.work("parametric_attention_pool", 4 * size(use.arrays["x"])),
)
def parametric_attention_pool(
    x: Float[Array, "T D"],
    query: Float[Array, " Dk"],
    lengths: Int[Array, " N"],
    *,
    keys: Float[Array, "T Dk"] | None = None,
    logit_clip: float | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "N D"]:
    """The sum of each sequence's rows of `parametric_attention`, and 0 for an empty sequence.

    It takes the same arguments. The kernel reads x once, and never writes the weighted rows.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> x = jnp.array([[2.0], [4.0], [8.0]])
        >>> q7x2_jax.parametric_attention_pool(x, jnp.zeros(1), jnp.array([2, 0, 1])).tolist()
        [[3.0], [0.0], [8.0]]
    """
    return _run(pool, x, query, lengths, keys, logit_clip, implementation)


def _run(
    op: Op, x: Any, query: Any, lengths: Any, keys: Any, logit_clip: Any, implementation: Any
) -> Array:
    x, keys, lengths = (
        a if a is None else a.reshape(1, *a.shape) for a in (x, keys, as_int32(lengths))
    )
    clip = None if logit_clip is None else float(logit_clip)
    (y,) = op(x, keys, query, lengths, implementation=implementation, logit_clip=clip)
    return y.reshape(y.shape[1:])


def _check_lengths(lengths: np.ndarray | None, rows: int) -> None:
    if lengths is None or lengths.size == 0:
        return
    if lengths.min() < 0:
        raise ValueError(f"lengths must not be negative, got {lengths.min()}")
    if (total := lengths.sum(dtype=np.float64)) > rows:  # An integer sum could wrap round.
        raise ValueError(f"lengths must sum to at most x's rows, T={rows}, got {total:.0f}")


def _obstacle(x: Any, keys: Any, query: Any, *_: Any, **__: Any) -> str | None:
    return width_obstacle("rows", max(x.shape[2], query.shape[0]), LARGEST_WIDTH)


def _op(function: Any, *, pooled: bool) -> Op:
    def specs(x: Any, keys: Any, query: Any, lengths: Any, **_: Any) -> list[Spec]:
        return [Spec((*lengths.shape, x.shape[2]) if pooled else x.shape, x.dtype)]

    return Op(
        function,
        "x keys query lengths",
        axes={"x": "b t d", "keys": "b t dk", "lengths": "b n"},
        outputs=("b n d" if pooled else "b t d",),
        specs=specs,
        implementations={
            "xla": Passes(partial(xla.forward, pooled=pooled)),
            "triton": Passes(
                partial(triton.forward, pooled=pooled),
                partial(triton.backward, pooled=pooled),
                _obstacle,
            ),
        },
    )


attention = _op(parametric_attention, pooled=False)
pool = _op(parametric_attention_pool, pooled=True)
