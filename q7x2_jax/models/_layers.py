"""A decoder layer, and the choice of its modules."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from flax import nnx
from jaxtyping import Array

from q7x2_jax._blocks.common import with_norm
from q7x2_jax._core.configs.stack import DENSE, FULL, LINEAR, SPARSE, Layer
from q7x2_jax._core.configs.stack import LatentAttention as LatentHeads
from q7x2_jax.models._adapters import Adapter, with_adapters
from q7x2_jax.models._attention import Attention
from q7x2_jax.models._feed_forward import MLP, Loads, Mixture
from q7x2_jax.models._latent_attention import LatentAttention
from q7x2_jax.models._linear_attention import KimiAttention, LinearAttention
from q7x2_jax.models._modules import Mixer, Options
from q7x2_jax.models._settings import Settings, read_settings
from q7x2_jax.models._tokens import Tokens

MIXERS: dict[str, type[Mixer]] = {LINEAR: LinearAttention, FULL: Attention}
_FEED_FORWARDS: dict[str, type[MLP | Mixture]] = {DENSE: MLP, SPARSE: Mixture}


def read_layers(
    config: Mapping[str, Any], own: Sequence[type[Mixer]]
) -> tuple[Settings, list[type[Mixer]]]:
    """The settings, and each layer's mixer. To the settings, one of `own` is full attention."""
    by_type = _by_layer_type(own)
    names: Any = None
    if by_type and isinstance(config, Mapping):
        text = config.get("text_config") or config
        if isinstance(names := text.get("layer_types"), list | tuple):
            known = [Attention.layer_type if x in by_type else x for x in names]
            text = {**text, "layer_types": known}
            config = {**config, "text_config": text} if config.get("text_config") else text
    settings = read_settings(config)
    stack, built_in = settings.stack, dict(MIXERS)
    if stack.linear and stack.linear.has_channel_gates:
        built_in[LINEAR] = KimiAttention
    if isinstance(stack.attention, LatentHeads):
        built_in[FULL] = LatentAttention
    mixers = [built_in[x.mixer] for x in stack.layers]
    return settings, [by_type.get(names[i], x) if names else x for i, x in enumerate(mixers)]


def _by_layer_type(own: Sequence[type[Mixer]]) -> dict[str, type[Mixer]]:
    are_classes = isinstance(own, list | tuple) and all(isinstance(x, type) for x in own)
    if not are_classes or not all(issubclass(x, Mixer) for x in own):
        raise TypeError(f"mixers must be a list of subclasses of Mixer, got {own!r}")
    taken = {x.layer_type: x for x in MIXERS.values()}
    own = [x for x in own if x not in (*taken.values(), KimiAttention, LatentAttention)]
    for x in own:
        name = getattr(x, "layer_type", None)
        if not isinstance(name, str) or taken.setdefault(name, x) is not x:
            raise ValueError(f"{x.__name__}.layer_type must be a name of its own, got {name!r}")
    return {x.layer_type: x for x in own}


class DecoderLayer(nnx.Module):
    """A mixer, then an MLP or a mixture of experts with its router, each with its own norm."""

    # A layer without any has no such attribute of its own, and so no such node in its pytree.
    adapters: Mapping[str, Adapter] = MappingProxyType({})

    def __init__(self, options: Options, kind: Layer, mixer: Any, rngs: nnx.Rngs) -> None:
        self.options, width = options, (options.settings.stack.hidden,)
        self.norms_outputs = options.settings.stack.olmo_norms and kind.mixer == FULL
        self.mixer_norm = options.parameter(width, rngs)
        self.mixer: Mixer = mixer(options, rngs)
        self.mlp_norm = options.parameter(width, rngs)
        self.mlp = _FEED_FORWARDS[kind.feed_forward](options, rngs)

    def __call__(
        self, x: Array, tokens: Tokens, cache: Any = None
    ) -> tuple[Array, Any, Loads | None]:
        options, by_rows = self.options, self.options.placement.by_rows

        def add(x: Array, weight: nnx.Param, run: Callable[[Array], Any]) -> tuple[Array, Any]:
            norm = partial(options.norm, weight=weight[...], eps=options.settings.eps)
            x, y = (x, x) if self.norms_outputs else with_norm(x, norm)
            y, more = run(by_rows(y))
            y = y.astype(x.dtype)
            return by_rows(x + (by_rows(norm(y)) if self.norms_outputs else y)), more

        def feed_forward(x: Array) -> tuple[Array, Loads | None]:
            return mlp(x), mlp.loads(x, tokens.real) if tokens.counts_loads else None

        mixer = with_adapters(self.mixer, "mixer", self.adapters)
        mlp = with_adapters(self.mlp, "mlp", self.adapters)
        x, cache = add(x, self.mixer_norm, lambda x: mixer.mix(x, tokens, cache))
        x, loads = add(x, self.mlp_norm, feed_forward)
        return x, cache, loads
