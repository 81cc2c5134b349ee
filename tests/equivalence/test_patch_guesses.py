"""Batches that look packed and are not, or the reverse, and the losses of packed ones."""

import copy
import inspect
import io
from types import MethodType

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask

from tests.support import assert_close
from tests.support.models import (
    LENGTH,
    OUTPUTS,
    assert_same_gradients,
    gradients,
    hidden,
    linear_layers,
    small_model,
    tokens,
    weighted_sum,
    without_tf32,
)
from tests.support.packs import (
    BLOCKS,
    LENGTHS,
    NUMBERS,
    OFFSETS,
    POSITIONS,
    WAYS,
    alone,
    models,
    to,
    with_cache,
)
from torch_bridge import patch_transformers

COUNT = torch.arange(LENGTH)[None]
ONES = torch.ones_like(COUNT)
UNEVEN = {
    "a gap": COUNT + 100 * (COUNT > 30),
    "stretched": 2 * COUNT,
    "compressed": COUNT / 2,
    "repeated": COUNT // 2,
    "repeated on three axes": (COUNT // 2).expand(3, 1, -1),
}
FORK = torch.where(COUNT < 50, COUNT, COUNT - 30)  # Two answers to a prompt of 20 tokens.
SEES_PROMPT = ((COUNT.T < 50) | (COUNT < 20) | (COUNT >= 50)).tril()[None, None]


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


@pytest.mark.parametrize("mask", [None, ONES], ids=["no mask", "a mask"])
@pytest.mark.parametrize("kind", UNEVEN)
@torch.no_grad()
def test_uneven_positions_are_one_sequence(kind, mask, device):
    (patched, stock), ids = models(device=device), tokens(device, batch=1)
    batch = to(device, {"position_ids": UNEVEN[kind], "attention_mask": mask})
    assert_close(patched(ids, **batch).logits, stock(ids, **batch).logits, OUTPUTS)
    ours, theirs, x = linear_layers(patched)[0], linear_layers(stock)[0], hidden(device, batch=1)
    assert_close(ours(x, position_ids=batch["position_ids"]), theirs(x), OUTPUTS)


@torch.no_grad()
def test_documents_may_count_from_1(device):
    (patched, stock), ids = models(device=device), tokens(device, batch=1)
    got = patched(ids, position_ids=POSITIONS.to(device) + 1).logits
    assert_close(got, alone(stock, ids), OUTPUTS)


UNCLEAR = {
    "positions of a fork": ({"position_ids": FORK}, "position_ids are neither"),
    "falling positions": ({"position_ids": COUNT.flip(1)}, "position_ids are neither"),
    "constant positions": ({"position_ids": 0 * COUNT}, "position_ids are neither"),
    "a stretched pack": ({"position_ids": 2 * POSITIONS}, "position_ids are neither"),
    "a gap where attention would cut": (
        {"position_ids": UNEVEN["a gap"], "use_cache": False},
        "with gaps or repeats they need an attention_mask",
    ),
    "255": ({"attention_mask": (255 * (COUNT > 4)).byte()}, "must hold 1 for a real token"),
    "weights": ({"attention_mask": 1 + (COUNT // 9 == 3)}, "must hold 1 for a real token"),
    "fractions": ({"attention_mask": 1 + NUMBERS / 2}, "must hold 1 for a real token"),
    "float zeros": ({"attention_mask": 0.0 * ONES}, "additive mask"),
    "float zeros in a pack": ({"attention_mask": 0.0 * ONES, "seq_idx": NUMBERS}, "additive mask"),
    "an additive mask in a pack": (
        {"attention_mask": torch.where(COUNT < 68, 0, -1e9), "seq_idx": NUMBERS},
        "additive mask",
    ),
    "a wide mask": ({"attention_mask": functional.pad(ONES, (0, 9))}, "without a cache"),
    "a mask without its diagonal": (
        {"attention_mask": (COUNT.T > COUNT)[None, None]},
        "let a token see itself",
    ),
    "heads with masks of their own": (
        {
            "attention_mask": torch.cat([BLOCKS, torch.ones_like(BLOCKS).tril()], 1),
            "seq_idx": NUMBERS,
        },
        "no token see another document",
    ),
    "a pack that is not causal": ({"seq_idx": NUMBERS, "is_causal": False}, "is_causal=False"),
}


@pytest.mark.parametrize("kind", UNCLEAR)
def test_a_batch_without_a_clear_meaning_raises(kind, device):
    batch, message = UNCLEAR[kind]
    with pytest.raises(ValueError, match=message):
        models(device=device)[0](tokens(device, batch=1), **to(device, batch))


@torch.no_grad()
def test_when_compiled_an_unclear_row_is_nan_and_the_others_are_right():
    (patched, stock), ids = models(), tokens()
    positions = torch.cat([FORK, UNEVEN["a gap"]])
    got = torch.compile(patched, fullgraph=True, backend="eager")(ids, position_ids=positions)
    assert got.logits[0].isnan().all()
    assert_close(got.logits[1:], stock(ids[1:], position_ids=positions[1:]).logits, OUTPUTS)


def test_masks_that_attention_would_misread_raise():
    patched, ids = models()[0], tokens(batch=1)
    fork = create_block_mask(lambda b, h, q, k: SEES_PROMPT[0, 0, q, k], 1, 1, 70, 70, "cpu")
    with pytest.raises(ValueError, match="no token see another document"):
        patched(ids, attention_mask=fork)
    patched.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="eager attention adds a bool one"):
        patched(ids, attention_mask=BLOCKS)
    with pytest.raises(TypeError, match=r"bool or floating, got torch\.int64"):
        patched(ids, attention_mask=0 * BLOCKS)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@torch.no_grad()
def test_a_mask_with_room_for_later_tokens(kind, device):
    (patched, stock), ids = models(device=device), tokens(device, batch=1, length=LENGTH + 1)
    cache = transformers.DynamicCache(config=patched.config)
    if kind == "static":
        cache = transformers.StaticCache(config=patched.config, max_cache_len=LENGTH + 9)
    cache, columns = with_cache(patched, cache), torch.arange(LENGTH + 9, device=device)[None]
    with pytest.raises(ValueError, match="must end with the columns of this call's tokens"):
        patched(ids[:, :-1], attention_mask=columns < LENGTH, **cache)
    patched(ids[:, :-1], **cache)
    got = patched(ids[:, -1:], attention_mask=columns <= LENGTH, **cache).logits
    assert_close(got, stock(ids).logits[:, -1:], OUTPUTS)


TREE = {
    "tree_cu_seqlens_q": torch.tensor([0, 20, 50, LENGTH]),
    "tree_segment_parents": torch.tensor([-1, 0, 0]),
}


@pytest.mark.parametrize("has_hook", [False, True])
@without_tf32()
def test_trls_tree_gives_each_answer_its_prompt(has_hook, device):
    (patched, stock), ids = models(device=device), tokens(device, batch=1)
    if has_hook:  # The layer then calls its convolution as a module.
        linear_layers(patched)[0].conv1d.register_forward_hook(lambda *_: None)
    given = to(device, TREE | {"position_ids": FORK, "attention_mask": SEES_PROMPT})
    second = stock(torch.cat([ids[:, :20], ids[:, 50:]], 1)).logits[:, 20:]
    found, wanted = patched(ids, **given).logits, torch.cat([stock(ids[:, :50]).logits, second], 1)
    assert_close(found, wanted, OUTPUTS)
    assert_same_gradients(
        gradients(patched, weighted_sum(found)), gradients(stock, weighted_sum(wanted))
    )


@torch.no_grad()
def test_a_tree_that_a_part_of_the_model_would_not_follow_raises():
    (patched, _), ids = models(), tokens(batch=1)
    given = TREE | {"position_ids": FORK, "attention_mask": SEES_PROMPT}
    for changes, message in [
        (
            {"attention_mask": None},
            "needs TRL's tree attention or a 4-D attention_mask, got .*sdpa",
        ),
        ({"attention_mask": ONES}, "without a 2-D attention_mask"),
        ({"position_ids": None}, "needs position_ids"),
        ({"labels": ids}, "needs shift_labels in place of labels"),
        (with_cache(patched, transformers.DynamicCache(config=patched.config)), "without a cache"),
        ({"tree_segment_parents": None}, "needs tree_cu_seqlens_q and tree_segment_parents"),
        ({"tree_segment_parents": torch.tensor([-1, 2, 0])}, "earlier in the row"),
        ({"cu_seq_lens_q": OFFSETS}, "tree_segment_parents and cu_seq_lens_q cannot both"),
    ]:
        with pytest.raises(ValueError, match=message):
            patched(ids, **given | changes)
    with pytest.raises(ValueError, match="a prefix tree must be one row"):
        linear_layers(patched)[0](hidden(), **TREE)
    drop_keywords(patched.model.layers[0])
    with pytest.raises(ValueError, match="did not reach"):
        patched(ids, **given)
    with pytest.raises(NotImplementedError, match="n-gram layers takes no prefix tree"):
        models("qwen4_exp")[0](ids, **given)


@torch.no_grad()
def test_a_tree_of_roots_beside_offsets_is_a_pack_and_cp_context_raises():
    (patched, stock), ids = models(), tokens(batch=1)
    for run, x in ((patched, ids), (linear_layers(patched)[0], hidden(batch=1))):
        with pytest.raises(NotImplementedError, match="cp_context"):
            run(x, cp_context=object())
    tree = {"tree_cu_seqlens_q": OFFSETS, "tree_segment_parents": torch.full([4], -1)}
    assert_close(patched(ids, cu_seq_lens_q=OFFSETS, **tree).logits, alone(stock, ids), OUTPUTS)


def drop_keywords(module):
    """Gives it a `forward` as trainers write them, which hands on only the named arguments."""
    stock = MethodType(getattr(module, "_q7x2_stock_class", type(module)).forward, module)
    named = [*inspect.signature(stock).parameters, "past_key_values"]
    module.forward = lambda *args, **given: stock(
        *args, **{x: given[x] for x in given if x in named}
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp"])
@pytest.mark.parametrize("dropper", ["", "model", "model.layers.0", "model.layers.2"])
@torch.no_grad()
def test_dropped_keywords_raise_for_a_pack_and_only_for_a_pack(family, dropper, device):
    (patched, stock), ids = models(family, device), tokens(device, batch=1)
    drop_keywords(patched.get_submodule(dropper))
    with pytest.raises(ValueError, match=r"boundaries did not reach .* pass on its \*\*kwargs"):
        patched(ids, seq_idx=NUMBERS.to(device))
    assert_close(patched(ids).logits, stock(ids).logits, OUTPUTS)


@torch.no_grad()
def test_when_compiled_dropped_keywords_give_nan_for_the_packed_row():
    (patched, stock), ids = models(), tokens()
    drop_keywords(patched.model.layers[2])
    compiled = torch.compile(patched.train(), fullgraph=True, backend="eager")
    got = compiled(ids, position_ids=torch.cat([POSITIONS, COUNT])).logits
    assert got[0].isnan().all()
    assert_close(got[1:], stock(ids[1:]).logits, OUTPUTS)


def loss_alone(stock, ids):
    documents = [x for x in ids.split(LENGTHS, dim=1) if x.shape[1] > 1]
    total = sum(stock(x, labels=x).loss * (x.shape[1] - 1) for x in documents)
    return total / (LENGTH - len(LENGTHS))


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_no_document_predicts_the_next(way, device):
    (patched, stock), ids = models("qwen3_5_multimodal", device), tokens(device, batch=1)
    labels = ids.clone()
    got = patched(ids, labels=labels, **to(device, WAYS[way])).loss
    assert_close(got, loss_alone(stock, ids), 1e-5)
    assert torch.equal(labels, ids)


def adapted(model):
    config = peft.LoraConfig(r=2, target_modules=["out_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def hooked(model):
    return accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())


def with_own_forward(model):
    model.forward = MethodType(transformers.Qwen3_5ForCausalLM.forward, model)
    return model


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "steps",
    [
        (patch_transformers, adapted),
        (hooked, adapted, patch_transformers),
        (patch_transformers, with_own_forward, adapted),
        (with_own_forward, patch_transformers, copy.deepcopy, adapted),
        (patch_transformers, patch_transformers, hooked, copy.deepcopy),
        (patch_transformers, pickled),
    ],
    ids=lambda steps: " ".join(x.__name__ for x in steps),
)
@torch.no_grad()
def test_a_pack_is_read_however_the_model_is_called(steps):
    model, ids = small_model("qwen3_5"), tokens(batch=1)
    wanted = loss_alone(model, ids)
    for step in steps:
        model = step(model)
    assert_close(model(ids, labels=ids, position_ids=POSITIONS).loss, wanted, 1e-5)


@torch.no_grad()
def test_a_text_model_reads_a_pack_when_its_forward_is_called_directly():
    (patched, stock), ids = models(), tokens(batch=1)
    got = patched.model.forward(ids, None, POSITIONS).last_hidden_state
    assert_close(patched.lm_head(got), alone(stock, ids), OUTPUTS)


def test_a_patched_model_looks_as_it_did(tmp_path):
    patched, stock = models()
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert len(patched(tokens(), output_hidden_states=True).hidden_states) == 4
    patched.save_pretrained(tmp_path)
    assert patched.config.architectures == ["Qwen3_5ForCausalLM"]


@torch.no_grad()
def test_the_losses_count_each_real_token_once(device):
    (patched, stock), ids = models("qwen3_5_moe", device), tokens(device, batch=1)
    for model in (patched, stock):
        for layer in model.model.layers:  # With every expert chosen, the loss is a constant.
            layer.mlp.gate.top_k = model.num_experts_per_tok = 1
            layer.mlp.gate.weight.copy_(hidden(device, 1, 2)[0])
    mask = torch.where(COUNT < 68, NUMBERS + 1, 0).to(device)
    got = patched(ids, attention_mask=mask, labels=ids, output_router_logits=True)

    rows = torch.nn.utils.rnn.pad_sequence(ids[0].split(LENGTHS)[:3], batch_first=True)
    labels = rows.masked_fill(rows == 0, -100)
    wanted = stock(rows, attention_mask=rows != 0, labels=labels, output_router_logits=True)
    assert_close(got.aux_loss, wanted.aux_loss, 1e-5)
    assert_close(got.loss, wanted.loss, 1e-5)
    with pytest.raises(ValueError, match="must hold 1 for a real token"):
        patched(ids, attention_mask=255 * ONES.to(device), output_router_logits=True)
