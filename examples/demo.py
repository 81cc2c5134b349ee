"""Runs a Gated DeltaNet layer at Qwen3.5's head shape from JAX and from torch.

Each framework takes a training step, a prefill and a decode, and is checked against the layer
written out in plain torch. Exits with 1 if a result is off.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the card too.

import jax
import torch
from flax import nnx
from torch import Tensor
from torch.nn import functional

import q7x2_jax
import torch_bridge
from torch_bridge import to_jax, to_torch

HIDDEN, KEY_HEADS, VALUE_HEADS, HEAD = 512, 16, 32, 128
CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": HEAD,
    "linear_value_head_dim": HEAD,
    "linear_conv_kernel_dim": 4,
}
ON_GPU = torch.cuda.is_available() and jax.default_backend() == "gpu"
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TOKENS, BOUND = (1024, 2e-2) if ON_GPU else (96, 1e-3)

Steps = dict[str, Callable[[], Any]]


def plain_layer(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    """The layer on `[T, hidden]`, one token at a time."""
    qkv, z, b, a = (x @ weights[f"in_proj_{name}.weight"].T for name in ("qkv", "z", "b", "a"))
    windows = functional.pad(qkv, (0, 0, 3, 0)).unfold(0, 4, 1)
    mixed = functional.silu((windows * weights["conv1d.weight"][:, 0]).sum(-1))
    q, k, v = mixed.unflatten(1, (-1, HEAD)).split([KEY_HEADS, KEY_HEADS, VALUE_HEADS], 1)
    q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
    q, k = (y.repeat_interleave(VALUE_HEADS // KEY_HEADS, 1)[:, :, None] for y in (q, k))
    decay = torch.exp(-weights["A_log"].exp() * functional.softplus(a + weights["dt_bias"]))
    state, outputs = x.new_zeros(VALUE_HEADS, HEAD, HEAD), []
    for q_t, k_t, v_t, decay_t, beta_t in zip(q, k, v, decay, b.sigmoid(), strict=True):
        state = state * decay_t[:, None, None]
        state = state + k_t.mT @ (beta_t[:, None, None] * (v_t[:, None] - k_t @ state))
        outputs.append((q_t @ state)[:, 0] * HEAD**-0.5)
    out = functional.rms_norm(torch.stack(outputs), (HEAD,), weights["norm.weight"], 1e-6)
    return (out.flatten(1) * functional.silu(z)) @ weights["out_proj.weight"].T


def torch_steps(layer: torch_bridge.nn.GatedDeltaNet, x: Tensor) -> Steps:
    def train() -> Tensor:
        inputs = x.detach().requires_grad_()
        loss = layer(inputs)[0].float().square().sum()
        return torch.autograd.grad(loss, [inputs, *layer.parameters()])[0]

    run = torch.no_grad()(layer)
    _, cache = run(x[:, :-1], cache=layer.init_cache(1))
    return {
        "training step": train,
        "prefill": lambda: run(x[:, :-1], cache=layer.init_cache(1))[0],
        "decode": lambda: run(x[:, -1:], cache=cache)[0],
    }


def jax_steps(layer: q7x2_jax.nn.GatedDeltaNet, x: jax.Array) -> Steps:
    graph, weights = nnx.split(layer)

    @jax.jit
    def run(weights: Any, x: jax.Array, cache: Any = None) -> Any:
        return nnx.merge(graph, weights)(x, cache=cache)

    train = jax.jit(jax.grad(lambda *xs: (run(*xs)[0].astype("float32") ** 2).sum(), (0, 1)))
    prompt, token, empty = x[:, :-1], x[:, -1:], layer.init_cache(1)
    _, cache = run(weights, prompt, empty)
    return {
        "training step": lambda: train(weights, x)[1],
        "prefill": lambda: run(weights, prompt, empty)[0],
        "decode": lambda: run(weights, token, cache)[0],
    }


def finished(step: Callable[[], Any]) -> Tensor:
    result = step()
    tensor = result if isinstance(result, Tensor) else to_torch(result)
    if ON_GPU:
        torch.cuda.synchronize()
    return tensor


def main() -> int:
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{device}, {DTYPE}, {TOKENS} tokens, {KEY_HEADS}/{VALUE_HEADS} heads of {HEAD}")
    torch.manual_seed(0)
    torch_layer = torch_bridge.nn.GatedDeltaNet(
        HIDDEN,
        num_k_heads=KEY_HEADS,
        num_v_heads=VALUE_HEADS,
        head_k_dim=HEAD,
        head_v_dim=HEAD,
    ).to(DEVICE, DTYPE)
    weights, x = torch_layer.state_dict(), torch.randn(1, TOKENS, HIDDEN).to(DEVICE, DTYPE)
    flax_layer = q7x2_jax.nn.GatedDeltaNet.from_transformers(CONFIG, weights, dtype=to_jax(x).dtype)

    wide = x[0].float().detach().requires_grad_()
    y = plain_layer({name: value.float() for name, value in weights.items()}, wide)
    (dx,) = torch.autograd.grad(y.square().sum(), wide)
    right = {"training step": dx, "prefill": y.detach()[:-1], "decode": y.detach()[-1:]}

    errors = []
    print(f"{'':22}{'error':>9}{'ms':>10}")
    for framework, steps in (
        ("JAX", jax_steps(flax_layer, to_jax(x))),
        ("torch", torch_steps(torch_layer, x)),
    ):
        for name, step in steps.items():
            errors.append(float((finished(step)[0] - right[name]).norm() / right[name].norm()))
            start = time.perf_counter()
            finished(step)
            milliseconds = (time.perf_counter() - start) * 1e3
            print(f"{framework:6}{name:16}{errors[-1]:9.1e}{milliseconds:10.2f}", flush=True)
    is_right = all(error <= BOUND for error in errors)
    print(f"{'All' if is_right else 'NOT all'} within {BOUND:g} of plain torch, in relative RMS.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
