"""Draws from each row's softmax, cut to `top_k` and `top_p`, without sorting the vocabulary.

Tokens rank by their logit, and among equal ones by their id. The vocabulary is taken in blocks, so
that only sums and maxima go over all of it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_BLOCK = 128
_TINY = jnp.finfo(jnp.float32).tiny


def draw(
    key: Array,
    logits: Float[Array, "B V"],
    temperature: Array,
    top_k: int | None,
    top_p: Array | None,
) -> Int[Array, " B"]:
    """`top_p` keeps the fewest of the `top_k` tokens whose probabilities reach it."""
    (rows, vocabulary), scale = logits.shape, 1 / jnp.maximum(temperature, _TINY)
    blocks = jnp.pad(logits, ((0, 0), (0, -vocabulary % _BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, -1, _BLOCK)
    if top_k is None or top_k >= vocabulary:
        return _from_nucleus(key, blocks, scale, top_p)
    # The k best tokens lie in the k blocks with the largest maxima.
    chosen = lax.top_k(blocks.max(axis=2), min(top_k, blocks.shape[1]))[1].sort(axis=1)
    candidates = jnp.take_along_axis(blocks, chosen[..., None], axis=1)
    best, places = lax.top_k(candidates.reshape(rows, -1).astype(jnp.float32), top_k)
    best = (best - best[:, :1]) * scale
    if top_p is not None:
        shares = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(shares, axis=1) - shares < top_p, best, -jnp.inf)
    place = _at(places, jax.random.categorical(key, best))
    return _at(chosen, place // _BLOCK) * _BLOCK + place % _BLOCK


def _from_nucleus(key: Array, blocks: Array, scale: Array, top_p: Array | None) -> Array:
    """Draws a token, and while it lies outside the nucleus, another from those that rank above it.

    Each draw keeps the odds within the nucleus. The mass above a token is on average half of what
    it was drawn from, so there are about 1 − ln(top_p) draws.
    """
    peak = blocks.max(axis=(1, 2), keepdims=True).astype(jnp.float32)
    ids = jnp.arange(blocks[0].size, dtype=jnp.int32).reshape(blocks.shape[1:])

    def weights(logits: Array, ids: Array, above: Array | None) -> Array:
        """Of `[B, blocks, _BLOCK]` logits, with 0 for those that do not rank above a token."""
        found = jnp.exp((logits.astype(jnp.float32) - peak) * scale)
        if above is None:
            return found
        least = _at(blocks.reshape(len(blocks), -1), above)[:, None, None]
        return jnp.where(
            (logits > least) | (logits == least) & (ids < above[:, None, None]), found, 0
        )

    def pick(key: Array, masses: Array, above: Array | None) -> Array:
        """A block by its mass, and then one of its tokens."""
        outer, inner = jax.random.split(key)
        number = jax.random.categorical(outer, jnp.log(masses))
        inside = weights(_at(blocks, number)[:, None], ids[number, None], above)[:, 0]
        return ids[number, jax.random.categorical(inner, jnp.log(inside))]

    key, first_key = jax.random.split(key)
    masses = weights(blocks, ids, None).sum(axis=2)
    tokens = pick(first_key, masses, None)
    if top_p is None:
        return tokens
    limit = jnp.maximum(top_p * masses.sum(axis=1), _TINY)

    def check(key: Array, tokens: Array) -> tuple[Array, Array, Array]:
        return key, tokens, weights(blocks, ids, tokens).sum(axis=2)

    def draw_again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (key, own_key), tokens, masses = jax.random.split(state[0]), *state[1:]
        is_outside = masses.sum(axis=1) >= limit
        return check(key, jnp.where(is_outside, pick(own_key, masses, tokens), tokens))

    return lax.while_loop(
        lambda x: (x[2].sum(axis=1) >= limit).any(), draw_again, check(key, tokens)
    )[1]


def _at(rows: Array, places: Array) -> Array:
    return rows[jnp.arange(len(rows)), places]
