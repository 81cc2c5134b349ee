"""The language model: an embedding, decoder layers, a norm and a head."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from q7x2_jax._core.checks import Sizes, check_count, check_flag, check_number
from q7x2_jax._core.dispatch import Implementation, check_implementation
from q7x2_jax.models import _adapters, _loading, _peft, _programs, _saving
from q7x2_jax.models._cache import CausalLMCache, check_cache, empty_cache
from q7x2_jax.models._checkpoint import ADAPTER_CONFIG, Source
from q7x2_jax.models._embedding import resized, table_shape
from q7x2_jax.models._feed_forward import Balance
from q7x2_jax.models._layers import MIXERS, DecoderLayer, read_layers
from q7x2_jax.models._modules import Mixer, Options
from q7x2_jax.models._placement import Placement
from q7x2_jax.models._sampling import Sampler, padded_length, round_up
from q7x2_jax.models._settings import token_ids
from q7x2_jax.models._tokens import Batch
from q7x2_jax.nn._parameters import MeshAxes, check_sharding, float_dtype


class CausalLM(nnx.Module):
    """The text model of Qwen3.5, dense or with experts, Qwen3-Next, Kimi Linear or OLMo-Hybrid.

    Args:
        config: `config.json` as a dict. A setting that the model cannot honour raises.
        dtype: The activations' dtype; `param_dtype` by default.
        param_dtype: The parameters' dtype.
        sharding: Maps `"embed"` and `"heads"` to axes of the current mesh. The second also cuts the
            MLPs' and experts' widths, and the vocabulary.
        remat: Whether the backward pass computes each layer again, to save memory.
        implementation: As for `GatedDeltaNet`. `"xla"` also keeps attention off cuDNN.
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
        mixers: Sequence[type[Mixer]] = (),
        rngs: nnx.Rngs,
    ) -> None:
        check_sharding(sharding)
        check_flag("remat", remat)
        check_implementation(implementation)
        param_dtype = float_dtype("param_dtype", param_dtype)
        dtype = param_dtype if dtype is None else float_dtype("dtype", dtype)
        (settings, classes), placement = read_layers(config, mixers), Placement.of(sharding)
        self.options = options = Options(
            settings, placement, dtype, param_dtype, bool(remat), implementation
        )

        stack = settings.stack
        table = table_shape(stack.vocabulary, stack.hidden)
        self.embedding = options.parameter(table, rngs)
        layers = zip(stack.layers, classes, strict=True)
        self.layers = nnx.List([DecoderLayer(options, kind, mixer, rngs) for kind, mixer in layers])
        self.norm = options.parameter((stack.hidden,), rngs)
        self.head = None if stack.tied_embeddings else options.parameter(table, rngs)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Loads safetensors from a folder or the Hugging Face hub, straight onto the mesh.

        Args:
            name_or_folder: Such as `"Qwen/Qwen3.5-0.8B"`. Of a multimodal model, the text model.
            revision: A branch, tag or commit on the hub.
            overrides: Settings that replace those of the text model's `config.json`.
            options: The constructor's, without `rngs`. Unless `param_dtype` is given, each
                parameter keeps the dtype that it was stored in. Training needs `"float32"`.
        """
        return _loading.load(cls, name_or_folder, revision, overrides, options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers loads. An older one stays until this is whole."""
        mixers = [*{type(x.mixer) for x in self.layers}]
        fresh = nnx.eval_shape(lambda: CausalLM(self.config, mixers=mixers, rngs=nnx.Rngs(0)))
        _saving.save(self, folder, fresh)

    def add_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        targets: str | Sequence[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """Adds adapters, which are float32 `nnx.LoRAParam`s and change nothing at first.

        Args:
            rank: Of each update.
            alpha: An update is scaled by `alpha / rank`, which is 1 by default.
            targets: transformers' names of modules, or their ends. The default is `"all-linear"`:
                all projections but the head, the router (`"gate"`) and the routed `"experts"`.
            rngs: The source of the first values.
        """
        _adapters.add(self, rank, alpha, targets, rngs)

    def merge_lora(self) -> None:
        """Moves the adapters' updates into the weights. It raises if rounding would spoil them."""
        _adapters.merge(self)

    def save_adapter(
        self, folder: str | os.PathLike[str], *, base_model: str | None = None
    ) -> None:
        """Writes the adapters in PEFT's format. `base_model` is the name that PEFT will load."""
        _peft.save(self, folder, base_model)

    def load_adapter(
        self, name_or_folder: str | os.PathLike[str], *, revision: str | None = None
    ) -> None:
        """Adds the adapters of a folder or a hub repository in PEFT's format."""
        _peft.load(self, Source.find(name_or_folder, revision, ADAPTER_CONFIG))

    @property
    def config(self) -> dict[str, Any]:
        """The text model's `config.json`. It follows changes to the embedding, head and mixers."""
        stack, names = self.options.settings.stack, [x.mixer.layer_type for x in self.layers]
        config = self.options.config | {"vocab_size": self.embedding.shape[0]}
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
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        parents: Int[Array, "*B parents"] | None = None,
        cache: CausalLMCache | None = None,
    ) -> tuple[Float[Array, "B T V"], CausalLMCache | None]:
        """The logits of each token's successor, and the cache after these tokens if one is given.

        Args:
            input_ids: The tokens. Padding may hold any id, and its logits are 0.
            attention_mask: 1 for each real token of this call. The others are skipped.
            segment_ids: A sequence starts wherever the id changes, and 0 is padding. They go with
                no cache.
            cu_seqlens: Offsets of packed sequences, in place of both and likewise with no cache.
            parents: They make those sequences a prefix tree, as from `pack_prefixes`. Each gets
                what it would get after its ancestors in a row of its own.
            cache: From `init_cache` or from the call before.
        """
        batch = Batch(input_ids, attention_mask, segment_ids, cu_seqlens, parents)
        batch = batch.checked(*self.embedding.shape)
        check_cache(self, cache, batch)
        return _programs.outputs(self, batch, cache, as_logits=True)

    def hidden_states(
        self,
        input_ids: Int[Array, "B T"] | None = None,
        *,
        inputs_embeds: Float[Array, "B T D"] | None = None,
        cache: CausalLMCache | None = None,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        parents: Int[Array, "*B parents"] | None = None,
    ) -> tuple[Float[Array, "B T D"], CausalLMCache | None]:
        """Like the call, but gives the last norm's output, which is 0 for padding.

        `inputs_embeds` may stand in for `input_ids`.
        """
        batch = Batch(
            input_ids, attention_mask, segment_ids, cu_seqlens, parents, embeds=inputs_embeds
        )
        batch = batch.checked(*self.embedding.shape)
        check_cache(self, cache, batch)
        return _programs.outputs(self, batch, cache, as_logits=False)

    def logits(self, hidden: Float[Array, "*tokens D"]) -> Float[Array, "*tokens V"]:
        """The head's output for any of the vectors that `hidden_states` gave."""
        Sizes(D=self.embedding.shape[1]).floats("hidden", hidden, "*tokens D")
        return _programs.logits(self, hidden)

    def log_probs(
        self,
        input_ids: Int[Array, "B T"],
        *,
        temperature: float = 1.0,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        parents: Int[Array, "*B parents"] | None = None,
    ) -> Float[Array, "B T"]:
        """Each token's log-probability, given the real tokens before it in its sequence.

        It is in float32, and 0 for padding and for a sequence's first token. Neither pass holds all
        logits at once. `temperature` divides the logits.
        """
        check_number("temperature", temperature)
        if temperature <= 0:
            raise ValueError(f"temperature must be above 0, got {temperature}")
        batch = Batch(input_ids, attention_mask, segment_ids, cu_seqlens, parents)
        batch = batch.checked(*self.embedding.shape)
        return _programs.log_probs(self, batch, np.float32(temperature))

    def init_cache(self, batch_size: int, max_length: int) -> CausalLMCache:
        """The cache of `batch_size` empty rows, each with room for `max_length` real tokens."""
        check_count("batch_size", batch_size)
        check_count("max_length", max_length)
        return empty_cache(self, int(batch_size), int(max_length))

    def loss(
        self,
        input_ids: Int[Array, "B T"],
        labels: Int[Array, "B T"] | None = None,
        *,
        weights: Shaped[Array, "B T"] | None = None,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        parents: Int[Array, "*B parents"] | None = None,
    ) -> Float[Array, ""]:
        """The mean cross-entropy of the next token. It never holds all logits at once.

        `labels` are `input_ids` by default. They are not shifted, and −100 is ignored. No token
        predicts padding or another segment. `weights` weight each label, and the mean divides by
        their sum. With nothing to predict, it is 0. In a tree, a shared token counts once.

        With `output_router_logits` in the config, the router's balance loss is added.
        """
        self.options.settings.check_trainable()
        batch = Batch(input_ids, attention_mask, segment_ids, cu_seqlens, parents, labels, weights)
        balance = Balance.of(self.options.config)
        return _programs.loss(self, batch.checked(*self.embedding.shape), balance)

    def expert_loads(
        self,
        input_ids: Int[Array, "B T"],
        *,
        attention_mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        cu_seqlens: Int[Array, "*B offsets"] | None = None,
        parents: Int[Array, "*B parents"] | None = None,
    ) -> Float[Array, "layers E"]:
        """For each layer with experts, how many real tokens go to each of them, in float32."""
        batch = Batch(input_ids, attention_mask, segment_ids, cu_seqlens, parents)
        batch = batch.checked(*self.embedding.shape)
        return _programs.expert_loads(self, batch)

    def resize_embeddings(self, size: int, *, rngs: nnx.Rngs) -> None:
        """Gives the embedding and the head `size` rows. New ones start near the old ones' mean."""
        check_count("size", size)
        special = *self.eos_token_ids, self.options.settings.pad_id or 0
        if size < self.embedding.shape[0] and max(special) >= size:
            raise ValueError(f"size must keep the end or padding token {max(special)}, got {size}")
        self.embedding = resized(self.options, self.embedding, int(size), rngs.params())
        if self.head is not None:
            self.head = resized(self.options, self.head, int(size), rngs.params())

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
        num_samples: int = 1,
        return_log_probs: bool = False,
    ) -> Any:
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
            num_samples: Each prompt gets so many consecutive rows, and is read once.
            return_log_probs: Also gives each new token's log-probability: at the temperature, or
                at 1 if that is 0, and before `top_k` and `top_p`. It is 0 after an end token.

        Returns:
            The new tokens alone, as `[B * num_samples, max_new_tokens]`, or those and their
            log-probabilities. A row whose logits are NaN has −1 and NaN from there on.
        """
        check_count("max_new_tokens", max_new_tokens, least=0)
        check_count("num_samples", num_samples)
        check_flag("return_log_probs", return_log_probs)
        sampler = Sampler.checked(key, temperature, top_k, top_p)
        sampler = replace(sampler, with_log_probs=bool(return_log_probs))
        ends = self.eos_token_ids if eos_token_id is None else eos_token_id
        end_ids = np.array(token_ids("eos_token_id", ends), np.int32)
        batch = Batch(input_ids, attention_mask).as_prompts(*self.embedding.shape)
        batch = batch.padded(padded_length(*batch.ids.shape))
        limit, room = np.int32(max_new_tokens), round_up(max_new_tokens, 256)
        tokens, scores = _programs.generate(
            self, batch, sampler, end_ids, limit, room=room, samples=int(num_samples)
        )
        results = tokens if scores is None else (tokens, scores)
        return _programs.first_columns(results, int(max_new_tokens))
