"""No documented way to train loses updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from q7x2_jax.models import CausalLM
from tests.support import assert_close
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    MASK,
    abstract_model,
    loss_and_gradients,
    make_model,
    manuals_code,
    with_layers,
)

SMALL = with_layers(DENSE, FULL)
HALF = {"param_dtype": "float32", "dtype": "float16"}


def test_the_manuals_step_trains_a_bfloat16_checkpoint_as_far_as_a_float32_one(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    falls = []
    for dtype in ("float32", "bfloat16"):
        make_model(SMALL, param_dtype=dtype).save_pretrained("Qwen/Qwen3.5-0.8B")
        names = {"jax": jax, "CausalLM": CausalLM, "ids": IDS, "mask": MASK}
        exec(manuals_code("Training"), names)
        before, after = (
            CausalLM.from_pretrained(x, param_dtype="float32").loss(IDS, attention_mask=MASK)
            for x in ("Qwen/Qwen3.5-0.8B", "my-model")
        )
        falls.append(float(before - after))
    assert falls[0] > 0.01 and falls[1] == pytest.approx(falls[0], rel=0.1)

    model, adamw = names["model"], names["adamw"]  # It serves JAX's own transforms too.
    gradients = jax.eval_shape(jax.grad(lambda x: x.loss(IDS, attention_mask=MASK)), model)
    updates, _ = jax.eval_shape(lambda x: adamw.update(x, adamw.init(model), model), gradients)
    assert isinstance(jax.eval_shape(optax.apply_updates, model, updates), CausalLM)


@pytest.mark.parametrize(
    "objective", [lambda x: x.loss(IDS), lambda x: x(IDS)[0].sum()], ids=["loss", "logits"]
)
def test_16_bit_parameters_are_differentiated_with_a_warning(objective, tmp_path):
    make_model(SMALL, param_dtype="bfloat16").save_pretrained(tmp_path)
    for model in CausalLM.from_pretrained(tmp_path), abstract_model(SMALL, param_dtype="float16"):
        with pytest.warns(UserWarning, match='load it with param_dtype="float32"'):
            jax.eval_shape(jax.grad(objective), model)
    with pytest.warns(UserWarning, match=r"activations are float16, .* or scale the loss"):
        jax.eval_shape(jax.grad(objective), CausalLM.from_pretrained(tmp_path, **HALF))


def test_a_frequent_tokens_gradient_is_as_accurate_as_any_other():
    ids = np.random.default_rng(0).integers(1, 40, (4, 1024), np.int32)
    ids[:, 400:] = 0
    narrow = make_model(SMALL, param_dtype="bfloat16")
    leaves = [x.astype(jnp.float32) for x in jax.tree.leaves(narrow)]
    wide = jax.tree.unflatten(jax.tree.structure(make_model(SMALL)), leaves)
    found, wanted = (loss_and_gradients(x, ids)[1].embedding[...] for x in (narrow, wide))
    assert_close(found[0], wanted[0], 2e-2)
    assert_close(found[1:], wanted[1:], 2e-2)
