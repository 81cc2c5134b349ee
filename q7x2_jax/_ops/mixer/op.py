"""A layer's decode step between its projections, as one op. `sequence.py` is its definition."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import mixer_step as triton
from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.mixer_step import ConvLayout, MixerInputs, MixerOptions
from q7x2_jax._core.checks import Sizes, Spec, by_row, by_sequence
from q7x2_jax._core.cost.work import Use, Work, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.layer import Memory
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.mixer.sequence import Mixed, mix

# The primitives' names for their arrays, in the order of `MixerInputs` and then of `Memory`.
_INPUTS = "qkv k v z b g conv_weight k_conv v_conv a_log dt_bias norm_weight"
_STATES, _POOL = "conv_state state cu_seqlens", "state_indices start_indices"


def _results(sizes: Sizes, call: SimpleNamespace) -> tuple[Spec, ...]:
    keys = sizes["C"] - sizes["Hv"] * sizes["V"]
    if keys <= 0 or keys % (2 * sizes["K"]) or sizes["Hv"] % (keys // (2 * sizes["K"])):
        raise ValueError(f"qkv must hold whole heads of q, k and v, got C={sizes['C']} channels")
    return _made(call.qkv, call.z, call.conv_state, call.state, call.state_indices is not None)


def _made(q: Array, z: Array, conv: Any, recurrent: Any, is_pool: bool) -> tuple[Spec, ...]:
    state = Spec(recurrent.shape, recurrent.dtype if is_pool else jnp.float32)
    return Spec(z.shape, q.dtype), Spec(conv.shape, conv.dtype), state


def _cost(use: Use) -> Work:
    z, idle = use.arrays["z"], use.idle_slots("conv_state") + use.idle_slots("state")
    flops = 7 * size(z) * use.options["mixer"].key_size
    return use.work("recurrent_gated_delta_rule", flops, idle, steps=z.shape[-3])


@declare(
    _results,
    {Role.TOKENS: "qkv z b g", Role.STATE: "conv_state state"},
    state_axes=lambda call: {"conv_state": "sequences C W"} if call.channels_first else {},
    cost=_cost,
    has_gradient=False,
    is_private=True,
)
def mixer_step(
    qkv: Float[Array, "B T C"],
    z: Float[Array, "B T Hv V"],
    b: Float[Array, "B T Hv"],
    g: Float[Array, "B T Hv"] | Float[Array, "B T Hv K"],
    conv_weight: Float[Array, "C W"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"] | Float[Array, "Hv K"],
    norm_weight: Float[Array, " V"],
    conv_state: Float[Array, "sequences W-1 C"],
    state: Float[Array, "sequences Hv K V"],
    *,
    cu_seqlens: Int[Array, "*B offsets"] | None = None,
    state_indices: Int[Array, " sequences"] | Int[Array, "sequences depth"] | None = None,
    start_indices: Int[Array, " sequences"] | None = None,
    beta_scale: float = 1.0,
    lower_bound: float | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "B T Hv V"], Float[Array, "sequences W-1 C"], Float[Array, "sequences Hv K V"]
]:
    """The step of a torch layer, with no gradient. Private.

    With `channels_first`, the convolution's state is transformers' `[sequences, C, W]`.
    """
    indices = None if state_indices is None else SlotIndices(state_indices, start_indices)
    inputs = MixerInputs(
        qkv, None, None, z, b, g, conv_weight, None, None, a_log, dt_bias, norm_weight
    )
    memory = Memory(conv_state, state, cu_seqlens, indices)
    options = MixerOptions(state.shape[2], beta_scale, lower_bound, eps, activation)
    layout: ConvLayout = "transposed" if channels_first else "joined"
    results: Any = tuple(_bind(inputs, memory, options, layout, implementation))
    return results


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def step(
    inputs: MixerInputs,
    memory: Memory,
    options: MixerOptions,
    implementation: Implementation | None,
) -> Mixed:
    """`mix` for a few tokens that go on from a state. Its derivative takes the ops one by one."""
    return _bind(inputs, memory, options, "by key head", implementation)


step.defvjp(
    lambda inputs, memory, options, how: jax.vjp(
        partial(mix, options=options, implementation=how), inputs, memory
    ),
    lambda options, how, pull_back, mixed: pull_back(mixed),
)


def _bind(
    inputs: MixerInputs,
    memory: Memory,
    mixer: MixerOptions,
    layout: ConvLayout,
    implementation: Implementation | None,
) -> Mixed:
    (conv, recurrent, offsets, indices), batch = memory, len(inputs.z)
    op = _OPS[layout == "by key head", indices is not None]
    run = partial(op, *inputs, mixer=mixer, conv_layout=layout, implementation=implementation)
    if indices is not None:
        offsets, slots, starts = pool_arguments(batch, offsets, indices.state, indices.start)
        return Mixed._make(run(conv, recurrent, offsets, slots, starts))
    offsets, conv, recurrent = by_row(batch, offsets, conv, recurrent)
    y, conv, recurrent = run(conv, recurrent, offsets)
    return Mixed(y, by_sequence(conv), by_sequence(recurrent))


def _unpack(arrays: tuple[Array, ...]) -> tuple[MixerInputs, Memory]:
    given = dict(zip(f"{_INPUTS} {_STATES} {_POOL}".split(), arrays, strict=False))
    inputs, slots = MixerInputs._make(map(given.get, _INPUTS.split())), given.get("state_indices")
    indices = None if slots is None else SlotIndices(slots, given["start_indices"])
    return inputs, Memory(given["conv_state"], given["state"], given["cu_seqlens"], indices)


def _specs(*arrays: Array, **options: object) -> tuple[Spec, ...]:
    inputs, memory = _unpack(arrays)
    return _made(inputs.q, inputs.z, memory.conv, memory.recurrent, memory.indices is not None)


def _in_xla(*arrays: Array, mixer: MixerOptions, conv_layout: ConvLayout) -> tuple[Array, ...]:
    inputs, (conv, recurrent, offsets, indices) = _unpack(arrays)
    assert conv is not None and recurrent is not None
    past, state = (x if indices else by_sequence(x) for x in (conv, recurrent))
    if conv_layout != "by key head":
        keys, taps = (inputs.q.shape[2] - inputs.z.shape[2] * inputs.z.shape[3]) // 2, inputs.q_conv
        if conv_layout == "transposed":  # A tap of 0 moves its older token along with the rest.
            past, taps = past.mT, jnp.pad(taps, ((0, 0), (1, 0)))
        q, k, v = jnp.split(inputs.q, [keys, 2 * keys], axis=2)
        q_conv, k_conv, v_conv = jnp.split(taps, [keys, 2 * keys])
        inputs = inputs._replace(q=q, k=k, v=v, q_conv=q_conv, k_conv=k_conv, v_conv=v_conv)
        past = past[:, :, None]
    memory = Memory(past, state, offsets, jax.tree.map(by_sequence, indices))
    y, past, state = mix(inputs, memory, mixer, "xla")
    assert past is not None and state is not None
    past = past[:, :, 0].mT if conv_layout == "transposed" else past
    return y, past.reshape(conv.shape), state.reshape(recurrent.shape)


def _in_triton(*arrays: Array, **options: Any) -> tuple[Array | None, ...]:
    inputs, (conv, recurrent, offsets, indices) = _unpack(arrays)
    assert conv is not None and recurrent is not None
    return triton.forward(inputs, (conv, recurrent), offsets, indices, **options)


def _make_op(by_key_head: bool, has_pool: bool) -> Op:
    """The torch layers' channels cannot be cut by heads, and those of the Flax layers can."""
    first = "p" if has_pool else "b n"
    states = f"{first} w-1 h size" if by_key_head else f"{first} rows columns", f"{first} h k v"
    axes = dict.fromkeys(("qkv", "k", "v"), "b t h") | {"conv_state": states[0]}
    return Op(
        mixer_step,
        f"{_INPUTS} {_STATES} {_POOL * has_pool}",
        specs=_specs,
        implementations={
            "xla": Passes(_in_xla),
            "triton": Passes(_in_triton, recycles=() if has_pool else ("conv_state", "state")),
        },
        separable="h" * by_key_head,
        axes=axes | dict.fromkeys(("conv_weight", "k_conv", "v_conv"), "h w"),
        outputs=("b t h v", *states),
        suffix="_by_key_head" * by_key_head + "_in_pool" * has_pool,
        has_gradient=False,
    )


_OPS = {(x, y): _make_op(x, y) for x in (False, True) for y in (False, True)}
