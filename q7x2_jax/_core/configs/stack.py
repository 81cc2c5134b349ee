"""What a model's decoder is made of, and the share of it that one GPU of several holds."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, NamedTuple, Self

from q7x2_jax._core.configs.config import Config

FULL, SLIDING, LINEAR = "full attention", "sliding attention", "linear attention"
DENSE, SPARSE = "MLP", "MoE"

_MOST_LAYERS = 1000


@dataclass(frozen=True)
class Attention:
    q_heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int

    def checked(self, config: Config) -> Self:
        """These heads, if they can be those of the config's every attention layer."""
        for key in ("global_head_dim", "per_layer_config"):
            if config.get(key):
                raise ValueError(
                    f"{config.source} sets {key}, and only one size of attention head can be read. "
                    "Give a copy without it for each kind of layer"
                )
        if self.q_heads % self.kv_heads:
            expected = f"a divisor of the {self.q_heads} query heads"
            raise config.wrong("num_key_value_heads", expected, self.kv_heads)
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            expected = f"even and at most the head size, {self.head_dim}"
            raise config.wrong("the rotary size", expected, self.rotary_dim)
        return self

    def split(self, tp: int) -> Self | None:
        """One of `tp` GPUs' heads. KV heads are replicated if there are fewer than GPUs."""
        if self.q_heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            return None
        return replace(self, q_heads=self.q_heads // tp, kv_heads=max(self.kv_heads // tp, 1))


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA). `q_rank` is 0 if the queries are not compressed."""

    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    v_dim: int
    gate_dim: int = 0  # The output gate's channels for each head.

    def split(self, tp: int) -> Self | None:
        return None if self.heads % tp else replace(self, heads=self.heads // tp)


class LayerOptions(NamedTuple):
    """What a linear-attention layer's weights do not record."""

    eps: float = 1e-6
    gate_activation: Literal["silu", "sigmoid"] = "silu"
    allow_neg_eigval: bool = False
    lower_bound: float | None = None


@dataclass(frozen=True)
class LinearAttention:
    """With `low_rank`, the decay passes through `k_dim` channels.

    So does the output gate, unless `full_rank_gate` is set.
    """

    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    taps: int
    options: LayerOptions
    has_channel_gates: bool = False
    low_rank: bool = False
    full_rank_gate: bool = False

    @property
    def channels(self) -> int:
        """Of q, k and v together, which the convolution runs over."""
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim

    def split(self, tp: int) -> Self | None:
        if self.k_heads % tp:
            return None
        return replace(self, k_heads=self.k_heads // tp, v_heads=self.v_heads // tp)


class Layer(NamedTuple):
    mixer: str
    feed_forward: str


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    shared_width: int
    shared_gate: bool
    normalize_shares: bool  # Whether the chosen experts' shares are scaled to a sum of 1.
    latent: int = 0  # If not 0, the tokens are projected to this size for the routed experts.
    # If not 0, it scales the shares, which are sigmoids, and a bias steers the choice of experts.
    sigmoid_scale: float = 0

    def checked(self, config: Config) -> Self:
        if self.active > self.count:
            raise config.wrong(
                "num_experts_per_tok", f"at most the {self.count} experts", self.active
            )
        return self

    def split(self, tp: int) -> Self:
        return replace(self, width=ceil(self.width / tp), shared_width=ceil(self.shared_width / tp))


@dataclass(frozen=True)
class Stack:
    """A size that no layer uses is 0 or None."""

    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    tied_embeddings: bool
    attention: Attention | LatentAttention
    qk_norm: bool
    output_gate: bool
    linear: LinearAttention | None
    mlp_width: int
    experts: Experts | None = None
    window: int = 0
    # q's and k's norms span all heads, and in a layer of full attention each half ends in its norm.
    olmo_norms: bool = False

    def split(self, tp: int) -> Self | None:
        """One of `tp` GPUs' share, or None if the heads cannot be split so."""
        attention, linear = self.attention.split(tp), self.linear and self.linear.split(tp)
        if attention is None or (self.linear and linear is None):
            return None
        return replace(
            self,
            vocabulary=ceil(self.vocabulary / tp),
            attention=attention,
            linear=linear,
            mlp_width=ceil(self.mlp_width / tp),
            experts=self.experts and self.experts.split(tp),
        )


def read_depth(config: Config) -> int:
    if (depth := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}", depth)
    return depth
