"""The JAX and the torch estimate of the same layer agree."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch.nn import functional

import q7x2_jax
import torch_bridge

SIZES = {"num_k_heads": 16, "num_v_heads": 32, "head_k_dim": 128, "head_v_dim": 128}


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def gated_delta_net(step, batch, length):
    dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    flax = nnx.eval_shape(
        lambda: q7x2_jax.nn.GatedDeltaNet(2048, **SIZES, **dtypes, rngs=nnx.Rngs(0))
    )
    module = torch_bridge.nn.GatedDeltaNet(2048, **SIZES, device="meta", dtype=torch.bfloat16)
    graph, state = nnx.split(flax)

    def in_jax(state, x, cache):
        if step != "training":
            return nnx.merge(graph, state)(x, cache=cache)
        y, pull_back = jax.vjp(lambda state, x: nnx.merge(graph, state)(x)[0], state, x)
        return pull_back(y)

    def in_torch(x, cache):
        if step != "training":
            return module(x, cache=cache)
        y, _ = module(x.requires_grad_())
        return y.backward(y.detach())

    cache = jax.eval_shape(lambda: flax.init_cache(batch))
    return (
        q7x2_jax.cost.estimate(in_jax, state, array(batch, length, 2048), cache),
        torch_bridge.estimate(in_torch, meta(batch, length, 2048), module.init_cache(batch)),
    )


@pytest.mark.parametrize(
    ("step", "batch", "length"), [("prefill", 1, 8192), ("training", 1, 8192), ("decode", 256, 1)]
)
def test_gated_delta_net(step, batch, length):
    in_jax, in_torch = gated_delta_net(step, batch, length)
    assert in_torch.total_us == pytest.approx(in_jax.total_us, rel=0.05)
    assert in_torch.flops == pytest.approx(in_jax.flops, rel=0.01)


def transformer_block():
    batch, length, width, heads = 2, 4096, 4096, 32
    shapes = [(batch, length, width), *[(width, width)] * 4]
    shapes += [(width, 14336), (width, 14336), (14336, width)]

    def in_jax(x, q, k, v, o, gate, up, down):
        def norm(x):
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

        h = norm(x)
        qkv = ((h @ w).reshape(batch, length, heads, -1) for w in (q, k, v))
        x = x + jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape) @ o
        h = norm(x)
        return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down

    def in_torch(x, q, k, v, o, gate, up, down):
        h = functional.rms_norm(x, [width])
        qkv = ((h @ w).view(batch, length, heads, -1).transpose(1, 2) for w in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(x.shape) @ o
        h = functional.rms_norm(x, [width])
        return x + (functional.silu(h @ gate) * (h @ up)) @ down

    return (
        q7x2_jax.cost.estimate(in_jax, *(array(*shape) for shape in shapes)),
        torch_bridge.estimate(in_torch, *(meta(*shape) for shape in shapes)),
    )


def test_transformer_block():
    in_jax, in_torch = transformer_block()
    assert in_torch.total_us == pytest.approx(in_jax.total_us, rel=0.05)
    assert in_torch.flops == pytest.approx(in_jax.flops, rel=0.01)


def test_the_manuals_examples(tmp_path):
    text, names = (Path(__file__).parents[2] / "docs/cost.md").read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names)
    assert names["forty"].total_us == pytest.approx(40 * names["report"].total_us)
    assert "chunk_gated_delta_rule_backward" in names["training"].table()
    (path := tmp_path / "card.json").write_text(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])
    assert q7x2_jax.cost.estimate(jnp.sin, array(8), device=path).device == "my card"
