"""Both forms of the gated delta rule in plain JAX. The recurrent one has chunks of one token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from pallas_kernels.delta_rule.common.gates import Activation
from q7x2_jax._ops.common.pool import PoolUse, lengths_of, read_slots, write_slots
from q7x2_jax._ops.delta_rule.xla_walk import Walk


def forward(call: Arguments, options: Options) -> tuple[Array, Array | None]:
    (inputs, _), v = _inputs(call.tokens, options.lower_bound), call.tokens.v
    values_first, final_state = options.values_first, options.final_state
    if options.resumable:
        return _resume_without_tokens(call, options)
    walk = Walk(inputs, call, options)
    out, state = walk.lay_out(jnp.zeros_like(v)), swap_layout(call.state, values_first)
    if call.indices is not None:
        lengths = lengths_of(call.offsets, *v.shape[:2])
        use = PoolUse.of(call.indices, lengths, len(call.state))
        pool = _copy_for_empty(call, use, lengths)
        if not walk.is_empty:
            out, pool = _walk_pool(walk, use, lengths, out, pool, values_first)
        return use.blank(out.reshape(v.shape), call.offsets), pool
    if call.offsets is None and state is not None and v.shape[1] == 1:  # A loop would copy it.
        state, out = walk.token_step(state[:, 0].astype(jnp.float32), inputs)
        final = swap_layout(state[:, None], values_first) if final_state else None
        return out.astype(v.dtype), final
    out, final = walk.scan(walk.advance, state, out, keep_last=final_state)
    return out.reshape(v.shape), swap_layout(final, values_first)


def _resume_without_tokens(call: Arguments, options: Options) -> tuple[Array, Array | None]:
    """Only an empty call comes here."""
    v, final, state = call.tokens.v, call.final(options), call.state
    if call.indices is not None:
        lengths = lengths_of(call.offsets, *v.shape[:2])
        state = _copy_for_empty(call, PoolUse.of(call.indices, lengths, len(state)), lengths)
    state = jnp.zeros(final.shape, final.dtype) if state is None else state
    return jnp.zeros_like(v), state if options.final_state else None


def _copy_for_empty(call: Arguments, use: PoolUse, lengths: Array) -> Array:
    """An empty sequence writes the state that it starts from."""
    assert call.indices is not None
    if call.indices.start is None or call.indices.state.ndim == 3:
        return call.state
    targets = jnp.where(lengths == 0, use.targets[..., 0], len(call.state))
    return write_slots(call.state, targets, read_slots(call.state, use.sources))


def _walk_pool(
    walk: Walk, use: PoolUse, lengths: Array, out: Array, pool: Array, values_first: bool
) -> tuple[Array, Array]:
    sources, targets, after, lengths = map(
        walk.lay_out, (use.sources, use.targets, use.after, lengths)
    )
    chunks = walk.chunks

    def first_state(pool: Array, number: Array | int) -> Array:
        return swap_layout(read_slots(pool, sources[:, number]), values_first)

    def visit(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (state, out, pool), number = carry, chunks.numbers[index]
        if chunks.is_packed:
            state = jnp.where(chunks.is_edge(index, last=False), first_state(pool, number), state)
        state, out = walk.advance(index, state, out)
        left = jnp.maximum(chunks.ends[index] - chunks.starts[index] - chunks.size, 0)
        is_due = after[:, number] == lengths[:, number, None] - left
        due = jnp.where(is_due, targets[:, number], len(pool))
        # Of the slots for each token, one is due. A snapshot may be due along with the last state.
        for slots in due.T if due.shape[1] <= 2 else [due.min(axis=1)]:
            pool = write_slots(pool, slots, swap_layout(state, values_first))
        return state, out, pool

    return lax.fori_loop(0, chunks.steps, visit, (first_state(pool, 0), out, pool))[1:]


def backward(call: Arguments, options: Options, d_out: Array, d_final: Array | None) -> Arguments:
    tokens, values_first = call.tokens, options.values_first
    inputs, activation = _inputs(tokens, options.lower_bound)
    walk, state = Walk(inputs, call, options), swap_layout(call.state, values_first)

    def record(index: Array, state: Array, states: Array) -> tuple[Array, Array]:
        following, _ = walk.step(state, walk.read(walk.chunks.window(index)))
        return following, states.at[walk.chunks.slot(index)].set(state)

    def backward_step(index: Array, d_state: Array, gradients: Tokens) -> tuple[Array, Tokens]:
        chunks, window = walk.chunks, walk.chunks.window(index)
        first = walk.state(firsts, chunks.numbers[index])
        entering = jnp.where(chunks.slot(index) == 0, first, states[chunks.slot(index)])
        _, pull_back = jax.vjp(walk.step, entering, walk.read(window))
        d_state, parts = pull_back((d_state, window.read(walk.lay_out(d_out))))
        return d_state, jax.tree.map(window.write, gradients, parts)

    slots = 0 if walk.is_empty else walk.chunks.slots
    states = jnp.zeros((slots, walk.rows, *walk.state_shape[2:]), jnp.float32)
    states, finals = walk.scan(record, state, states, keep_last=walk.tree is not None)
    firsts = state if walk.tree is None or finals is None else walk.tree.entering(state, finals)
    d_final, zeros = swap_layout(d_final, values_first), walk.inputs.map_tokens(jnp.zeros_like)
    found, d_state = walk.scan(
        backward_step, d_final, zeros, keep_last=state is not None, reverse=True
    )
    found = jax.tree.map(lambda dx, x: dx.reshape(x.shape), found, inputs)
    if activation is not None:
        dg, d_a_log = activation.pull_back(found.g)
        found = found._replace(g=dg, a_log=d_a_log.sum((1, 3)))
        if tokens.dt_bias is not None:
            found = found._replace(dt_bias=dg.sum(1).reshape(len(dg), *tokens.dt_bias.shape))
    found = found._replace(g=found.g.reshape(tokens.g.shape).astype(tokens.g.dtype))
    if state is not None:
        d_state = swap_layout(d_state, values_first).astype(state.dtype)
    return Arguments(found, d_state)


def _inputs(tokens: Tokens, lower_bound: float | None) -> tuple[Tokens, Activation | None]:
    """The tokens with an activated g that has a channel axis, and the activation of raw gates."""
    g, activation = jnp.expand_dims(tokens.g, range(tokens.g.ndim, 4)), None
    if (a_log := tokens.a_log) is not None:
        x = g.astype(jnp.float32)
        x += 0 if tokens.dt_bias is None else tokens.dt_bias.reshape(g.shape[2:])
        activation = Activation.at(x, jnp.exp(a_log.astype(jnp.float32))[:, None], lower_bound)
        g = activation.value
    return tokens._replace(g=g, a_log=None, dt_bias=None), activation


def swap_layout(states: Any, values_first: bool) -> Any:
    """Swaps the last two axes, between the caller's order and `[K, V]`."""
    return states.mT if values_first and states is not None else states


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def log_decay(x: Array, a_log: Array, lower_bound: float | None) -> Array:
    """Activates float32 gates. A NaN at padding reaches no gradient."""
    return Activation.at(x, jnp.exp(a_log), lower_bound).value


@log_decay.defjvp
def _(lower_bound: float | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, *slopes = Activation.at(primals[0], jnp.exp(primals[1]), lower_bound)
    by_x, by_rate = (jnp.where(jnp.isfinite(x), x, 0) for x in slopes)
    return value, by_x * tangents[0] + by_rate * tangents[1]
