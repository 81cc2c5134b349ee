"""Draws from each row's softmax, cut to `top_k` and `top_p`, without sorting the vocabulary.

Tokens rank by their logit, and among equal ones by their id. The vocabulary is taken in blocks, so
that only sums and maxima go over all of it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_BLOCK = 128
_TRIES = 4  # With a `top_p` of 0.9, one row in 10,000 needs more.
_TINY = jnp.finfo(jnp.float32).tiny


def draw(
    key: Array,
    logits: Float[Array, "B V"],
    peaks: Float[Array, " B"],
    temperature: Array,
    top_k: int | None,
    top_p: Array | None,
) -> Int[Array, " B"]:
    """`peaks` are the rows' maxima. `top_p` keeps the fewest of the `top_k` that reach it."""
    (rows, vocabulary), scale = logits.shape, 1 / jnp.maximum(temperature, _TINY)
    blocks = jnp.pad(logits, ((0, 0), (0, -vocabulary % _BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, -1, _BLOCK)
    if top_k is None or top_k >= vocabulary:
        return _from_nucleus(key, blocks, peaks, scale, top_p)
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


def _from_nucleus(
    key: Array, blocks: Array, peaks: Array, scale: Array, top_p: Array | None
) -> Array:
    """Draws a few tokens, and takes the first that lies in the nucleus.

    If none does, it draws again from those that rank above them all. Each draw keeps the odds
    within the nucleus. One pass checks the few together, since each round waits for the host.
    """
    peak = peaks[:, None, None].astype(jnp.float32)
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

    masses = weights(blocks, ids, None).sum(axis=2)
    if top_p is None:
        return pick(key, masses, None)
    limit = jnp.maximum(top_p * masses.sum(axis=1), _TINY)

    def attempt(key: Array, masses: Array, above: Array | None) -> tuple[Array, Array, Array]:
        """The next key, a token, and whether it lies outside. If so, it is the best of the few."""
        keys = jax.random.split(key, 1 + _TRIES)
        tokens = jax.vmap(pick, (0, None, None))(keys[1:], masses, above)
        better = jnp.stack([weights(blocks, ids, x).sum(axis=(1, 2)) for x in tokens])
        is_outside = better >= limit
        taken = jnp.where(is_outside, better, 0).argmin(axis=0)
        return keys[0], _at(tokens.T, taken), is_outside.all(axis=0)

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, old, was_outside = state
        key, new, is_outside = attempt(key, weights(blocks, ids, old).sum(axis=2), old)
        return key, jnp.where(was_outside, new, old), was_outside & is_outside

    return lax.while_loop(lambda x: x[2].any(), again, attempt(key, masses, None))[1]


def _at(rows: Array, places: Array) -> Array:
    return rows[jnp.arange(len(rows)), places]
