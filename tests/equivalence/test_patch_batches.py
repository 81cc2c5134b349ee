"""Packed and padded batches through whole patched models, against each document alone."""

import pytest
import torch
import transformers

from tests.support import assert_close
from tests.support.models import (
    FAMILIES,
    LENGTH,
    OUTPUTS,
    assert_same_gradients,
    gradients,
    tokens,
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

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


def refuses_packs(patched, **batch):
    """Checks the error of a model whose attention cannot keep documents apart, if it is one."""
    if "deepseek_sparse_attention" not in patched.config.get_text_config().layer_types:
        return False
    with pytest.raises(ValueError, match="needs a newer transformers"):
        patched(**batch)
    return True


@every_family
@pytest.mark.parametrize("offsets", [False, True])
def test_a_flattening_collators_batch(family, device, offsets):
    (patched, stock), ids = models(family, device), tokens(device, batch=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = to(device, collate([{"input_ids": x.tolist()} for x in ids[0].split(LENGTHS)]))
    if refuses_packs(patched, **batch):
        return
    got, wanted = patched.train(offsets)(**batch), alone(stock, ids)
    assert_close(got.logits, wanted, OUTPUTS)
    loss = torch.nn.functional.cross_entropy(wanted[0, :-1], batch["labels"][0, 1:])
    assert_close(got.loss, loss, OUTPUTS)
    assert_same_gradients(gradients(patched, got.loss), gradients(stock, loss))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["qwen3_5_multimodal", "qwen4_exp"])
@torch.no_grad()
def test_every_way_to_describe_a_pack(family, way, device):
    (patched, stock), ids = models(family, device), tokens(device, batch=1)
    assert_close(patched(ids, **to(device, WAYS[way])).logits, alone(stock, ids), OUTPUTS)


@every_family
@torch.no_grad()
def test_packed_rows_with_padding_on_either_side(family, device):
    (patched, stock), ids = models(family, device), tokens(device, batch=1)

    def rows(x):
        return torch.cat([torch.nn.functional.pad(x, sides) for sides in ((5, 0), (0, 5))])

    batch = {"input_ids": ids, "position_ids": POSITIONS, "attention_mask": NUMBERS * 0 + 1}
    batch = {name: rows(x).to(device) for name, x in batch.items()}
    if refuses_packs(patched, **batch):
        return
    if "indexed_attention" in patched.config.get_text_config().layer_types:
        with pytest.raises(ValueError, match="only as one row, got 2"):
            patched(**batch)
        each = ({name: x[row, None] for name, x in batch.items()} for row in range(2))
        got = torch.cat([patched(**row).logits for row in each])
    else:
        got = patched(**batch).logits
    for row in (got[:1, 5:], got[1:, :-5]):
        assert_close(row, alone(stock, ids), OUTPUTS)


@pytest.mark.parametrize("way", ["seq_idx", "positions"])
@torch.no_grad()
def test_a_pack_compiles_to_one_graph(way, device):
    (patched, stock), ids = models(device=device), tokens(device, batch=1)
    compiled = torch.compile(patched.train(), fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids, **to(device, WAYS[way])).logits, alone(stock, ids), OUTPUTS)


@torch.no_grad()
def test_a_pack_that_a_compiled_prefill_cannot_serve_is_nan():
    (patched, stock), ids = models(), tokens()
    positions = torch.cat([POSITIONS, torch.arange(LENGTH)[None]])
    got = torch.compile(patched, fullgraph=True, backend="eager")(ids, position_ids=positions)
    assert got.logits[0].isnan().all()
    assert_close(got.logits[1:], stock(ids[1:]).logits, OUTPUTS)


@torch.no_grad()
def test_an_images_positions_start_no_document():
    (patched, stock), ids = models("qwen3_5_multimodal"), tokens(batch=1)
    patch = torch.arange(6)
    image, text = torch.stack([patch * 0, patch // 3, patch % 3]), torch.arange(3, LENGTH - 3)
    batch = {"position_ids": torch.cat([image, text.expand(3, -1)], dim=1)[:, None]}
    assert_close(patched(ids, **batch).logits, stock(ids, **batch).logits, OUTPUTS)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"attention_mask": torch.arange(LENGTH)[None] != 9}, "hide no token inside"),
        ({"attention_mask": torch.ones_like(BLOCKS).tril()}, "no token see another document"),
        ({"position_ids": 2 * POSITIONS}, "go up in steps of 1"),
        ({"cu_seq_lens_q": OFFSETS.flip(0)}, "cu_seq_lens_q must rise"),
    ],
)
def test_a_pack_that_cannot_be_served_raises(batch, message):
    with pytest.raises(ValueError, match=message):
        models()[0](tokens(batch=1), seq_idx=NUMBERS, **batch)


def test_a_pack_with_a_cache_raises():
    patched, _ = models()
    cache = with_cache(patched, transformers.DynamicCache(config=patched.config))
    with pytest.raises(ValueError, match=r"by its position_ids\) must come without a cache"):
        patched(tokens(batch=1), position_ids=POSITIONS, **cache)


@every_family
@torch.no_grad()
def test_padded_turns(family, device):
    (patched, stock), ids = models(family, device), tokens(device, length=LENGTH + 12)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, :5] = real[1, LENGTH - 4 : LENGTH + 7] = real[0, -2] = False
    if family == "lara_mini":  # Its attention's window counts padding, as it does unpatched.
        for model in (patched, stock):
            model.config.sliding_window = 2 * LENGTH
    cache, logits = transformers.DynamicCache(config=patched.config), []
    positions = (real.cumsum(1) - 1).clamp(min=0)
    for start, end in ((0, LENGTH), (LENGTH, -2), (-2, -1), (-1, None)):
        batch = {"attention_mask": real[:, :end].long(), "position_ids": positions[:, start:end]}
        logits.append(patched(ids[:, start:end], **batch, **with_cache(patched, cache)).logits)
    for got, row, kept in zip(torch.cat(logits, dim=1), ids, real, strict=True):
        assert_close(got[kept], stock(row[None, kept]).logits[0], OUTPUTS)
