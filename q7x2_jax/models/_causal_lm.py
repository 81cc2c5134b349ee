"""The language model: an embedding, decoder layers, a norm and a head."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from q7x2_jax._blocks.common import Axis, project
from q7x2_jax._core.checks import check_count, check_flag, host_values
from q7x2_jax._core.dispatch import Implementation, check_implementation
from q7x2_jax._core.refusals import nan_where
from q7x2_jax.models import _loading, _saving
from q7x2_jax.models._embedding import embed
from q7x2_jax.models._layers import MIXERS, DecoderLayer, read_layers
from q7x2_jax.models._loss import mean_cross_entropy
from q7x2_jax.models._modules import Mixer, Options
from q7x2_jax.models._placement import Placement, on_automatic_axes, rows_like
from q7x2_jax.models._precision import without_16bit_gradients
from q7x2_jax.models._sampling import Sampler, decode, round_up
from q7x2_jax.models._scan import call_layer, run_layers
from q7x2_jax.models._settings import token_ids
from q7x2_jax.models._tokens import Batch, Tokens
from q7x2_jax.nn._parameters import MeshAxes, check_sharding, float_dtype


class CausalLMCache(NamedTuple):
    """What a `CausalLM` carries from one call to the next.

    Attributes:
        layers: Each mixer's own: a `GatedDeltaNetCache`, or full attention's keys and values.
        lengths: How many real tokens each row has seen.
    """

    layers: tuple[Any, ...]
    lengths: Int[Array, " B"]

    @property
    def max_length(self) -> int | None:
        """None if the model has no full attention, and so no limit."""
        return next((x.max_length for x in self.layers if hasattr(x, "max_length")), None)


class CausalLM(nnx.Module):
    """The text model of Qwen3.5, dense or with experts, or of Qwen3-Next.

    Args:
        config: `config.json` as a dict. A setting that the model cannot honour raises.
        dtype: The activations' dtype; `param_dtype` by default.
        param_dtype: The parameters' dtype.
        sharding: Maps `"embed"` and `"heads"` to axes of the current mesh. The second also cuts the
            MLPs' and experts' widths, and the vocabulary.
        remat: Whether the backward pass computes each layer again, to save memory.
        implementation: As for `GatedDeltaNet`. `"xla"` also keeps attention off cuDNN.
        allow_16bit_gradients: Differentiating 16-bit parameters raises, since updates would be lost
            in them. This permits it, for an optimizer that keeps float32 copies of its own.
        mixers: Subclasses of `Mixer`, which the config's `layer_types` may name.
        rngs: The source of the first values.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        sharding: Mapping[str, MeshAxes] | None = None,
        remat: bool = False,
        implementation: Implementation | None = None,
        allow_16bit_gradients: bool = False,
        mixers: Sequence[type[Mixer]] = (),
        rngs: nnx.Rngs,
    ) -> None:
        check_sharding(sharding)
        check_flag("remat", remat)
        check_flag("allow_16bit_gradients", allow_16bit_gradients)
        check_implementation(implementation)
        self.allow_16bit_gradients = bool(allow_16bit_gradients)
        param_dtype = float_dtype("param_dtype", param_dtype)
        dtype = param_dtype if dtype is None else float_dtype("dtype", dtype)
        (settings, classes), placement = read_layers(config, mixers), Placement.of(sharding)
        self.options = options = Options(
            settings, placement, dtype, param_dtype, bool(remat), implementation
        )

        stack = settings.stack
        table = Axis(stack.vocabulary, "heads"), Axis(stack.hidden, "embed")
        self.embedding = options.parameter(table, rngs)
        layers = zip(stack.layers, classes, strict=True)
        self.layers = nnx.List([DecoderLayer(options, kind, mixer, rngs) for kind, mixer in layers])
        self.norm = options.parameter((stack.hidden,), rngs)
        self.head = None if stack.tied_embeddings else options.parameter(table, rngs)

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str], *, revision: str | None = None, **options: Any
    ) -> Self:
        """Loads safetensors from a folder or the Hugging Face hub, straight onto the mesh.

        Args:
            name_or_folder: Such as `"Qwen/Qwen3.5-0.8B"`. Of a multimodal model, the text model.
            revision: A branch, tag or commit on the hub.
            options: The constructor's, without `rngs`. Unless `param_dtype` is given, each
                parameter keeps the dtype that it was stored in. Training needs `"float32"`.
        """
        return _loading.load(cls, name_or_folder, revision, options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers loads. An older one stays until this is whole."""
        mixers = [*{type(x.mixer) for x in self.layers}]
        fresh = nnx.eval_shape(lambda: CausalLM(self.config, mixers=mixers, rngs=nnx.Rngs(0)))
        _saving.save(self, folder, fresh)

    @property
    def config(self) -> dict[str, Any]:
        """The text model's `config.json`. It follows changes to the embedding, head and mixers."""
        stack, names = self.options.settings.stack, [x.mixer.layer_type for x in self.layers]
        config = self.options.config | {"vocab_size": self._vocabulary}
        if (self.head is None) != stack.tied_embeddings:
            config["tie_word_embeddings"] = self.head is None
        built = [MIXERS[x.mixer].layer_type for x in stack.layers]
        if names != built and len(names) == len(built):
            config["layer_types"] = names
        return config

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens that end a row in `generate` by default."""
        return self.options.settings.end_ids

    def __call__(
        self,
        input_ids: Int[Array, "B T"],
        *,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cache: CausalLMCache | None = None,
    ) -> tuple[Float[Array, "B T V"], CausalLMCache | None]:
        """The logits of each token's successor, and the cache after these tokens if one is given.

        Args:
            input_ids: The tokens. Padding may hold any id, and its logits are 0.
            attention_mask: 1 for each real token of this call. The others are skipped.
            segment_ids: A sequence starts wherever the id changes, and 0 is padding. They go with
                no cache.
            cache: From `init_cache` or from the call before.
        """
        batch = Batch.checked(self._vocabulary, input_ids, attention_mask, segment_ids)
        if cache is not None:
            self._check_cache(cache, batch)
        return _logits(self, batch, cache)

    def init_cache(self, batch_size: int, max_length: int) -> CausalLMCache:
        """The cache of `batch_size` empty rows, each with room for `max_length` real tokens."""
        check_count("batch_size", batch_size)
        check_count("max_length", max_length)
        return _empty_cache(self, int(batch_size), int(max_length))

    def loss(
        self,
        input_ids: Int[Array, "B T"],
        labels: Int[Array, "B T"] | None = None,
        *,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, ""]:
        """The mean cross-entropy of the next token. It never holds all logits at once.

        `labels` are `input_ids` by default. They are not shifted, and −100 is ignored. No token
        predicts padding or another segment. With nothing to predict, the loss is 0.
        """
        self.options.settings.check_trainable()
        return _loss(
            self, Batch.checked(self._vocabulary, input_ids, attention_mask, segment_ids, labels)
        )

    def generate(
        self,
        input_ids: Int[Array, "B T"],
        *,
        max_new_tokens: int,
        attention_mask: Shaped[Array, "B T"] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        key: Array | None = None,
    ) -> Int[Array, "B max_new_tokens"]:
        """The tokens that follow each prompt, from one compiled loop that stops early.

        Args:
            input_ids: The prompts.
            max_new_tokens: The result's length.
            attention_mask: 1 for each real token. Padding may be on either side.
            temperature: Divides the logits. With 0, the likeliest token is taken. It is 1 by
                default if there is a `key`, a `top_k` or a `top_p`, and otherwise 0.
            top_k: Samples from only so many of the likeliest tokens.
            top_p: Samples from the fewest of those whose probabilities reach this.
            eos_token_id: After such a token, a row repeats it. The checkpoint's by default, and
                `[]` for none.
            key: The source of randomness, which sampling needs.

        Returns:
            The new tokens alone. A row whose logits are NaN has −1 from there on.
        """
        check_count("max_new_tokens", max_new_tokens, least=0)
        sampler = Sampler.checked(key, temperature, top_k, top_p)
        end_ids = token_ids(
            "eos_token_id", self.eos_token_ids if eos_token_id is None else eos_token_id
        )
        batch = Batch.prompts(self._vocabulary, input_ids, attention_mask)
        batch = batch.padded(round_up(batch.ids.shape[1], 64))
        limit, room = np.int32(max_new_tokens), round_up(max_new_tokens, 256)
        tokens = _generate(self, batch, sampler, np.array(end_ids, np.int32), limit, room)
        return tokens[:, :max_new_tokens]

    def _hidden(
        self,
        batch: Batch,
        cache: CausalLMCache | None,
        is_first: bool = False,
        in_place: bool = False,
    ) -> tuple[Array, Tokens, CausalLMCache | None]:
        """The last norm's output, in the order of `Tokens` and with 0 for padding."""
        settings, tokens = self.options.settings, Tokens.of(batch, cache and cache.lengths)
        x = self._embed(jnp.where(tokens.real, tokens.moved(batch.ids), 0))
        x = nan_where(tokens.refused, x)
        if cache is None:
            x = run_layers(list(self.layers), x, tokens)
        else:
            if cache.max_length is not None:
                x = nan_where(tokens.positions >= cache.max_length, x)
            tokens = replace(tokens, is_first=is_first, in_place=in_place)
            caches = list(cache.layers)
            for i, layer in enumerate(self.layers):
                x, caches[i] = call_layer(layer, x, tokens, caches[i])
            lengths = cache.lengths + jnp.sum(tokens.real, axis=1, dtype=jnp.int32)
            cache = CausalLMCache(tuple(caches), lengths)
        x = jnp.where(tokens.real[..., None], self.options.norm(x, self.norm[...], settings.eps), 0)
        return self.options.placement.by_rows(x), tokens, cache

    def _embed(self, ids: Array) -> Array:
        """An id outside the vocabulary gives NaN."""
        x = embed(self.options.placement, self.embedding[...], ids)
        if (pad_id := self.options.settings.pad_id) is not None:  # transformers never trains it.
            x = jnp.where(ids[..., None] == pad_id, lax.stop_gradient(x), x)
        return self.options.placement.by_rows(x.astype(self.options.dtype))

    @property
    def _head(self) -> Array:
        return (self.embedding if self.head is None else self.head)[...]

    @property
    def _vocabulary(self) -> int:
        return self.embedding.shape[0]

    def _zero_cache(self, rows: int, max_length: int) -> CausalLMCache:
        layers = tuple(layer.mixer.empty_cache(rows, max_length) for layer in self.layers)
        cache = CausalLMCache(layers, jnp.zeros(rows, jnp.int32))
        if not jax.sharding.get_abstract_mesh().auto_axes:
            return cache
        return lax.with_sharding_constraint(cache, self._cache_specs(rows))

    def _cache_specs(self, rows: int) -> Any:
        lengths: Any = P(self.options.placement.axes("rows", rows))
        layers = tuple(x.mixer.cache_specs(self.options, rows) for x in self.layers)
        return CausalLMCache(layers, lengths)

    def _check_cache(self, cache: Any, batch: Batch) -> None:
        if not isinstance(cache, CausalLMCache):
            raise TypeError(f"cache must come from init_cache, got {type(cache).__name__}")
        if batch.segment_ids is not None:
            raise ValueError(
                "segment_ids and cache cannot both be given: a cached row is one sequence"
            )
        (rows, length), limit = batch.ids.shape, cache.max_length
        wanted = _empty_cache.eval_shape(self, rows, limit or 1)
        if _kinds(cache) != _kinds(wanted):
            raise ValueError(
                f"cache must come from this model's init_cache, with a batch_size of {rows}, got "
                f"one with {len(cache.lengths)} rows and {len(cache.layers)} layers"
            )
        cached = host_values(cache.lengths)
        mask = np.ones((1, length)) if batch.mask is None else host_values(batch.mask)
        most = np.max(
            (0 if cached is None else cached) + (0 if mask is None else (mask != 0).sum(1))
        )
        if limit is not None and most > limit:
            raise ValueError(
                f"a row would have {most} tokens, and the cache's max_length is {limit}"
            )


def _guarded(model: CausalLM) -> CausalLM:
    return model if model.allow_16bit_gradients else without_16bit_gradients(model)


def _kinds(cache: CausalLMCache) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(cache)]


