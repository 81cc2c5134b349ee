"""The second half of a layer: an MLP, or a mixture of experts with its router."""

from flax import nnx
from jax import P, lax
from jaxtyping import Array

from q7x2_jax._blocks import feed_forward
from q7x2_jax.models._modules import Block, Options
from q7x2_jax.models._placement import on_each_device


class MLP(Block):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        super().__init__(options, feed_forward.mlp_shapes(stack.hidden, stack.mlp_width), rngs)

    def __call__(self, x: Array) -> Array:
        return feed_forward.mlp(self.weights, x, self.options.others)


class Mixture(Block):
    def __init__(self, options: Options, rngs: nnx.Rngs) -> None:
        stack = options.settings.stack
        assert stack.experts is not None
        super().__init__(options, feed_forward.mixture_shapes(stack.hidden, stack.experts), rngs)
        self.experts = stack.experts

    def __call__(self, x: Array) -> Array:
        """Each device sorts its own tokens, and runs its share of every expert's width on them."""
        axes = self.options.placement.axes
        rows, cut = P(axes("rows", len(x))), axes("heads", self.experts.width)

        def run(*arrays: Array) -> Array:
            y = feed_forward.run_experts(*arrays, implementation=self.options.others)
            return lax.psum(y, cut) if cut else y

        specs = rows, rows, rows, P(None, None, None, cut), P(None, cut)
        everywhere = on_each_device(run, specs, rows)
        return feed_forward.mixture(self.weights, x, self.experts, everywhere, self.options.others)
