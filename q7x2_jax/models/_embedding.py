"""The embedding's lookup, with a gradient that is accurate and repeatable.

JAX's own gradient adds each token's cotangent to its row of the table: in the table's dtype, and on
a GPU in any order. In bfloat16, the sum for a frequent token soon stops growing. Here each device
sorts its tokens by id and sums each id's cotangents pairwise in float32, so a row is written once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import P, lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.common import rows_at
from q7x2_jax.models._placement import Placement, on_each_device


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

    def add_earlier(level: Array, sums: Array) -> Array:  # One round of a segmented prefix sum.
        earlier = places - (1 << level)
        is_same = (earlier >= 0) & (ids[earlier] == ids)
        return sums + jnp.where(is_same[:, None], sums[earlier], 0)

    sums = rows_at(values.reshape(ids.size, -1), order).astype(jnp.float32)
    sums = lax.fori_loop(0, (ids.size - 1).bit_length(), add_earlier, sums)
    is_last = (ids != jnp.roll(ids, -1)) | (places == ids.size - 1)
    return jnp.where(is_last, ids, -1), sums
