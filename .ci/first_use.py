"""What `install-test` does with an installed q7x2. The arguments name the functions to run."""

import importlib
import logging
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import q7x2_jax

HEADS = {"num_k_heads": 1, "num_v_heads": 2, "head_k_dim": 16, "head_v_dim": 16}


def ops() -> None:
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 20, 2, 16))
    gates = {"g": jnp.full((1, 20, 2), -0.1), "beta": jnp.full((1, 20, 2), 0.5)}
    rule = partial(q7x2_jax.chunk_gated_delta_rule, **gates, normalize_qk=True)
    wanted, _ = q7x2_jax.reference.chunk_gated_delta_rule(q, k, v, **gates, normalize_qk=True)
    for implementation in (None, "triton"):
        got, _ = rule(q, k, v, implementation=implementation)
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert jax.grad(lambda v: rule(q, k, v)[0].sum())(v).any()
    assert "chunk_gated_delta_rule" in q7x2_jax.cost.estimate(rule, q, k, v).table()
    assert len(list(q7x2_jax.shapes.generate_split_qkv_rmsnorm_rope_rows(["Qwen3-32B"]))) == 65


def missing_extras() -> None:
    for package, use in {
        "flax": partial(importlib.import_module, "q7x2_jax.nn"),
        "torch": partial(importlib.import_module, "torch_bridge"),
        "matplotlib": q7x2_jax.cost.estimate(jnp.sin, jnp.ones(8)).plot,
    }.items():
        try:
            use()
        except ModuleNotFoundError as error:
            assert f'pip install "{package}>=' in str(error), error
        else:
            raise AssertionError(f"{package} came with no extra")


def flax_layer() -> None:
    from flax import nnx

    layer = q7x2_jax.nn.GatedDeltaNet(32, **HEADS, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda layer: layer(jnp.ones((1, 20, 32)))[0].sum()))(layer)
    assert all(jnp.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))


def torch_layer() -> None:
    import torch

    import torch_bridge

    layer = torch_bridge.nn.GatedDeltaNet(32, **HEADS)
    layer(torch.randn(1, 20, 32))[0].sum().backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in layer.parameters())


if __name__ == "__main__":
    assert Path(q7x2_jax.__file__).is_relative_to(sys.prefix), q7x2_jax.__file__
    logging.getLogger("q7x2").setLevel(logging.ERROR)  # A slow machine is no fault.
    for name in sys.argv[1:]:
        globals()[name]()
