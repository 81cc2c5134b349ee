"""A layer's decode step between its projections, as one op. `sequence.py` is its definition."""

from functools import partial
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
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.common.pool import pool_arguments
from q7x2_jax._ops.mixer.sequence import Memory, mix

_COUNT = len(MixerInputs._fields)


def _results(sizes: Sizes, call: Any) -> tuple[Spec, ...]:
    keys = sizes["C"] - sizes["Hv"] * sizes["V"]
    if keys <= 0 or keys % (2 * sizes["K"]) or sizes["Hv"] % (keys // (2 * sizes["K"])):
        raise ValueError(f"qkv must hold whole heads of q, k and v, got C={sizes['C']} channels")
    return _made(call.qkv, call.z, call.conv_state, call.state, call.state_indices is not None)


def _made(q: Any, z: Any, conv: Any, recurrent: Any, is_pool: bool) -> tuple[Spec, ...]:
    state = Spec(recurrent.shape, recurrent.dtype if is_pool else jnp.float32)
    return Spec(z.shape, q.dtype), Spec(conv.shape, conv.dtype), state


def _cost(use: Use) -> Work:
    z, idle = use.arrays["z"], use.idle_slots("conv_state") + use.idle_slots("state")
    flops = 7 * size(z) * use.options["mixer"].key_size
    return use.work("recurrent_gated_delta_rule", flops, idle, steps=z.shape[-3])


@declare(
    _results,
    {
        Role.TOKENS: "qkv z b g",
        Role.STATE: "conv_state state",
        Role.OFFSETS: "cu_seqlens",
        Role.SLOTS: "state_indices",
        Role.STARTS: "start_indices",
    },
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
    return _bind(
        MixerInputs(qkv, None, None, z, b, g, conv_weight, None, None, a_log, dt_bias, norm_weight),
        Memory(conv_state, state, cu_seqlens, indices),
        MixerOptions(state.shape[2], beta_scale, lower_bound, eps, activation),
        "transposed" if channels_first else "joined",
        implementation,
    )


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def step(inputs: MixerInputs, memory: Memory, options: MixerOptions, implementation: Any) -> Any:
    """`mix` for a few tokens that go on from a state. Its derivative takes the ops one by one."""
    return _bind(inputs, memory, options, "by key head", implementation)


def _step_by_ops(inputs: MixerInputs, memory: Memory, options: MixerOptions, how: Any) -> Any:
    def run(inputs: MixerInputs, conv: Array, recurrent: Array) -> Any:
        return mix(inputs, memory._replace(conv=conv, recurrent=recurrent), options, how)

    return jax.vjp(run, inputs, memory.conv, memory.recurrent)


def _pull_back(options: MixerOptions, implementation: Any, pull_back: Any, cotangents: Any) -> Any:
    d_inputs, *d_states = pull_back(cotangents)
    return d_inputs, Memory(*d_states)


step.defvjp(_step_by_ops, _pull_back)


def _bind(
    inputs: MixerInputs,
    memory: Memory,
    mixer: MixerOptions,
    layout: ConvLayout,
    implementation: Any,
) -> Any:
    op, batch = _OPS[layout == "by key head", memory.indices is not None], len(inputs.z)
    run = partial(op, *inputs, mixer=mixer, conv_layout=layout, implementation=implementation)
    if memory.indices is not None:
        return run(*memory[:2], *pool_arguments(batch, memory.offsets, *memory.indices[:2]))
    offsets, *states = by_row(batch, memory.offsets, *memory[:2])
    y, *states = run(*states, offsets)
    return y, *map(by_sequence, states)


def _unpack(arrays: tuple[Any, ...]) -> tuple[MixerInputs, Any, Any, SlotIndices | None]:
    conv, recurrent, offsets, *indices = arrays[_COUNT:]
    inputs = MixerInputs(*arrays[:_COUNT])
    return inputs, (conv, recurrent), offsets, SlotIndices(*indices) if indices else None


def _specs(*arrays: Any, **options: Any) -> tuple[Spec, ...]:
    inputs, states, _, indices = _unpack(arrays)
    return _made(inputs.q, inputs.z, states[0], states[1], indices is not None)


def _in_xla(*arrays: Any, mixer: MixerOptions, conv_layout: ConvLayout) -> tuple[Array, ...]:
    inputs, given, offsets, indices = _unpack(arrays)
    conv, recurrent = given if indices else map(by_sequence, given)
    indices = indices and SlotIndices(*map(by_sequence, indices))

    def run(inputs: MixerInputs, conv: Array) -> Any:
        return mix(inputs, Memory(conv, recurrent, offsets, indices), mixer, "xla")

    if conv_layout == "by key head":
        y, conv, recurrent = run(inputs, conv)
    else:
        keys = (inputs.q.shape[2] - inputs.z.shape[2] * inputs.z.shape[3]) // 2
        past, weight = conv, inputs.q_conv
        if conv_layout == "transposed":  # A tap of 0 moves its older token along with the rest.
            past, weight = conv.mT, jnp.pad(weight, ((0, 0), (1, 0)))
        split = partial(jnp.split, indices_or_sections=[keys, 2 * keys])
        parts = *split(inputs.q, axis=2), *inputs[3:6], *split(weight), *inputs[9:]
        y, past, recurrent = run(MixerInputs._make(parts), past[:, :, None])
        conv = past[:, :, 0].mT if conv_layout == "transposed" else past
    return y, conv.reshape(given[0].shape), recurrent.reshape(given[1].shape)


def _in_triton(*arrays: Any, **options: Any) -> Any:
    return triton.forward(*_unpack(arrays), **options)


def _make_op(by_key_head: bool, has_pool: bool) -> Op:
    """The torch layers' channels cannot be cut by heads, and those of the Flax layers can."""
    first = "p" if has_pool else "b n"
    states = f"{first} w-1 h size" if by_key_head else f"{first} rows columns", f"{first} h k v"
    axes = dict.fromkeys(("qkv", "k", "v"), "b t h") | {"conv_state": states[0]}
    names = "qkv k v z b g conv_weight k_conv v_conv a_log dt_bias norm_weight conv_state state"
    return Op(
        mixer_step,
        f"{names} cu_seqlens" + " state_indices start_indices" * has_pool,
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
