"""The TensorCast-compatible ops: shapes on meta tensors, and values against plain torch."""

import copy
import inspect

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

import torch_bridge  # noqa: F401
from tests.support import assert_close
from tests.support.models import weighted_sum, without_tf32
from tests.support.tensorcast import tensorcast_samples

NAMES = [name for name in tensorcast_samples("cpu") if not name.startswith("_")]


def op(name):
    return getattr(torch.ops.q7x2, f"linear_attn_{name.removeprefix('linear_attn_')}")


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def leaves(results):
    return results if isinstance(results, tuple) else (results,)


def test_meta_calls_give_tensorcasts_shapes_and_dtypes():
    single = torch.float32
    keys, values, gates = meta(2, 65, 4, 16), meta(2, 65, 4, 8), meta(2, 65, 4)
    g, mixed = meta(2, 65, 4, dtype=single), meta(2, 65, 96).transpose(1, 2)
    # Under tensor parallelism, the gate's parameters have more heads than the activations.
    gating = meta(2, 65, 2, 16), meta(2, 65, 2, 16), gates, gates
    calls = [
        ("apply_padding_mask", (mixed, meta(2, 1, 1, 96, dtype=single)), [mixed]),
        ("causal_conv", (mixed, 4), [mixed]),
        ("causal_conv_update", (mixed[..., :1], 4), [mixed[..., :1]]),
        ("fused_gdn_gating", (*gating, g[0, 0], g[0, 0], 4), [keys, keys, gates, g]),
        ("fused_gdn_gating", (*gating, meta(16), meta(16), 4), [keys, keys, gates, g]),
        *(
            ("chunk_gated_delta_rule", (keys, keys, values, gates, g, size, 0, 1), [values])
            for size in (1, 48, 256)
        ),
        ("recurrent_gated_delta_rule", (keys, keys, values, gates, g, 1, 1), [values]),
        ("gated_rmsnorm", (values, values, meta(8, dtype=single), 1e-6), [values]),
        ("gated_rmsnorm", (mixed, mixed, None, 1e-6), [mixed]),
    ]
    for name, arguments, wanted in calls:
        got = [(x.shape, x.dtype, x.is_contiguous()) for x in leaves(op(name)(*arguments))]
        assert got == [(x.shape, x.dtype, True) for x in wanted], name


def plain_conv(x, taps, weight, bias=None, state=None):
    past = x.new_zeros(*x.shape[:2], taps) if state is None else state
    tokens = torch.cat([past, x], dim=2)
    y = functional.conv1d(tokens, weight[:, None], bias, groups=len(weight))
    past.copy_(tokens.detach()[..., -past.shape[2] :])
    return functional.silu(y[..., -x.shape[2] :])


def plain_gating(q, k, b, a, a_log, dt_bias, heads):
    q, k = (modeling_qwen3_5.l2norm(x).repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    return q, k, b.sigmoid(), -a_log.exp() * functional.softplus(a + dt_bias)


def plain_rule(q, k, v, beta, g, *_, state=None):
    rule = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    out, final = rule(q, k, v, g, beta, initial_state=copy.deepcopy(state), output_final_state=True)
    if state is not None:
        state.copy_(final.detach())
    return out


PLAIN = {
    "linear_attn_apply_padding_mask": lambda x, mask: x * mask[..., None],
    "linear_attn_causal_conv": plain_conv,
    "linear_attn_causal_conv_update": plain_conv,
    "linear_attn_fused_gdn_gating": plain_gating,
    "linear_attn_chunk_gated_delta_rule": plain_rule,
    "linear_attn_recurrent_gated_delta_rule": plain_rule,
    "linear_attn_gated_rmsnorm": lambda x, z, weight, eps: (
        functional.rms_norm(x, x.shape[-1:], weight, eps) * functional.silu(z)
    ),
}


def everything(function, args, kwargs):
    """The results, the arguments after the call, and the gradients."""
    results = leaves(function(*args, **kwargs))
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    wanted = [x for x in tensors if x.requires_grad]
    found = torch.autograd.grad(sum(map(weighted_sum, results)), wanted) if wanted else ()
    return [*results, *tensors, *found]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", NAMES)
def test_values_states_and_gradients(name, compiled, device):
    for sample in tensorcast_samples(device)[name]:
        function = op(name)
        if compiled:
            torch._dynamo.reset()
            function = torch.compile(
                lambda *args, **kwargs: op(name)(*args, **kwargs),
                fullgraph=True,
                backend="inductor" if device == "cuda" else "aot_eager",
            )
        with without_tf32():
            got, wanted = (everything(f, *copy.deepcopy(sample)) for f in (function, PLAIN[name]))
        for x, y in zip(got, wanted, strict=True):
            assert (x.dtype, x.requires_grad) == (y.dtype, y.requires_grad)
            assert_close(x, y, 1e-4)


def test_under_inductor_gradients_come_from_the_state_as_it_was(device):
    name = "linear_attn_chunk_gated_delta_rule"
    sample = tensorcast_samples(device)[name][1]
    compiled = torch.compile(lambda *args, state: op(name)(*args, state), fullgraph=True)
    got, wanted = (everything(f, *copy.deepcopy(sample)) for f in (compiled, plain_rule))
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-4)


@pytest.mark.parametrize("name", ["linear_attn_causal_conv", "linear_attn_chunk_gated_delta_rule"])
def test_no_gradient_goes_through_a_state(name):
    args, kwargs = tensorcast_samples("cpu")[name][2]
    state = kwargs["state"].requires_grad_()
    before, out = state.detach().clone(), op(name)(args[0].requires_grad_(), *args[1:], state)
    assert torch.autograd.grad(out.sum(), state, allow_unused=True) == (None,)
    assert state.is_leaf and not torch.equal(state, before)


X, WEIGHT, KEYS, GATES = (
    torch.ones(2, 6, 5),
    torch.ones(6, 4),
    torch.ones(2, 1, 4, 8),
    torch.ones(2, 1, 4),
)
RULE = KEYS, KEYS, KEYS, GATES, -GATES


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("causal_conv", (X, 4), "weight must be given"),
        ("causal_conv_update", (X, 4), "weight must be given"),
        ("causal_conv", (X[0], 4, WEIGHT), r"mixed_qkv must have shape \[B, C, T\]"),
        ("causal_conv", (X, 3, WEIGHT), r"weight must have shape \[C=6, conv_kernel_size=3\]"),
        ("causal_conv", (X, 4, WEIGHT, None, X), r"state must have shape \[B=2, C=6, 3 or 4\]"),
        ("fused_gdn_gating", (KEYS, KEYS, GATES, GATES, WEIGHT[0], WEIGHT[0], 8), "num_v_heads=8"),
        ("fused_gdn_gating", (KEYS, KEYS, GATES, GATES, X[0, 0], X[0, 0], 4), "a_log must have"),
        ("chunk_gated_delta_rule", (*RULE, 0, 0, 1), "chunk_size must be positive"),
        ("chunk_gated_delta_rule", (*RULE, 64, -1, 1), "state_read_passes must not be negative"),
        ("recurrent_gated_delta_rule", (*RULE, 1, 1, torch.ones(3, 4, 8, 8)), "state must have"),
    ],
)
def test_bad_arguments_raise(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        op(name)(*arguments)
