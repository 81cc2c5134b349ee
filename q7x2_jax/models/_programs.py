"""The compiled program behind each of the model's calls. Their arguments have been checked."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P, lax
from jaxtyping import Array, Float

from q7x2_jax._blocks.common import project
from q7x2_jax._core.refusals import nan_where
from q7x2_jax.models._attention import Attention
from q7x2_jax.models._cache import CausalLMCache, cache_specs, empty_cache, placed
from q7x2_jax.models._embedding import embed
from q7x2_jax.models._feed_forward import Balance, Loads
from q7x2_jax.models._latent_attention import LatentAttention
from q7x2_jax.models._loss import mean_cross_entropy, target_log_probs
from q7x2_jax.models._placement import on_automatic_axes, rows_like
from q7x2_jax.models._precision import watched
from q7x2_jax.models._sampling import Sampler, decode
from q7x2_jax.models._stack import run_layers
from q7x2_jax.models._tokens import IGNORED, Batch, Tokens

if TYPE_CHECKING:
    from q7x2_jax.models._causal_lm import CausalLM


@partial(jax.jit, static_argnames="as_logits")
def outputs(
    model: "CausalLM", batch: Batch, cache: CausalLMCache | None, *, as_logits: bool
) -> tuple[Array, CausalLMCache | None]:
    def run(model: "CausalLM", batch: Batch, cache: CausalLMCache | None) -> Any:
        out = _forward(model, batch, cache)
        hidden = out.tokens.restored(out.hidden)
        return _project_to_logits(model, hidden) if as_logits else hidden, out.cache

    specs = rows_like(batch.inputs), cache and cache_specs(model, len(batch.inputs))
    return on_automatic_axes(run, specs)(watched(model), batch, cache)


@jax.jit
def logits(model: "CausalLM", hidden: Array) -> Array:
    hidden = hidden.astype(model.options.dtype)
    spec = rows_like(hidden) if hidden.ndim > 1 else P()
    return on_automatic_axes(_project_to_logits, spec)(watched(model), hidden)


@jax.jit
def log_probs(model: "CausalLM", batch: Batch, temperature: Array) -> Array:
    def run(model: "CausalLM", batch: Batch, temperature: Array) -> Array:
        out = _forward(model, batch)
        targets = out.tokens.predicted(batch.ids, IGNORED)
        scores = target_log_probs(
            out.tokens.predictors(out.hidden), _head(model), targets, temperature
        )
        # A real token that is no id at all must not pass for an ignored label.
        is_broken = out.tokens.real & (out.tokens.moved(batch.ids) == IGNORED)
        return out.tokens.restored(nan_where(is_broken, scores))

    return on_automatic_axes(run, rows_like(batch.ids))(watched(model), batch, temperature)


@partial(jax.jit, static_argnums=2)
def loss(model: "CausalLM", batch: Batch, balance: Balance | None) -> Array:
    def run(model: "CausalLM", batch: Batch) -> Array:
        out = _forward(model, batch, counts_loads=balance is not None)
        predicted, hidden = out.tokens.predicted, out.tokens.predictors(out.hidden)
        targets = predicted(batch.ids if batch.labels is None else batch.labels, IGNORED)
        weights = 1.0 if batch.weights is None else predicted(batch.weights, 0)
        total = mean_cross_entropy(hidden, _head(model), targets, weights)
        experts = model.options.settings.stack.experts
        if balance is None or experts is None or out.loads is None:
            return total
        return total + balance.weight * out.loads.balance_loss(experts.active, balance.per_layer)

    return on_automatic_axes(run, P())(watched(model), batch)


@jax.jit
def expert_loads(model: "CausalLM", batch: Batch) -> Array:
    def run(model: "CausalLM", batch: Batch) -> Array:
        loads = _forward(model, batch, counts_loads=True).loads
        return jnp.zeros((0, 0), jnp.float32) if loads is None else loads.counts

    return on_automatic_axes(run, P())(lax.stop_gradient(model), batch)


@partial(jax.jit, static_argnames=("room", "samples"))
def generate(
    model: "CausalLM",
    batch: Batch,
    sampler: Sampler,
    end_ids: Array,
    limit: Array,
    *,
    room: int,
    samples: int,
) -> tuple[Array, Array | None]:
    def run(model: "CausalLM", batch: Batch, sampler: Sampler, end_ids: Array, limit: Array) -> Any:
        def advance(tokens: Array, cache: CausalLMCache) -> tuple[Array, Any]:
            # A pool's rows would all have to be on one device.
            in_place = jax.sharding.get_abstract_mesh().empty
            out = _forward(model, Batch(tokens[:, None]), cache, in_place=in_place)
            return _project_to_logits(model, out.hidden[:, 0]), out.cache

        last, cache = _read_prompts(model, batch, batch.ids.shape[1] + room)
        first = _project_to_logits(model, last)
        if samples > 1:
            first, cache = jax.tree.map(lambda x: jnp.repeat(x, samples, axis=0), (first, cache))
            cache = placed(model, cache)
        return decode(advance, first, cache, sampler, end_ids, limit, room)

    return on_automatic_axes(run, rows_like(batch.ids))(model, batch, sampler, end_ids, limit)


@partial(jax.jit, static_argnums=1)
def first_columns(arrays: Any, count: int) -> Any:
    """Compiled, since eager slicing takes the host longer and the GPU has nothing else to do."""
    return jax.tree.map(lambda x: x[:, :count], arrays)


class _Output(NamedTuple):
    """`hidden` is the last norm's output, in the order of `tokens` and with 0 for padding."""

    hidden: Float[Array, "B T D"]
    tokens: Tokens
    cache: CausalLMCache | None
    loads: Loads | None


