"""The gated MLP, and the mixture of experts."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from q7x2_jax._blocks.adapted import plain, updated
from q7x2_jax._blocks.common import Arrays, Axis, Shape, project, rows_at
from q7x2_jax._core.configs.stack import Experts
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._ops.products.experts import expert_products


def mlp_shapes(hidden: int, width: int) -> dict[str, Shape]:
    outer, inner = Axis(hidden, "embed"), Axis(width, "heads")
    return {"up_kernel": (outer, 2, inner), "down_kernel": (inner, outer)}


def mlp(
    weights: Arrays, x: Float[Array, "B T D"], implementation: Implementation | None = None
) -> Float[Array, "B T D"]:
    inner = _swiglu(project("btd,dni->btni", x, weights["up_kernel"], implementation))
    return project("bti,id->btd", inner, weights["down_kernel"], implementation)


@jax.custom_vjp
def _swiglu(both: Float[Array, "*rows 2 I"]) -> Float[Array, "*rows I"]:
    return _gated(*jnp.unstack(both, axis=-2))


def _gated(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def _swiglu_backward(both: Array, cotangent: Array) -> tuple[Array]:
    """Finds both gradients in each half, and selects one. Any other way, XLA takes two passes."""
    is_gate, other = jnp.arange(2)[:, None] == 0, jnp.flip(both, -2)
    gate, up = jnp.where(is_gate, both, other), jnp.where(is_gate, other, both)
    cotangent = jnp.broadcast_to(cotangent[..., None, :], both.shape)
    d_gate, d_up = jax.vjp(_gated, gate, up)[1](cotangent)
    return (jnp.where(is_gate, d_gate, d_up),)


_swiglu.defvjp(lambda both: (_swiglu(both), both), _swiglu_backward)


def mixture_shapes(hidden: int, experts: Experts) -> dict[str, Shape]:
    """The shared expert's weights are named as an MLP's."""
    outer, each = Axis(hidden, "embed"), mlp_shapes(experts.latent or hidden, experts.width)
    latent: dict[str, Shape] = {
        "latent_down_kernel": (outer, experts.latent),
        "latent_up_kernel": (experts.latent, outer),
    }
    return {
        "router_kernel": (outer, experts.count),
        **{f"experts_{name}": (experts.count, *shape) for name, shape in each.items()},
        **(mlp_shapes(hidden, experts.shared_width) if experts.shared_width else {}),
        **({"shared_gate_kernel": (outer, 1)} if experts.shared_gate else {}),
        **(latent if experts.latent else {}),
    }


def run_experts(
    x: Float[Array, "B T D"],
    chosen: Int[Array, "B T k"],
    shares: Float[Array, "B T k"],
    up: Float[Array, "E D 2 I"],
    down: Float[Array, "E I D"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "B T D"]:
    """Sorts the tokens by expert, so that each expert multiplies only its own rows."""
    (count, width, hidden), active = down.shape, chosen.shape[2]
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.zeros(count + 1, jnp.int32).at[chosen + 1].add(1, wrap_negative_indices=False)
    offsets = sizes.cumsum()[None]

    def product(rows: Array, matrices: Array) -> Array:
        return expert_products(rows, matrices[None], offsets, implementation=implementation)

    def multiply(rows: Array, kernel: Array) -> Array:
        return updated([product(rows, plain(kernel))], rows, [kernel], product)[0]

    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    rows = _repeat_rows(active, x.reshape(-1, hidden), order, places)
    rows = multiply(rows[None], up.reshape(count, hidden, 2 * width))
    (rows,) = multiply(_swiglu(rows.reshape(1, -1, 2, width)), down)
    rows = _repeat_rows(1, rows, places, order).reshape(*chosen.shape, hidden)
    return (rows * shares[..., None]).sum(axis=2)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _repeat_rows(times: int, x: Array, order: Array, inverse: Array) -> Array:
    """`repeat(x, times)[order]` for a permutation, whose gradient is a gather too.

    JAX's own gradient is a scatter that adds atomically, which is several times slower.
    """
    return rows_at(x, lax.div(order, times))


def _repeat_rows_backward(times: int, inverse: Array, cotangent: Array) -> tuple[Array, None, None]:
    return rows_at(cotangent, inverse.reshape(-1, times)).sum(axis=1), None, None


_repeat_rows.defvjp(
    lambda times, x, order, inverse: (_repeat_rows(times, x, order, inverse), inverse),
    _repeat_rows_backward,
)


def route(
    weights: Arrays,
    x: Float[Array, "B T D"],
    experts: Experts,
    implementation: Implementation | None,
) -> tuple[Float[Array, "B T E"], Float[Array, "B T k"], Int[Array, "B T k"]]:
    """All experts' probabilities, and the shares and numbers of the chosen ones."""
    x = x.astype(jnp.float32) if experts.sigmoid_scale else x
    scores = project("btd,de->bte", x, weights["router_kernel"], implementation).astype(jnp.float32)
    if experts.sigmoid_scale:
        probabilities = jax.nn.sigmoid(scores)
        _, chosen = lax.top_k(probabilities + weights["router_bias"], experts.active)
        shares = jnp.take_along_axis(probabilities, chosen, axis=2)
    else:
        shares, chosen = lax.top_k(probabilities := jax.nn.softmax(scores), experts.active)
    if experts.normalize_shares:
        shares /= shares.sum(axis=2, keepdims=True) + 1e-20
    return probabilities, shares * (experts.sigmoid_scale or 1), chosen


def mixture(
    weights: Arrays,
    x: Float[Array, "B T D"],
    experts: Experts,
    run: Callable[..., Array] = run_experts,
    implementation: Implementation | None = None,
) -> Float[Array, "B T D"]:
    _, shares, chosen = route(weights, x, experts, implementation)
    kernels = (weights[f"experts_{name}_kernel"].astype(x.dtype) for name in ("up", "down"))

    def across(name: str, x: Array) -> Array:
        """Into the routed experts' latent space or out of it, if they have one."""
        return project("bti,io->bto", x, weights[name], implementation) if experts.latent else x

    y = run(across("latent_down_kernel", x), chosen, shares.astype(x.dtype), *kernels)
    y = across("latent_up_kernel", y)
    if not experts.shared_width:
        return y
    shared = mlp(weights, x, implementation)
    if experts.shared_gate:
        shared *= jax.nn.sigmoid(
            project("btd,do->bto", x, weights["shared_gate_kernel"], implementation)
        )
    return y + shared
