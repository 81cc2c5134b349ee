"""Prints the scratch bytes of a full step and of a LoRA step on an H100 that is not there.

Run it as a program, whose argument is JAX's CUDA plugin.
"""

import sys

import jax
from flax import nnx

from q7x2_jax.models import CausalLM
from tests.support.xla_for_a_card import absent_gpu

CONFIG = {"model_type": "qwen3_5_text", "vocab_size": 256, "layer_types": ["full_attention"] * 6}
CONFIG |= {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 8192}
CONFIG |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}


def scratch(there, has_adapters):
    def build():
        model = CausalLM(CONFIG, param_dtype="bfloat16", implementation="xla", rngs=nnx.Rngs(0))
        if has_adapters:
            model.add_lora(16, rngs=nnx.Rngs(0))
        return model

    def loss(trained, frozen, ids):
        return nnx.merge(graph, trained, frozen).loss(ids)

    graph, *parts = nnx.split(
        nnx.eval_shape(build), nnx.LoRAParam if has_adapters else nnx.Param, ...
    )
    arrays = *parts, jax.ShapeDtypeStruct((16, 128), "int32")
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arrays)
    compiled = jax.jit(jax.grad(loss)).lower(*arrays).compile({"xla_gpu_autotune_level": 0})
    return compiled.memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    there = absent_gpu(sys.argv[1], "NVIDIA H100 80GB HBM3", 90)
    print(scratch(there, False), scratch(there, True))
