"""Checks a call's token ids, and works out where its sequences lie.

A mask's real tokens are moved to the front of their row before the first layer, and the results are
moved back after the last. Causal attention then needs no mask, and a cache holds no padding. A
prefix tree is put in depth-first order likewise.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from q7x2_jax._core.checks import (
    Sizes,
    as_int32,
    by_row,
    check_mask,
    check_segments_alone,
    dtype_of,
    host_values,
    parents_by_row,
)
from q7x2_jax._core.layer_checks import check_mask_alone
from q7x2_jax._core.padding import within_offsets
from q7x2_jax._core.refusals import refused_by_mask, refused_by_offsets, refused_by_parents
from q7x2_jax._ops.segments.op import cu_seqlens_from_segment_ids
from q7x2_jax.models._tree import depth_first

IGNORED = -100
"""The label of a token that the loss leaves out."""


class Batch(NamedTuple):
    """A call's arrays. `offsets` are its `cu_seqlens`, and `embeds` stand in for `ids`."""

    ids: Any
    mask: Any = None
    segment_ids: Any = None
    offsets: Any = None
    parents: Any = None
    labels: Any = None
    weights: Any = None
    embeds: Any = None

    @property
    def inputs(self) -> Array:
        return self.ids if self.embeds is None else self.embeds

    def checked(self, vocabulary: int, width: int) -> "Batch":
        """Values on the host that have no meaning raise. Others will give NaN."""
        batch = Batch(*(np.asarray(x) if isinstance(x, list | tuple) else x for x in self))
        sizes = Sizes(D=width)
        real: Any = np.True_
        name = "input_ids" if batch.embeds is None else "inputs_embeds"
        if batch.embeds is None:
            sizes.integers(name, batch.ids, "B T")
        elif batch.ids is None:
            sizes.floats(name, batch.embeds, "B T D")
        else:
            raise ValueError("input_ids and inputs_embeds cannot both be given")
        if 0 in batch.inputs.shape:
            raise ValueError(f"{name} must hold a token, got shape {list(batch.inputs.shape)}")
        if batch.mask is not None:
            dtype_of("attention_mask", batch.mask)
            sizes.match("attention_mask", batch.mask, "B T")
            check_mask(batch.mask, *batch.inputs.shape[:2])
            real = real & _where_set(batch.mask)
        if batch.segment_ids is not None:
            sizes.integers("segment_ids", batch.segment_ids, "B T")
            _check_range("segment_ids", batch.segment_ids, -(2**31), 2**31)
            real = real & _where_set(batch.segment_ids)
        if batch.offsets is not None or batch.parents is not None:
            batch, real = batch._with_offsets_by_row(sizes)
        _check_range("input_ids", batch.ids, 0, vocabulary, real)
        if batch.labels is not None:
            sizes.integers("labels", batch.labels, "B T")
            labels = host_values(batch.labels)
            real = real & (False if labels is None else labels != IGNORED)
            _check_range(f"labels other than {IGNORED}", labels, 0, vocabulary, real)
        if batch.weights is not None:
            _check_weights(sizes, batch.weights, real)
        ids, labels = (None if x is None else as_int32(x) for x in (batch.ids, batch.labels))
        return batch._replace(ids=ids, labels=labels)

    def _with_offsets_by_row(self, sizes: Sizes) -> tuple["Batch", Any]:
        """Checks them, and also gives the tokens that the host knows to lie within them."""
        check_mask_alone(self.mask, self.offsets)
        check_segments_alone(self.segment_ids, self.offsets)
        sizes.packing(self.offsets)
        sizes.tree(self.parents, self.offsets)
        if sizes["N+1"] < 2:
            raise ValueError("cu_seqlens must describe at least one sequence, got one offset a row")
        (offsets,), length = by_row(sizes["B"], self.offsets), sizes["T"]
        values = host_values(offsets)
        real = np.False_ if values is None else within_offsets(values, np.arange(length), length)
        parents = parents_by_row(sizes["B"], self.parents)
        return self._replace(offsets=offsets, parents=parents), real

    def as_prompts(self, vocabulary: int, width: int) -> "Batch":
        """Like `checked`, but waits for a GPU's values: generating will wait for it anyway."""
        batch = Batch(*map(_on_host, self)).checked(vocabulary, width)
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


def _check_weights(sizes: Sizes, weights: Any, counted: Any) -> None:
    if jnp.issubdtype(dtype_of("weights", weights), jnp.complexfloating):
        raise TypeError(f"weights must be real numbers, got {weights.dtype}")
    sizes.match("weights", weights, "B T")
    if (values := host_values(weights)) is None:
        return
    if (bad := values[counted & ~(np.isfinite(values) & (values >= 0))]).size:
        raise ValueError(
            f"weights must be finite and not negative, got {bad[0]}: the loss divides by their "
            "sum. For advantages, multiply them with log_probs"
        )


