"""`CausalLM`'s adapters against PEFT's, through folders that each of them writes."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx
from packaging.version import Version

from q7x2_jax.models import CausalLM
from tests.support import assert_close
from tests.support.causal_lm import (
    DENSE,
    EXPERTS,
    FULL,
    IDS,
    KIMI,
    MIXED,
    OLMO,
    lora_gradients,
    make_model,
    with_layers,
)
from tests.support.models import GRADIENTS, OUTPUTS

MOE = with_layers(DENSE | EXPERTS, FULL) | {"model_type": "qwen3_5_moe_text"}
PATTERNS = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.0\..*_proj": 3}}
CASES = {
    "dense": (DENSE, {"target_modules": "all-linear", "use_rslora": True} | PATTERNS),
    "next with experts": (MIXED, {"target_modules": "all-linear"}),
    "kimi with experts": (KIMI, {"target_modules": "all-linear"}),
    "olmo": (OLMO, {"target_modules": "all-linear"}),
    "some experts": (
        MOE,
        {"target_modules": ["v_proj", "up_proj"], "target_parameters": ["experts.gate_up_proj"]},
    ),
}


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("float32"):
        yield


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_in_both_directions(case, tmp_path):
    if "experts" in case and Version(peft.__version__) < Version("0.19"):
        pytest.skip("PEFT lays out the experts' adapters in another way before 0.19")
    (config, settings), ids = CASES[case], torch.tensor(IDS).long()
    make_model(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, init_lora_weights=False, **settings))
    theirs.save_pretrained(tmp_path / "theirs")
    wanted = theirs(ids, labels=ids)
    wanted.loss.backward()

    def read_back(model):
        model.save_adapter(tmp_path / "ours", base_model=tmp_path / "base")
        return peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")

    ours = CausalLM.from_pretrained(tmp_path / "base")
    plain, _ = ours(IDS)
    ours.load_adapter(tmp_path / "theirs")
    logits, _ = ours(IDS)
    assert np.abs(logits - plain).max() > 0.1
    assert_close(logits, wanted.logits, OUTPUTS)
    assert_close(read_back(ours)(ids).logits, wanted.logits, 1e-5)

    assert_close(ours(IDS, cache=ours.init_cache(*IDS.shape))[0], wanted.logits, OUTPUTS)

    gradients = nnx.clone(ours)
    nnx.update(gradients, lora_gradients(ours, IDS))
    found = dict(read_back(gradients).named_parameters())
    trained = {key: x.grad for key, x in theirs.named_parameters() if x.requires_grad}
    assert trained.keys() == {key for key in found if "lora_" in key}
    for key, exact in trained.items():
        assert_close(found[key], exact, GRADIENTS, key)

    ours.merge_lora()
    assert_close(ours(IDS)[0], wanted.logits, OUTPUTS)
