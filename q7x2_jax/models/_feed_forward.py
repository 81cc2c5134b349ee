"""The second half of a layer: an MLP, or a mixture of experts with its router."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import P, lax
from jaxtyping import Array, Bool, Float

from q7x2_jax._blocks import feed_forward
from q7x2_jax._blocks.adapted import Adapted
from q7x2_jax._blocks.common import Arrays
from q7x2_jax._core.configs.config import Config
from q7x2_jax.models._modules import Block, Options
from q7x2_jax.models._placement import on_each_device

_KERNELS = {
    "down_proj": "down_kernel",
    "experts.down_proj": "experts_down_kernel",
    "gate": "router_kernel",
    "shared_expert_gate": "shared_gate_kernel",
}


class Loads(NamedTuple):
    """For each expert: the real tokens that chose it, and the sum of their probabilities for it."""

    counts: Float[Array, "*layers E"]
    probabilities: Float[Array, "*layers E"]

    def balance_loss(self, active: int, per_layer: bool) -> Float[Array, ""]:
        """The Switch Transformer's: the mean of each layer's, or that of all layers' tokens pooled.

        transformers pools them, which lets one layer starve an expert that another overloads.
        """
        counts, probabilities = (x if per_layer else x.sum(axis=0, keepdims=True) for x in self)
        tokens = jnp.maximum(counts.sum(axis=1, keepdims=True) / active, 1)
        return counts.shape[1] * jnp.sum(counts / tokens * (probabilities / tokens), axis=1).mean()


class Balance(NamedTuple):
    """What a config asks of the router's balance loss."""

    weight: float
    per_layer: bool

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Balance | None":
        config = Config("config", values)
        if not config.get("output_router_logits") or config.get("router_aux_loss_coef") == 0:
            return None
        if config.family == "kimi_linear":  # It is balanced by its router's bias.
            return None
        weight = config.positive("router_aux_loss_coef", 0.001)
        return cls(weight, config.flag("router_aux_loss_per_layer"))


class FeedForward(Block):
    def spread(self, name: str, b: Float[Array, "*E R outputs"]) -> Arrays:
        """An adapter's second matrix, laid out as the outputs of the kernel that it adds to."""
        if name in ("gate_proj", "up_proj"):
            halves = [b, jnp.zeros_like(b)]
            return {"up_kernel": jnp.stack(halves if name == "gate_proj" else halves[::-1], axis=1)}
        if name == "experts.gate_up_proj":
            return {"experts_up_kernel": b.reshape(*b.shape[:2], 2, -1)}
        return {_KERNELS[name]: b}


class MLP(FeedForward):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        super().__init__(options, feed_forward.mlp_shapes(stack.hidden, stack.mlp_width), rngs)

    def __call__(self, x: Array) -> Array:
        return feed_forward.mlp(self.weights, x, self.options.others)

    def loads(self, x: Array, real: Array) -> None:
        """It has no experts."""


class Mixture(FeedForward):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert stack.experts is not None
        super().__init__(options, feed_forward.mixture_shapes(stack.hidden, stack.experts), rngs)
        self.experts = stack.experts
        if self.experts.sigmoid_scale:  # It has no gradient, and so is no `nnx.Param`.
            self.router_bias = nnx.Variable(jnp.zeros(self.experts.count, jnp.float32))
            self.names += ("router_bias",)

    def __call__(self, x: Array) -> Array:
        """Each device sorts its own tokens, and runs its share of every expert's width on them."""
        axes = self.options.placement.axes
        rows, cut = P(axes("rows", len(x))), axes("heads", self.experts.width)

        def run(*arrays: Array) -> Array:
            y = feed_forward.run_experts(*arrays, implementation=self.options.others)
            return lax.psum(y, cut) if cut else y

        weights, on_width = self.weights, P(None, None, None, cut)
        up: Any = on_width, P(), on_width  # The kernel's, and its adapter's.
        down: Any = P(None, cut), P(None, cut), P()
        kernels = (
            Adapted(*own) if isinstance(weights[f"experts_{name}_kernel"], Adapted) else own[0]
            for name, own in (("up", up), ("down", down))
        )
        everywhere = on_each_device(run, (rows, rows, rows, *kernels), rows)
        return feed_forward.mixture(weights, x, self.experts, everywhere, self.options.others)

    def loads(self, x: Float[Array, "B T D"], real: Bool[Array, "B T"]) -> Loads:
        """It repeats the router's steps, which XLA merges with those of the call."""
        probabilities, _, chosen = feed_forward.route(
            self.weights, x, self.experts, self.options.others
        )
        is_chosen = (chosen[..., None] == jnp.arange(self.experts.count)).any(axis=2)
        counts = jnp.where(jnp.isnan(probabilities), jnp.nan, is_chosen)
        return Loads(*(x.sum(axis=(0, 1), where=real[..., None]) for x in (counts, probabilities)))
