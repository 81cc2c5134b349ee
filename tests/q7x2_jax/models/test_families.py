"""What Kimi Linear and OLMo-Hybrid do that the comparison with transformers does not reach."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

from q7x2_jax.models import CausalLM
from tests.support import assert_close, lower_for_cuda
from tests.support.causal_lm import (
    IDS,
    KIMI,
    MASK,
    OLMO,
    SEGMENTS,
    abstract_model,
    loss_and_gradients,
    make_model,
    named_leaves,
)
from tests.support.meshes import make_mesh

each_family = pytest.mark.parametrize("config", [KIMI, OLMO], ids=["kimi", "olmo"])


@each_family
def test_a_packed_document_gets_from_the_kernels_what_it_gets_alone(config):
    packed, _ = make_model(config, implementation="triton")(IDS[1:2], segment_ids=SEGMENTS[1:2])
    alone, _ = make_model(config)(IDS[1:2, -10:])
    assert_close(packed[:, -10:], alone, 1e-4)


@each_family
def test_gradients_and_caches_on_a_mesh(config, tmp_path):
    model = make_model(config)
    model.save_pretrained(tmp_path)
    wanted = named_leaves(loss_and_gradients(model, IDS, attention_mask=MASK))
    wanted_logits, _ = model(IDS, attention_mask=MASK)
    with jax.set_mesh(make_mesh("Explicit", data=2, model=2)):
        model = CausalLM.from_pretrained(tmp_path, sharding={"embed": "data", "heads": "model"})
        ids, mask = jax.device_put((IDS, MASK), P("data"))
        found = loss_and_gradients(model, ids, attention_mask=mask)
        logits, cache = [], model.init_cache(4, 32)
        for part in (slice(12), slice(12, 24)):
            own, cache = model(IDS[:, part], attention_mask=MASK[:, part], cache=cache)
            logits.append(np.asarray(own))
    assert_close(np.hstack(logits), wanted_logits, 1e-4)
    for name, x in named_leaves(found).items():
        assert_close(x, wanted[name], 1e-3, name)


@each_family
def test_both_passes_and_generation_lower_for_a_gpu(config):
    model = abstract_model(config, dtype="bfloat16")
    step = jax.grad(lambda model: model.loss(IDS, segment_ids=SEGMENTS))
    assert "triton" in lower_for_cuda(step, model)
    assert "triton" in lower_for_cuda(
        lambda model: model.generate(IDS[:1], max_new_tokens=2), model
    )


def test_kimis_cache_keeps_only_the_latents():
    cache = jax.eval_shape(lambda model: model.init_cache(3, 50), abstract_model(KIMI))
    assert [x.shape for x in cache.layers[1]] == [(3, 50, 20 + 8)]


def test_a_new_kimi_learns_and_its_routers_bias_is_neither_trained_nor_rounded(tmp_path):
    model, bias = CausalLM(KIMI, dtype="bfloat16", rngs=nnx.Rngs(0)), np.float32([0, 0, 9.01, 0])
    model.layers[1].mlp.router_bias[...] = bias
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model.loss(IDS))(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    assert model.expert_loads(IDS)[0, 2] == IDS.size
    model.save_pretrained(tmp_path)
    loaded = CausalLM.from_pretrained(tmp_path, param_dtype="bfloat16")
    np.testing.assert_array_equal(loaded.layers[1].mlp.router_bias[...], bias, strict=True)