def _forward(
    model: "CausalLM", batch: Batch, cache: CausalLMCache | None = None, **flags: bool
) -> _Output:
    """`flags` are those of `Tokens`."""
    options = model.options
    tokens = replace(Tokens.of(batch, cache and cache.lengths), **flags)  # type: ignore[arg-type]
    unaware = [type(x.mixer).__name__ for x in model.layers if not x.mixer.follows_trees]
    if unaware and batch.parents is not None:
        raise ValueError(f"parents needs mixers that set follows_trees, and {unaware[0]} does not")
    x = nan_where(tokens.refused, _embeddings(model, batch, tokens))
    if cache is not None and cache.max_length is not None:
        x = nan_where(tokens.positions >= cache.max_length, x)
    x, caches, loads = run_layers(
        list(model.layers), x, tokens, None if cache is None else cache.layers
    )
    if cache is not None:
        cache = CausalLMCache(caches, cache.lengths + jnp.sum(tokens.real, axis=1, dtype=jnp.int32))
    x = jnp.where(tokens.real[..., None], options.norm(x, model.norm[...], options.settings.eps), 0)
    stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *loads) if loads else None
    return _Output(options.placement.by_rows(x), tokens, cache, stacked)


def _read_prompts(
    model: "CausalLM", batch: Batch, max_length: int
) -> tuple[Float[Array, "B D"], CausalLMCache]:
    """The last norm's output for each row's last token, and the cache.

    If the last layer is attention, only its keys and values are needed for the other tokens, and
    XLA drops the rest. The last token then takes that layer again, which stores the same ones.
    """
    options, layers, tokens = model.options, list(model.layers), Tokens.of(batch, None)
    rows, lengths = len(batch.ids), jnp.sum(tokens.real, axis=1, dtype=jnp.int32)
    cut = len(layers) - isinstance(layers[-1].mixer, Attention | LatentAttention)
    empty, places = empty_cache(model, rows, max_length).layers, jnp.maximum(lengths - 1, 0)
    x = nan_where(tokens.refused, _embeddings(model, batch, tokens))
    x, caches, _ = run_layers(layers[:cut], x, tokens, empty[:cut])
    _, own, _ = run_layers(layers[cut:], x, tokens, empty[cut:])
    x = nan_where(lengths == 0, x[jnp.arange(rows), places, None])
    last = Tokens.of(Batch(None, embeds=x), places)
    x, own, _ = run_layers(layers[cut:], x, last, own)
    x = options.norm(x[:, 0], model.norm[...], options.settings.eps)
    return x, CausalLMCache(caches + own, lengths)


def _embeddings(model: "CausalLM", batch: Batch, tokens: Tokens) -> Array:
    options = model.options
    if batch.embeds is not None:
        x = jnp.where(tokens.real[..., None], tokens.moved(batch.embeds), 0)
    else:
        ids = jnp.where(tokens.real, tokens.moved(batch.ids), 0)
        x = embed(options.placement, model.embedding[...], ids)
        if (pad_id := options.settings.pad_id) is not None:  # transformers never trains it.
            x = jnp.where(ids[..., None] == pad_id, lax.stop_gradient(x), x)
    return options.placement.by_rows(x.astype(options.dtype))


def _head(model: "CausalLM") -> Array:
    return (model.embedding if model.head is None else model.head)[...]


def _project_to_logits(model: "CausalLM", hidden: Array) -> Array:
    rows = "abcefgh"[: hidden.ndim - 1]
    return project(f"{rows}d,vd->{rows}v", hidden, _head(model), model.options.others)
