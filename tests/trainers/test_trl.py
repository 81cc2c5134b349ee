"""A patched model on the rows that TRL's `AsyncGRPOTrainer` packs, beside TRL's attention."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import assert_close
from tests.support.models import OUTPUTS, assert_same_gradients, gradients, tokens, without_tf32
from tests.support.packs import models

trainer = pytest.importorskip("trl.trainer.async_grpo_trainer")


def samples():
    """Three answers to a prompt, of which two begin alike, and another prompt."""
    (a, b, c, d), prompt = tokens(batch=4).numpy(), 30
    b[:prompt], c[: prompt + 2] = a[:prompt], a[: prompt + 2]
    for group, ids in zip((0, 0, 0, 1), (a, b[:50], c[:40], d[:45]), strict=True):
        trained, zeros = np.arange(len(ids)) >= prompt, np.zeros(len(ids), int)
        yield {
            **{"input_ids": ids, "completion_mask": trained, "group_id": group, "advantage": 1.0},
            **{"old_log_probs": zeros, "sampling_mask_counts": zeros, "sampling_mask": zeros[:0]},
            **dict.fromkeys(("sampler_ids", "sampler_log_probs"), np.zeros((len(ids), 0))),
        }


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for the kernel that TRL downloads. A run's queries are its last keys'."""
    runs = zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True)
    outputs = []
    for queries, keys in runs:
        own = [x[slice(*at)].transpose(0, 1) for x, at in ((q, queries), (k, keys), (v, keys))]
        mask = q.new_ones(own[0].shape[1], own[1].shape[1], dtype=torch.bool)
        mask = mask.tril(mask.shape[1] - mask.shape[0])
        options = {"attn_mask": mask, "scale": softmax_scale, "enable_gqa": True}
        outputs.append(functional.scaled_dot_product_attention(*own, **options).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
@without_tf32()
def test_each_sample_gets_what_it_gets_alone(family, is_checkpointed, device, monkeypatch):
    kernel = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setattr(trainer, "_flash_attn", lambda _: kernel)
    (patched, stock), row = models(family, device), trainer.TreeRow()
    trainer.register_tree_attention()
    patched.set_attn_implementation(trainer.TREE_ATTENTION)
    if is_checkpointed:
        patched.train().gradient_checkpointing_enable()
    for sample in samples():
        row.add(sample)
    inputs = {name: x[None].to(device) for name, x in row.pack().items()}
    assert inputs["input_ids"].shape[1] < 160 and inputs["tree_segment_depths"].max() == 2

    given = {name: inputs[name] for name in ("input_ids", "position_ids")}
    logits = patched(**given, use_cache=False, **trainer.unpad_tree(inputs)).logits[0]
    found = logits[inputs["token_index"][0]]
    rows = [torch.tensor(x["input_ids"], device=device)[None] for x in samples()]
    wanted = torch.cat([stock(x).logits[0, 29:-1] for x in rows])
    assert_close(found, wanted, OUTPUTS)
    assert_same_gradients(
        gradients(patched, found.sin().sum()), gradients(stock, wanted.sin().sum())
    )
