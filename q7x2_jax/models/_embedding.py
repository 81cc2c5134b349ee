"""The embedding: resizing it, and a lookup whose gradient is accurate and repeatable.

JAX's own gradient adds each token's cotangent to its row of the table: in the table's dtype, and on
a GPU in any order. In bfloat16, the sum for a frequent token soon stops growing. Here each device
sorts its tokens by id and sums each id's cotangents in a tree in float32, so a row is written once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P, lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import Axis, Shape, rows_at
from q7x2_jax.models._modules import Options
from q7x2_jax.models._placement import Placement, on_automatic_axes, on_each_device


def table_shape(vocabulary: int, width: int) -> Shape:
    return Axis(vocabulary, "heads"), Axis(width, "embed")


def resized(options: Options, table: nnx.Param, size: int, key: Array) -> nnx.Param:
    """New rows lie close to the mean of the old ones, so that no new token starts out likely."""
    shape = table_shape(size, table.shape[1])

    def resize(old: Array, key: Array) -> Array:
        wide = old.astype(jnp.float32)
        noise = jax.random.normal(key, (max(size - len(old), 0), old.shape[1]))
        new = wide.mean(axis=0) + 0.01 * wide.std(axis=0) * noise
        return jnp.concatenate([old[:size], new.astype(old.dtype)])

    value = jax.jit(on_automatic_axes(resize, P(*options.spec(shape))))(table.get_value(), key)
    return options.placed(value, shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def embed(
    placement: Placement, table: Float[Array, "V D"], ids: Int[Array, "B T"]
) -> Float[Array, "B T D"]:
    """An id outside the table gives NaN."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def _backward(
    placement: Placement, inputs: tuple[Array, Array], cotangent: Array
) -> tuple[Array, None]:
    table, ids = inputs
    rows = P(placement.axes("rows", len(ids)))
    ids, sums = on_each_device(_sum_by_id, (rows, rows), (rows, rows))(ids, cotangent)
    places = jnp.zeros_like(table).at[ids]
    return places.add(sums.astype(table.dtype), mode="drop", wrap_negative_indices=False), None


embed.defvjp(lambda placement, table, ids: (embed(placement, table, ids), (table, ids)), _backward)


def _sum_by_id(
    ids: Int[Array, "B T"], values: Float[Array, "B T D"]
) -> tuple[Int[Array, " B*T"], Float[Array, "B*T D"]]:
    """Each id once, with the sum of its values. The other places have the id −1."""
    places = jnp.arange(ids.size, dtype=jnp.int32)
    ids, order = lax.sort_key_val(ids.ravel(), places)

    def earlier(sums: Array, distance: int) -> Array:
        is_same = (places >= distance) & (jnp.roll(ids, distance) == ids)
        return jnp.where(is_same[:, None], jnp.pad(sums[:-distance], ((distance, 0), (0, 0))), 0)

    sums = rows_at(values.reshape(ids.size, -1), order).astype(jnp.float32)
    for level in range(0, (ids.size - 1).bit_length(), 2):  # A segmented prefix sum, in fours.
        distances = range(1 << level, min(4 << level, ids.size), 1 << level)
        sums = lax.optimization_barrier(sum((earlier(sums, x) for x in distances), sums))
    is_last = (ids != jnp.roll(ids, -1)) | (places == ids.size - 1)
    return jnp.where(is_last, ids, -1), sums
