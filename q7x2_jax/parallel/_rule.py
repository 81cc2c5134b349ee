"""The gated delta rule, cut along time. Each pass runs at full length once, after an exchange."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from q7x2_jax._core.checks import as_arrays, by_row
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.part import Part, describe_part
from q7x2_jax._core.relay import rule_starts
from q7x2_jax._core.sharding import sharded_like, vary_alike
from q7x2_jax._ops.delta_rule.chunked import chunk_rule
from q7x2_jax._ops.delta_rule.shared import StateLayout, rescaled, split_scale
from q7x2_jax._ops.delta_rule.summary import summarize_shard
from q7x2_jax._ops.delta_rule.xla import log_decay, swap_layout
from q7x2_jax.parallel._peers import AxisName, Peers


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
    every device along the axis: what depends on a value that differs is NaN. No token leaves its
    device.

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
    given = swap_layout(initial_state, state_layout == "vk")
    out, state = run(rule, Tokens(q, k, v, g, beta), given, cu_seqlens, final is not None)
    state = swap_layout(state, state_layout == "vk")
    return rescaled(out, rescale), None if final is None else state.reshape(final.shape)


def _activate(g: Array, a_log: Array, dt_bias: Array | None, lower_bound: float | None) -> Array:
    """Done once here, since both the summaries and the rule read the decays."""
    x = g.astype(jnp.float32)
    x += 0 if dt_bias is None else dt_bias
    return log_decay(x, a_log.astype(jnp.float32).reshape(-1, *[1] * (g.ndim - 3)), lower_bound)


class Rule(NamedTuple):
    """The static part of a call."""

    peers: Peers
    implementation: str | None
    scale: float
    normalize: bool
    chunk: int

    @property
    def options(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if name != "peers"}

    def local(self, tokens: Tokens, state: Any, offsets: Any, final_state: bool = True) -> Any:
        call = Arguments(tokens, state, offsets)
        return chunk_rule(call, final_state=final_state, **self.options)


@partial(jax.jit, static_argnums=(0, 4), inline=True)
def run(rule: Rule, tokens: Tokens, given: Any, cu_seqlens: Any, final_state: bool) -> Any:
    """The output, and the final states as `[B, N, Hv, K, V]` or None, for checked arguments."""
    batch, length = tokens.v.shape[:2]
    part = rule.peers.part(batch, length, cu_seqlens)
    _, given = by_row(batch, cu_seqlens, given)
    if given is not None:
        given = rule.peers.agreed(given.astype(jnp.float32), jnp.nan)
    tokens, given, part = vary_alike(tokens, given, part)
    if rule.peers.count == 1 or tokens.v.size == 0 or part.bounds.shape[1] == 1:
        out, final = rule.local(tokens, given, part.offsets, final_state)
    else:
        out, final = _across(rule, final_state, tokens, given, part)
    return out, None if final is None else part.finals(final)


def _starts(rule: Rule, tokens: Tokens, given: Any, part: Part) -> Array:
    call = Arguments(tokens, offsets=part.offsets)
    summary = summarize_shard(call, reverse=part.reverse, **rule.options)
    return rule_starts(part, given, *summary)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _across(rule: Rule, final_state: bool, tokens: Tokens, given: Any, part: Part) -> Any:
    """The output, and final states that are right for the sequences that end in the part."""
    return rule.local(tokens, _starts(rule, tokens, given, part), part.offsets, final_state)


def _forward(rule: Rule, final_state: bool, tokens: Tokens, given: Any, part: Part) -> Any:
    starts = _starts(rule, tokens, given, part)
    (out, final), pull_back = jax.vjp(partial(rule.local, offsets=part.offsets), tokens, starts)
    return (out, final if final_state else None), (pull_back, tokens, given, part)


def _backward(rule: Rule, final_state: bool, saved: Any, cotangents: Any) -> Any:
    (pull_back, tokens, given, part), (d_out, d_final) = saved, cotangents
    d_ends = _starts(rule, tokens._replace(v=d_out), d_final, part.reversed())
    d_tokens, d_starts = pull_back((d_out, d_ends))
    d_given = part.where(~part.entering, d_starts, 0)
    return d_tokens, None if given is None else sharded_like(d_given, given), None


_across.defvjp(_forward, _backward)