def _check_range(name: str, array: Any, low: int, end: int, counted: Any = True) -> None:
    values = host_values(array)
    if values is not None and (bad := values[counted & ((values < low) | (values >= end))]).size:
        raise ValueError(f"{name} must be from {low} to {end - 1}, got {bad[0]}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """Where a call's sequences lie, once masked tokens have been moved to the end of their row.

    Attributes:
        positions: Each token's place in its sequence, cached tokens included. 0 for padding.
        real: The tokens that are not padding.
        refused: The rows whose mask, offsets or parents have no meaning.
        order: The caller's place of each token, or None if none has moved.
        ends: The place after each token's sequence or subtree, or None if rows are not packed.
        offsets: The sequences' bounds, as `cu_seqlens`, or None if each row is one whole sequence.
        parents: Those of a prefix tree, or None.
        previous: In a tree, the place of the token before each one on its path.
        is_first: No token comes before these, so a cache need not be read.
        in_place: A cache may be taken as a pool, which spares a loop's step a copy of it.
        counts_loads: Layers with experts report how they route the real tokens.
    """

    positions: Int[Array, "B T"]
    real: Bool[Array, "B T"]
    refused: Bool[Array, " B"]
    order: Int[Array, "B T"] | None
    ends: Int[Array, "B T"] | None
    offsets: Int[Array, "B offsets"] | None
    parents: Int[Array, "B N"] | None = None
    previous: Int[Array, "B T"] | None = None
    is_first: bool = field(default=True, metadata={"static": True})
    in_place: bool = field(default=False, metadata={"static": True})
    counts_loads: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch, cached: Int[Array, " B"] | None) -> "Tokens":
        rows, length = shape = batch.inputs.shape[:2]
        if batch.offsets is not None:
            return cls._of_offsets(batch.offsets, batch.parents, length)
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
            is_last = ids != jnp.roll(ids, -1, axis=1)
            ends = lax.cummin(jnp.where(is_last, places + 1, length), axis=1, reverse=True)
            offsets = cu_seqlens_from_segment_ids(ids, length)
            tokens = replace(tokens, real=ids != 0, ends=ends, offsets=offsets)
            places -= lax.cummax(jnp.where(jnp.roll(is_last, 1, axis=1), places, 0), axis=1)
        places += 0 if cached is None else cached[:, None]
        return replace(tokens, positions=jnp.where(tokens.real, places, 0), is_first=cached is None)

    @classmethod
    def _of_offsets(cls, offsets: Array, given: Array | None, length: int) -> "Tokens":
        parents = jnp.full_like(offsets[:, 1:], -1) if given is None else given
        refused = refused_by_offsets(offsets, length) | refused_by_parents(parents)
        whole = jnp.full(offsets.shape[1], length, jnp.int32).at[0].set(0)
        offsets = jnp.where(refused[:, None], whole, offsets)
        parents = jnp.where(refused[:, None], -1, parents)
        tree = jax.vmap(partial(depth_first, length=length))(offsets, parents)
        real = jnp.arange(length)[None] < tree.offsets[:, -1:]
        tokens = cls(tree.positions, real, refused, tree.order, tree.ends, tree.offsets)
        if given is None:
            return tokens
        return replace(tokens, parents=tree.parents, previous=tree.previous)

    def moved(self, x: Array) -> Array:
        """`[B, T, ...]` values, from the caller's order to the layers'."""
        return x if self.order is None else _permuted(x, self.order)

    def restored(self, x: Array) -> Array:
        """`[B, T, ...]` values in the caller's order."""
        return x if self.order is None else _permuted(x, jnp.argsort(self.order, axis=1))

    def predictors(self, hidden: Array) -> Array:
        """For each token, the hidden state of the one before it."""
        if self.previous is None:
            return jnp.roll(hidden, 1, axis=1)
        # A parent's last token sums its children's gradients.
        return _permuted(hidden.astype(jnp.float32), self.previous).astype(hidden.dtype)

    def predicted(self, x: Array, fill: int) -> Array:
        """The caller's `x` for each token that has one before it, or else `fill`."""
        return jnp.where(self.real & (self.positions > 0), self.moved(x), fill)


def _permuted(x: Array, order: Int[Array, "B T"]) -> Array:
    return jnp.take_along_axis(x, jnp.expand_dims(order, range(2, x.ndim)), axis=1)
