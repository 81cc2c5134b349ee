"""The devices that share a sequence, and the collectives between them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2_jax._core.checks import by_row
from q7x2_jax._core.part import Part

AxisName = str | tuple[str, ...]


@dataclass(frozen=True)
class Peers:
    """`count` devices along a mesh axis, which hold equal parts of each row, in order."""

    axis_name: AxisName
    count: int
    xp = jnp

    @classmethod
    def along(cls, axis_name: Any) -> "Peers":
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"axis_name must name a mesh axis or a tuple of them, got {axis_name!r}"
            )
        in_order = tuple(x for x in jax.sharding.get_abstract_mesh().axis_names if x in names)
        if len(in_order) == len(names) and in_order != names:  # `ppermute` would sort them.
            raise ValueError(f"axis_name must be in the mesh's order, {in_order}, got {names}")
        try:
            return cls(names, lax.axis_size(names))
        except NameError:
            raise ValueError(
                f"axis_name must be an axis of a jax.shard_map around this call, got {axis_name!r}"
            ) from None

    def part(self, batch: int, length: int, cu_seqlens: Any) -> Part:
        (offsets,) = by_row(batch, cu_seqlens)
        if offsets is None:
            offsets = jnp.broadcast_to(jnp.array([0, self.count * length], jnp.int32), (batch, 2))
        else:
            offsets = self.agreed(jnp.asarray(offsets), -1)
        return Part.of(self, length, offsets, cu_seqlens is not None)

    def rank(self) -> Array:
        return lax.axis_index(self.axis_name)

    def shift(self, arrays: Any, distance: int) -> Any:
        pairs = [(i, (i + distance) % self.count) for i in range(self.count)]
        return lax.ppermute(arrays, self.axis_name, pairs)

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axis_name)

    def product(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def agreed(self, x: Array, otherwise: float) -> Array:
        """x, which should be equal on all devices, with `otherwise` wherever it is not."""
        own, ranks = (jax.typeof(y).manual_axis_type.varying for y in (x, self.rank()))
        # Only a `shard_map` that checks types knows that the rank varies, and that x does not.
        if self.count == 1 or x.size == 0 or (ranks and not own & ranks):
            return x
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        wide = lax.stop_gradient(x).astype(jnp.float32 if is_float else jnp.int32)
        is_equal = lax.pmax(wide, self.axis_name) == lax.pmin(wide, self.axis_name)
        return jnp.where(is_equal, x, otherwise)

    def join(self, x: Array) -> Array:
        """Every device's small `x`, end to end along axis 1, and typed as equal on all of them."""
        is_own = jnp.arange(self.count * x.shape[1]) // max(x.shape[1], 1) == self.rank()
        copies = jnp.concatenate([x] * self.count, axis=1)
        own = jnp.where(jnp.expand_dims(is_own, (0, *range(2, x.ndim))), copies, 0)
        return self.sum(own).astype(x.dtype)
