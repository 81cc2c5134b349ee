"""The gated delta rule, cut along time. Each pass runs at full length once, after a `relay`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from q7x2_jax._core.checks import as_arrays, by_row
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.sharding import sharded_like, vary_alike
from q7x2_jax._ops.delta_rule.chunked import chunk_rule
from q7x2_jax._ops.delta_rule.shared import StateLayout, rescaled, split_scale
from q7x2_jax._ops.delta_rule.xla import log_decay, turned
from q7x2_jax.parallel._part import Part, describe_part, where, zeros
from q7x2_jax.parallel._peers import AxisName, Peers
from q7x2_jax.parallel._relay import relay


def chunk_gated_delta_rule(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    *,
    g: Float[Array, "B T Hv"] | Float[Array, "B T Hv K"],
    beta: Float[Array, "B T Hv"],
    axis_name: AxisName,
    scale: float | None = None,
    initial_state: Float[Array, "sequences Hv K V"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    normalize_qk: bool = False,
    a_log: Float[Array, " Hv"] | None = None,
    dt_bias: Float[Array, " Hv"] | Float[Array, "Hv K"] | None = None,
    lower_bound: float | None = None,
    state_layout: StateLayout = "kv",
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "sequences Hv K V"] | None]:
    """`q7x2_jax.chunk_gated_delta_rule` on rows whose tokens are spread over `axis_name`.

    Call it inside `jax.shard_map`, on every device of the mesh. q, k, v, g, beta and the output are
    this device's T tokens. `cu_seqlens` and the states are those of whole rows, and are the same on
    every device along the axis. Only states cross devices.

    Example:
        >>> import jax, jax.numpy as jnp, q7x2_jax
        >>> mesh = jax.make_mesh((1,), ("time",), (jax.sharding.AxisType.Auto,))
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "time"), out_specs=jax.P(None, "time"))
        ... def mix(x, gates):
        ...     return q7x2_jax.parallel.chunk_gated_delta_rule(
        ...         x, x, x, g=-gates, beta=gates, normalize_qk=True, axis_name="time"
        ...     )[0]
        >>> jax.jit(mix)(jnp.ones((1, 64, 2, 16)), jnp.full((1, 64, 2), 0.5)).shape
        (1, 64, 2, 16)
    """
    q, k, v, g, beta, initial_state = as_arrays(q, k, v, g, beta, initial_state)
    peers = Peers.along(axis_name)
    _, final = describe_part(
        *("chunk_gated_delta_rule", peers, q, k, v),
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        normalize_qk=normalize_qk,
        a_log=a_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        state_layout=state_layout,
        chunk_size=chunk_size,
        implementation=implementation,
    )
    static_scale, rescale = split_scale(scale, k.shape[3])
    rule = Rule(peers, implementation, static_scale, bool(normalize_qk), int(chunk_size))
    if a_log is not None:
        g = _activate(g, a_log, dt_bias, lower_bound)
    given = turned(initial_state, state_layout == "vk")
    out, state = run(rule, Tokens(q, k, v, g, beta), given, cu_seqlens, final is not None)
    state = turned(state, state_layout == "vk")
    return rescaled(out, rescale), None if final is None else state.reshape(final.shape)


def _activate(g: Array, a_log: Array, dt_bias: Array | None, lower_bound: float | None) -> Array:
    """The relay reads the decays, and so cannot leave this to the kernels."""
    x = g.astype(jnp.float32)
    x += 0 if dt_bias is None else dt_bias
    return log_decay(x, a_log.astype(jnp.float32).reshape(-1, *[1] * (g.ndim - 3)), lower_bound)


class Tokens(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array


class Rule(NamedTuple):
    """The static part of a call."""

    peers: Peers
    implementation: str | None
    scale: float
    normalize: bool
    chunk: int

    def local(self, tokens: Tokens, state: Any, offsets: Any, final_state: bool = True) -> Any:
        return chunk_rule(
            *(*tokens, None, None, state, offsets),
            implementation=self.implementation,
            scale=self.scale,
            normalize=self.normalize,
            chunk=self.chunk,
            lower_bound=None,
            values_first=False,
            final_state=final_state,
        )


@partial(jax.jit, static_argnums=(0, 4), inline=True)
def run(rule: Rule, tokens: Tokens, given: Any, cu_seqlens: Any, final_state: bool) -> Any:
    """The output, and the final states as `[B, N, Hv, K, V]` or None, for checked arguments."""
    batch, length = tokens.v.shape[:2]
    part = Part.of(rule.peers, batch, length, cu_seqlens)
    _, given = by_row(batch, cu_seqlens, given)
    if given is not None:
        given = given.astype(jnp.float32)
    tokens, given, part = _vary_alike(tokens, given, part)
    if rule.peers.count == 1 or tokens.v.size == 0 or part.bounds.shape[1] == 1:
        out, final = rule.local(tokens, given, part.offsets, final_state)
    else:
        out, final = _across(rule, final_state, tokens, given, part)
    return out, None if final is None else part.finals(rule.peers, final)


def _vary_alike(*trees: Any) -> Any:
    leaves, structure = jax.tree.flatten(trees)
    return jax.tree.unflatten(structure, vary_alike(*leaves))


def _edge(part: Part, tokens: Tokens, size: int) -> Tokens:
    return Tokens(*(part.edge(x, size) for x in tokens))


def _retention(rule: Rule, part: Part, tokens: Tokens, size: int) -> Array:
    """A token decays the state by exp(g), and stretches it by at most |1 − β‖k‖²|."""
    _, k, _, g, beta = (x.astype(jnp.float32) for x in _edge(part, tokens, size))
    g = g.max(axis=3) if g.ndim == 4 else g
    if rule.normalize:
        return g
    g, beta = (x.reshape(*k.shape[:3], -1) for x in (g, beta))
    stretch = jnp.abs(1 - beta * jnp.sum(k * k, axis=3, keepdims=True))
    return g + jnp.log(jnp.maximum(stretch, 1))


def _starts(rule: Rule, tokens: Tokens, given: Any, part: Part) -> tuple[Array, Array]:
    """The states that the part's sequences start from, and its M."""
    tokens = tokens._replace(q=tokens.k)  # No state depends on q.
    (batch, _, heads, value_size), key_size = tokens.v.shape, tokens.k.shape[3]
    rows = batch, 1, heads, key_size

    def summarize(size: int, offsets: Array) -> Array:
        # With a state in any case, S₀ and M share their compiled kernels.
        own = (
            jnp.zeros((*rows, value_size), jnp.float32) if given is None else part.own_start(given)
        )
        return rule.local(_edge(part, tokens, size), own, offsets)[1]

    def find_transition(offsets: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(key_size, dtype=jnp.float32), (*rows, key_size))
        return rule.local(tokens._replace(v=zeros(tokens.v, key_size)), identity, offsets)[1]

    retention = partial(_retention, rule, part, tokens)
    received, transition = relay(rule.peers, part, retention, summarize, find_transition)
    return part.starts(given, received), transition


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _across(rule: Rule, final_state: bool, tokens: Tokens, given: Any, part: Part) -> Any:
    """The output, and final states that are right for the sequences that end in the part."""
    starts, _ = _starts(rule, tokens, given, part)
    return rule.local(tokens, starts, part.offsets, final_state)


