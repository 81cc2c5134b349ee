"""Picks the next token from its logits, and loops until every row has ended."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._core.checks import check_count, check_number
from q7x2_jax.models._draw import draw

FAILED = -1
"""The token of a row whose logits are NaN."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Greedy without a key. The numbers are traced, so that new values need no compilation."""

    key: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: int | None = field(default=None, metadata={"static": True})
    with_log_probs: bool = field(default=False, metadata={"static": True})

    @classmethod
    def checked(cls, key: Any, temperature: Any, top_k: Any, top_p: Any) -> "Sampler":
        if temperature is None:
            temperature = float(any(x is not None for x in (key, top_k, top_p)))
        check_number("temperature", temperature)
        if temperature < 0:
            raise ValueError(f"temperature must not be negative, got {temperature}")
        if top_k is not None:
            check_count("top_k", top_k)
        if top_p is not None:
            check_number("top_p", top_p)
            if not 0 < top_p <= 1:
                raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        if temperature == 0:
            return cls()
        if key is None or isinstance(key, numbers.Number):
            raise ValueError(
                f"sampling needs a key, such as jax.random.key(0), got {key!r}. For the likeliest "
                "tokens, pass temperature=0"
            )
        top_p = None if top_p in (None, 1) else float(top_p)
        return cls(key, float(temperature), top_p, top_k and int(top_k))

    def pick(self, logits: Float[Array, "B V"], step: Any) -> Int[Array, " B"]:
        tokens = jnp.argmax(logits, axis=1)  # That of a NaN, if there is one.
        peaks = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        if self.key is not None:
            key = jax.random.fold_in(self.key, step)
            tokens = draw(key, logits, peaks, self.temperature, self.top_k, self.top_p)
        return jnp.where(jnp.isfinite(peaks), tokens, FAILED).astype(jnp.int32)

    def log_probs(self, logits: Float[Array, "B V"], tokens: Array) -> Float[Array, " B"] | None:
        """At the temperature, and before `top_k` and `top_p`."""
        if not self.with_log_probs:
            return None
        logits = logits.astype(jnp.float32)
        logits -= logits.max(axis=1, keepdims=True)
        scores = jax.nn.log_softmax(logits if self.key is None else logits / self.temperature)
        return jnp.take_along_axis(scores, tokens[:, None], axis=1)[:, 0]


def decode(
    advance: Callable[[Array, Any], tuple[Array, Any]],
    logits: Float[Array, "B V"],
    cache: Any,
    sampler: Sampler,
    end_ids: Int[Array, " ends"],
    limit: Int[Array, ""],
    room: int,
) -> tuple[Int[Array, "B room"], Float[Array, "B room"] | None]:
    """Up to `limit` tokens, and their log-probabilities if the sampler gives them.

    `logits` give the first token, and `advance` gives the next logits.
    """

    def has_ended(tokens: Array) -> Array:
        return (tokens[:, None] == end_ids).any(axis=1) | (tokens == FAILED)

    def goes_on(state: Any) -> Array:
        step, tokens, *_ = state
        return (step < limit) & ~has_ended(tokens).all()

    def take_step(state: Any) -> Any:
        step, last, out, scores, cache = state
        logits, cache = advance(last, cache)
        tokens = jnp.where(has_ended(last), last, sampler.pick(logits, step))
        if (own := sampler.log_probs(logits, tokens)) is not None:
            scores = scores.at[:, step].set(jnp.where(has_ended(last), 0, own))
        return step + 1, tokens, out.at[:, step].set(tokens), scores, cache

    tokens = sampler.pick(logits, 0)
    out = jnp.broadcast_to(tokens[:, None], (len(tokens), room))
    if (scores := sampler.log_probs(logits, tokens)) is not None:
        scores = jnp.pad(scores[:, None], ((0, 0), (0, room - 1)))
    first = jnp.int32(1), tokens, out, scores, cache
    steps, tokens, out, scores, _ = lax.while_loop(goes_on, take_step, first)
    out = jnp.where(jnp.arange(room) < steps, out, tokens[:, None])
    return out, None if scores is None else jnp.where(out == FAILED, jnp.nan, scores)


def round_up(length: int, smallest: int) -> int:
    """One of a few sizes: steps of four while padding costs little, and of two from 1,024 on."""
    while smallest < length:
        smallest *= 4 if smallest < 1024 else 2
    return smallest


def padded_length(rows: int, length: int) -> int:
    """For prompts. Where padding costs time, there are four sizes between powers of two."""
    coarse = round_up(length, 64)
    step = max(coarse // 8, 256, 1024 >> rows.bit_length() - 1)
    return min(length + -length % step, coarse)
