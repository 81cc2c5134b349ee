"""Serves `segment_ids` with offsets, which are all that the kernels know.

A row of T tokens gets offsets for T sequences. The kernels' grids depend on the tokens alone, so
the empty ones cost next to nothing. Offsets cannot mark padding between two sequences: it runs as
a sequence of its own, whose results and gradients are cleared here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._core.segments import with_row_states
from q7x2_jax._ops.segments.op import cu_seqlens_from_segment_ids


class Segments(NamedTuple):
    """A call's offsets or None, and with segment ids the `[B, T]` tokens that are not padding."""

    offsets: Any
    real: Any = None

    @classmethod
    def of(cls, segment_ids: Any, cu_seqlens: Any) -> "Segments":
        if segment_ids is None:
            return cls(cu_seqlens)
        return cls(cu_seqlens_from_segment_ids(segment_ids, segment_ids.shape[1]), segment_ids != 0)

    def call(self, op: Callable[..., Any], state: Any, final_state: bool) -> Any:
        """`op` takes `cu_seqlens`, `initial_state` and `output_final_state`."""
        run = op if self.real is None else partial(with_row_states, jnp, op)
        out, final = run(
            cu_seqlens=self.offsets, initial_state=state, output_final_state=bool(final_state)
        )
        return self.clear(out), final

    def clear(self, x: Array) -> Array:
        """`x` with 0 for padding, and so is its gradient."""
        return x if self.real is None else self._where_real(x, 0)

    def clear_gradient(self, x: Array) -> Array:
        """`x` itself, which saves a copy. Its gradient has 0 for padding."""
        return x if self.real is None else self._where_real(x, lax.stop_gradient(x))

    def _where_real(self, x: Array, otherwise: Any) -> Array:
        return jnp.where(jnp.expand_dims(self.real, range(2, x.ndim)), x, otherwise)
