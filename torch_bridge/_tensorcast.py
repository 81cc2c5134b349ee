"""The `linear_attn_*` ops of TensorCast (Ascend's msmodeling), as covers of the built-in ops.

TensorCast declares them with shapes only. Optional arguments after its own supply the weights and
states that it leaves out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.layer_checks import check_kernel_size
from torch_bridge import _ops as ops
from torch_bridge._core.signature import Signature
from torch_bridge._snapshot import snapshot

_library = torch.library.Library("q7x2", "FRAGMENT")


def _cover(body: Callable[..., Any], results: str = "Tensor") -> Callable[..., Any]:
    """Registers a function as the op of its name and signature, which may write to `state`."""
    schema = f"{body.__name__}({Signature(body).public_arguments(['state'])}) -> {results}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(body.__name__, body, "CompositeImplicitAutograd")
    return body


@_cover
def linear_attn_apply_padding_mask(hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
    return ops.apply_padding_mask(hidden_states, attention_mask)


@_cover
def linear_attn_causal_conv(
    mixed_qkv: Tensor,
    conv_kernel_size: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    x, weight, past = _conv_inputs(mixed_qkv, conv_kernel_size, weight, bias, state)
    y, _ = ops.causal_conv1d(x, weight, bias, initial_state=past)
    _shift_in(state, mixed_qkv)
    return y.transpose(1, 2).contiguous()


@_cover
def linear_attn_causal_conv_update(
    mixed_qkv: Tensor,
    conv_kernel_size: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    x, weight, past = _conv_inputs(mixed_qkv, conv_kernel_size, weight, bias, state)
    if past is None:
        past = x.new_zeros((x.shape[0], conv_kernel_size - 1, x.shape[2]))
    y, _ = ops.causal_conv1d_update(x, past, weight, bias)
    _shift_in(state, mixed_qkv)
    return y.transpose(1, 2).contiguous()


def _conv_inputs(
    mixed_qkv: Tensor, taps: int, weight: Tensor | None, bias: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tokens, the weight and the state, as the built-in convolution takes them."""
    if mixed_qkv.ndim != 3:
        raise ValueError(f"mixed_qkv must have shape [B, C, T], got {list(mixed_qkv.shape)}")
    check_kernel_size(taps)
    batch, channels, _ = mixed_qkv.shape
    if weight is None:
        if mixed_qkv.device.type != "meta":
            raise ValueError("weight must be given for tensors that hold data, got None")
        weight = mixed_qkv.new_empty((channels, taps))
    if weight.shape != (channels, taps):
        raise ValueError(
            f"weight must have shape [C={channels}, conv_kernel_size={taps}], "
            f"got {list(weight.shape)}"
        )
    if state is None:
        return mixed_qkv.transpose(1, 2), weight, None
    if state.shape not in ((batch, channels, taps - 1), (batch, channels, taps)):
        raise ValueError(
            f"state must have shape [B={batch}, C={channels}, {taps - 1} or {taps}], "
            f"got {list(state.shape)}"
        )
    past = state.detach()[..., 1 - taps :].transpose(1, 2)
    if _needs_gradient(mixed_qkv, weight, bias):
        past = snapshot(past)
    return mixed_qkv.transpose(1, 2), weight, past


def _shift_in(state: Tensor | None, mixed_qkv: Tensor) -> None:
    if state is not None:
        state, width = state.detach(), state.shape[2]
        state.copy_(torch.cat([state, mixed_qkv.detach()[..., -width:]], dim=2)[..., -width:])


@partial(_cover, results="(Tensor, Tensor, Tensor, Tensor)")
def linear_attn_fused_gdn_gating(
    query: Tensor,
    key: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    num_v_heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if b.shape[-1:] != (num_v_heads,):
        raise ValueError(
            f"b must have shape [B, T, num_v_heads={num_v_heads}], got {list(b.shape)}"
        )
    if query.device.type == "meta":
        # Under tensor parallelism TensorCast passes one rank's heads, and every rank's parameters.
        a_log, dt_bias = (x.narrow(0, 0, min(x.numel(), num_v_heads)) for x in (a_log, dt_bias))
    return ops.fused_gdn_gating(query, key, b=b, a=a, a_log=a_log, dt_bias=dt_bias)


@_cover
def linear_attn_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    g: Tensor,
    chunk_size: int,
    state_read_passes: int,
    state_write_passes: int,
    state: Tensor | None = None,
) -> Tensor:
    _check_passes(state_read_passes, state_write_passes)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    served = 16 if chunk_size <= 16 else 32 if chunk_size <= 32 else 64
    return _rule(ops.chunk_gated_delta_rule, query, key, value, beta, g, state, chunk_size=served)


@_cover
def linear_attn_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    g: Tensor,
    state_read_passes: int,
    state_write_passes: int,
    state: Tensor | None = None,
) -> Tensor:
    _check_passes(state_read_passes, state_write_passes)
    rule = ops.recurrent_gated_delta_rule
    if state is None or _needs_gradient(query, key, value, beta, g):
        return _rule(rule, query, key, value, beta, g, state)
    if state.ndim != 4 or state.shape[:1] != value.shape[:1]:
        raise ValueError(
            f"state must have shape [B, Hv, K, V] for a value of shape {list(value.shape)}, "
            f"got {list(state.shape)}"
        )
    # As a pool, the state is updated where it lies.
    rows = torch.arange(state.shape[0], dtype=torch.int32, device=state.device)
    out, _ = rule(
        query, key, value, g=g, beta=beta, initial_state=state.detach(), state_indices=rows
    )
    return out


def _rule(
    rule: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    state: Tensor | None,
    **options: Any,
) -> Tensor:
    if state is None:
        return rule(q, k, v, g=g, beta=beta, **options)[0]
    state = state.detach()
    initial = snapshot(state) if _needs_gradient(q, k, v, beta, g) else state
    out, final = rule(
        q, k, v, g=g, beta=beta, initial_state=initial, output_final_state=True, **options
    )
    state.copy_(final.detach())
    return out


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _check_passes(reads: int, writes: int) -> None:
    for name, count in (("state_read_passes", reads), ("state_write_passes", writes)):
        if count < 0:
            raise ValueError(f"{name} must not be negative, got {count}")


@_cover
def linear_attn_gated_rmsnorm(
    core_attn_out: Tensor, z: Tensor, weight: Tensor | None, eps: float
) -> Tensor:
    return ops.gated_rmsnorm(core_attn_out, z, weight, eps=eps)