@partial(jax.jit, static_argnums=(1, 2))
def _empty_cache(model: CausalLM, rows: int, max_length: int) -> CausalLMCache:
    return on_automatic_axes(
        lambda: model._zero_cache(rows, max_length), model._cache_specs(rows)
    )()


@jax.jit
def _logits(model: CausalLM, batch: Batch, cache: CausalLMCache | None) -> Any:
    def run(model: CausalLM, batch: Batch, cache: CausalLMCache | None) -> Any:
        x, tokens, cache = model._hidden(batch, cache)
        return project("btd,vd->btv", tokens.restored(x), model._head, model.options.others), cache

    specs = rows_like(batch.ids), cache and model._cache_specs(len(batch.ids))
    return on_automatic_axes(run, specs)(_guarded(model), batch, cache)


@jax.jit
def _loss(model: CausalLM, batch: Batch) -> Array:
    def run(model: CausalLM, batch: Batch) -> Array:
        x, tokens, _ = model._hidden(batch, None)
        targets = tokens.targets(batch.ids if batch.labels is None else batch.labels)
        return mean_cross_entropy(x, model._head, targets)

    return on_automatic_axes(run, P())(_guarded(model), batch)


@partial(jax.jit, static_argnums=5)
def _generate(
    model: CausalLM, batch: Batch, sampler: Sampler, end_ids: Any, limit: Any, room: int
) -> Array:
    def run(model: CausalLM, batch: Batch, sampler: Sampler, end_ids: Any, limit: Any) -> Array:
        def advance(tokens: Array, cache: CausalLMCache) -> tuple[Array, Any]:
            # A pool's rows would all have to be on one device.
            in_place = jax.sharding.get_abstract_mesh().empty
            x, _, after = model._hidden(Batch(tokens[:, None]), cache, in_place=in_place)
            return project("bd,vd->bv", x[:, 0], model._head, model.options.others), after

        rows, length = batch.ids.shape
        x, _, cache = model._hidden(batch, model._zero_cache(rows, length + room), is_first=True)
        assert cache is not None
        last = nan_where(cache.lengths == 0, x[jnp.arange(rows), cache.lengths - 1])
        logits = project("bd,vd->bv", last, model._head, model.options.others)
        return decode(advance, logits, cache, sampler, end_ids, limit, room)

    return on_automatic_axes(run, rows_like(batch.ids))(model, batch, sampler, end_ids, limit)