def _forward(rule: Rule, final_state: bool, tokens: Tokens, given: Any, part: Part) -> Any:
    starts, transition = _starts(rule, tokens, given, part)
    (out, final), pull_back = jax.vjp(partial(rule.local, offsets=part.offsets), tokens, starts)
    return (out, final if final_state else None), (pull_back, tokens, given, part, transition)


def _backward(rule: Rule, final_state: bool, saved: Any, cotangents: Any) -> Any:
    (pull_back, tokens, given, part, transition), (d_out, d_final) = saved, cotangents
    back = part.reversed()
    blank = zeros(transition, tokens.v.shape[3])

    def summarize(size: int, offsets: Array) -> Array:
        _, to_state = jax.vjp(
            partial(rule.local, _edge(back, tokens, size), offsets=offsets), blank
        )
        own = back.own_start(d_final) if final_state else blank
        return to_state((back.edge(d_out, size), own))[0]

    retention = partial(_retention, rule, back, tokens)
    received, _ = relay(rule.peers, back, retention, summarize, lambda _: transition.mT)
    d_tokens, d_starts = pull_back((d_out, back.starts(d_final, received)))
    d_given = None if given is None else sharded_like(where(~part.entering, d_starts, 0), given)
    return d_tokens, d_given, None


_across.defvjp(_forward, _backward)
