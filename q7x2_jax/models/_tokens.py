"""Checks a call's token ids, mask and segment ids, and works out where its sequences lie.

A mask's real tokens are moved to the front of their row before the first layer, and the results are
moved back after the last. Causal attention then needs no mask, and a cache holds no padding.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from q7x2_jax._core.checks import Sizes, as_int32, check_mask, dtype_of, host_values
from q7x2_jax._core.refusals import refused_by_mask
from q7x2_jax._ops.segments.op import cu_seqlens_from_segment_ids

IGNORED = -100
"""The label of a token that the loss leaves out."""


class Batch(NamedTuple):
    """A call's `[B, T]` arrays."""

    ids: Any
    mask: Any = None
    segment_ids: Any = None
    labels: Any = None

    @classmethod
    def checked(cls, vocabulary: int, *arrays: Any) -> "Batch":
        """Values on the host that have no meaning raise. Others will give NaN."""
        batch = cls(*(np.asarray(x) if isinstance(x, list | tuple) else x for x in arrays))
        sizes, real = Sizes(), np.True_
        sizes.integers("input_ids", batch.ids, "B T")
        if 0 in batch.ids.shape:
            raise ValueError(f"input_ids must hold a token, got shape {list(batch.ids.shape)}")
        if batch.mask is not None:
            dtype_of("attention_mask", batch.mask)
            sizes.match("attention_mask", batch.mask, "B T")
            check_mask(batch.mask, *batch.ids.shape)
            real = real & _where_set(batch.mask)
        if batch.segment_ids is not None:
            sizes.integers("segment_ids", batch.segment_ids, "B T")
            _check_range("segment_ids", host_values(batch.segment_ids), -(2**31), 2**31)
            real = real & _where_set(batch.segment_ids)
        if (ids := host_values(batch.ids)) is not None:
            _check_range("input_ids", np.where(real, ids, 0), 0, vocabulary)
        if batch.labels is not None:
            sizes.integers("labels", batch.labels, "B T")
            if (labels := host_values(batch.labels)) is not None:
                counted = np.where(real & (labels != IGNORED), labels, 0)
                _check_range(f"labels other than {IGNORED}", counted, 0, vocabulary)
        return batch._replace(
            ids=as_int32(batch.ids), labels=None if batch.labels is None else as_int32(batch.labels)
        )

    @classmethod
    def prompts(cls, vocabulary: int, ids: Any, mask: Any) -> "Batch":
        """Like `checked`, but waits for a GPU's values: generating will wait for it anyway."""
        batch = cls.checked(vocabulary, *map(_on_host, (ids, mask)))
        if batch.mask is None:
            return batch._replace(mask=np.ones(batch.ids.shape, bool))
        if not isinstance(batch.mask, np.ndarray):
            return batch
        if not (has_token := batch.mask.any(axis=1)).all():
            raise ValueError(
                f"attention_mask leaves no token in row {has_token.argmin()} to go on from"
            )
        return batch._replace(mask=batch.mask != 0)

    def padded(self, length: int) -> "Batch":
        """With padding after each row. On the host, this compiles nothing."""

        def pad(x: Any) -> Any:
            xp = np if isinstance(x, np.ndarray) else jnp
            return xp.pad(x, ((0, 0), (0, length - x.shape[1])))

        return jax.tree.map(pad, self)


def _on_host(x: Any) -> Any:
    values = host_values(x, wait=True)
    return x if values is None else values


def _where_set(flags: Any) -> Any:
    """Where the host knows them to be nonzero."""
    values = host_values(flags)
    return np.False_ if values is None else values != 0


def _check_range(name: str, values: np.ndarray | None, low: int, end: int) -> None:
    if values is not None and (bad := values[(values < low) | (values >= end)]).size:
        raise ValueError(f"{name} must be from {low} to {end - 1}, got {bad[0]}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """Where a call's sequences lie, once masked tokens have been moved to the end of their row.

    Attributes:
        positions: Each token's place in its sequence, cached tokens included. 0 for padding.
        real: The tokens that are not padding.
        refused: The rows whose mask has no meaning.
        order: The caller's place of each token, or None without a mask.
        first: The place at which each token's segment starts, or None without segments.
        offsets: The sequences' bounds, as `cu_seqlens`, or None if each row is one whole sequence.
        is_first: No token comes before these, so a cache need not be read.
        in_place: A cache may be taken as a pool, which spares a loop's step a copy of it.
    """

    positions: Int[Array, "B T"]
    real: Bool[Array, "B T"]
    refused: Bool[Array, " B"]
    order: Int[Array, "B T"] | None
    first: Int[Array, "B T"] | None
    offsets: Int[Array, "B offsets"] | None
    is_first: bool = field(default=True, metadata={"static": True})
    in_place: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch, cached: Int[Array, " B"] | None) -> "Tokens":
        rows, length = shape = batch.ids.shape
        places = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), shape)
        tokens = cls(places, jnp.ones(shape, bool), jnp.zeros(rows, bool), None, None, None)
        if batch.mask is not None:
            refused = refused_by_mask(batch.mask)
            is_masked = (batch.mask == 0) & ~refused[:, None]
            ends = jnp.sum(~is_masked, axis=1, keepdims=True, dtype=jnp.int32)
            order, offsets = jnp.argsort(is_masked, axis=1), jnp.pad(ends, ((0, 0), (1, 0)))
            tokens = cls(places, places < ends, refused, order, None, offsets)
        if batch.segment_ids is not None:
            ids = jnp.where(tokens.real, tokens.moved(batch.segment_ids), 0)
            first = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), places, 0), axis=1)
            offsets = cu_seqlens_from_segment_ids(ids, length)
            tokens = replace(tokens, real=ids != 0, first=first, offsets=offsets)
            places -= first
        places += 0 if cached is None else cached[:, None]
        return replace(tokens, positions=jnp.where(tokens.real, places, 0))

    def moved(self, x: Array) -> Array:
        """`[B, T]` values, from the caller's order to the layers'."""
        return x if self.order is None else jnp.take_along_axis(x, self.order, axis=1)

    def restored(self, x: Array) -> Array:
        """`[B, T, D]` values in the caller's order."""
        if self.order is None:
            return x
        return jnp.take_along_axis(x, jnp.argsort(self.order, axis=1)[..., None], axis=1)

    def targets(self, labels: Array) -> Int[Array, "B T"]:
        """What each token predicts: the label of the next one in its sequence, or `IGNORED`."""
        goes_on = self.real & (self.positions > 0)
        following = jnp.where(goes_on, self.moved(labels), IGNORED)[:, 1:]
        return jnp.pad(following, ((0, 0), (0, 1)), constant_values=IGNORED)
