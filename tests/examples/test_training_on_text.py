"""The manual's small model with experts, trained on real text as the manual says."""

import ast
import re
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx

from q7x2_jax.models import CausalLM
from tests.support import assert_close
from tests.support.causal_lm import loss_and_gradients
from tests.support.models import GRADIENTS, OUTPUTS

MANUAL = (Path(__file__).parents[2] / "docs" / "model.md").read_text()
CONFIG = ast.literal_eval(re.search(r"^config = (\{\n.*?^\})", MANUAL, re.DOTALL | re.MULTILINE)[1])
TEXT = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
pytestmark = pytest.mark.timeout(900)  # Training takes a minute or two on a CPU.


def rows(seed, count=8, length=64):
    starts = np.random.default_rng(seed).integers(len(TEXT) - length, size=(count, 1))
    return TEXT[starts + np.arange(length)]


@pytest.fixture(scope="module")
def trained():
    optimizer, model = optax.adamw(3e-3), CausalLM(CONFIG, rngs=nnx.Rngs(0))

    @jax.jit
    def step(model, state, ids):
        updates, state = optimizer.update(loss_and_gradients(model, ids)[1], state, model)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for seed in range(400):
        model, state = step(model, state, rows(seed))
    return model


def test_no_expert_starves(trained):
    ids = rows(400, count=64)
    assert trained.loss(ids) < 2.2  # Bytes' frequencies alone give 3.1.
    loads = trained.expert_loads(ids)
    assert loads.shape == (2, 32) and loads.min() > 0.05 * loads.mean()


def test_transformers_gives_the_same(trained, tmp_path):
    def in_transformers(model, name):
        model.save_pretrained(tmp_path / name)
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_router_logits=False
        )

    theirs, ids = in_transformers(trained, "model"), rows(401, count=4, length=200)
    ours = CausalLM.from_pretrained(tmp_path / "model", overrides={"output_router_logits": False})
    their_ids = torch.tensor(ids).long()
    wanted = theirs(their_ids, labels=their_ids)
    wanted.loss.backward()
    with jax.default_matmul_precision("float32"):
        assert_close(ours(ids)[0], wanted.logits, OUTPUTS)
        found = in_transformers(loss_and_gradients(ours, ids)[1], "gradients").state_dict()
        tokens = np.asarray(ours.generate(ids, max_new_tokens=32))
    for name, x in theirs.named_parameters():
        assert_close(found[name], x.grad, GRADIENTS, name)
    wanted = theirs.generate(their_ids, max_new_tokens=32, do_sample=False)
    assert tokens.tolist() == wanted[:, -32:].tolist() and len(np.unique(tokens)) > 4
