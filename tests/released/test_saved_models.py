"""Checkpoints that release 0.2.0 saved keep their meaning, where transformers has another.

That release wrote `stored/checkpoints/`, with its own logits, so never write them again.
"""

import ast
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

from q7x2_jax.models import CausalLM
from tests.support import assert_close
from tests.support.causal_lm import DENSE, EXPERTS, assert_holds, edit, make_model

STORED = Path(__file__).with_name("stored") / "checkpoints"
LOGITS = dict(np.load(STORED / "logits.npz"))
IDS = LOGITS.pop("ids")

pytestmark = pytest.mark.usefixtures("exact_products")


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("float32"):
        yield


@pytest.mark.parametrize("name", LOGITS)
def test_it_gives_its_logits_also_after_another_save(name, tmp_path):
    model = CausalLM.from_pretrained(STORED / name)
    model.save_pretrained(tmp_path)
    for each in (model, CausalLM.from_pretrained(tmp_path)):
        assert_close(each(IDS)[0], LOGITS[name], 1e-5)


@pytest.mark.parametrize("name", ["rotary_dim_and_gate", "two_rope_sections"])
def test_if_transformers_may_have_saved_it_the_error_gives_both_meanings(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    edit(folder / "config.json", transformers_version="5.17.0")
    with pytest.raises(ValueError, match="either may have saved it") as error:
        CausalLM.from_pretrained(folder)
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(IDS)).logits
    assert np.abs(theirs.numpy() - LOGITS[name]).max() > 0.01
    named = re.findall(r"overrides=(\{.*?\})", str(error.value))
    for overrides, wanted in zip(named, (LOGITS[name], theirs), strict=True):
        model = CausalLM.from_pretrained(folder, overrides=ast.literal_eval(overrides))
        assert_close(model(IDS)[0], wanted, 1e-5)


def test_a_new_checkpoint_is_not_taken_for_an_old_one(tmp_path):
    model = make_model(DENSE | EXPERTS)  # Release 0.2.0 would have given it experts.
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model)
