"""Patched models and layers beside stock ones, and the ways to describe a packed batch to them."""

import copy
import inspect

import torch
import transformers

from tests.support.models import LENGTH, linear_layers, small_model
from torch_bridge import patch_transformers

LENGTHS = [41, 1, 26, 2]
NUMBERS = torch.repeat_interleave(torch.tensor(LENGTHS))[None]
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
BLOCKS = (NUMBERS[..., None] == NUMBERS).tril()[None]
WAYS = {
    "positions": {"position_ids": POSITIONS},
    "positions and a mask of ones": {"position_ids": POSITIONS, "attention_mask": NUMBERS * 0 + 1},
    "positions of text, time, height and width": {"position_ids": POSITIONS.expand(4, 1, -1)},
    "positions of time, height and width": {"position_ids": POSITIONS.expand(3, 1, -1)},
    "seq_idx": {"seq_idx": NUMBERS},
    "cu_seq_lens_q": {"cu_seq_lens_q": OFFSETS},
    "cu_seqlens": {"cu_seqlens": OFFSETS},
    "a mask of document numbers": {"attention_mask": NUMBERS + 1},
    "a block-diagonal mask": {"attention_mask": BLOCKS},
    "an additive block-diagonal mask": {"attention_mask": torch.where(BLOCKS, 0, -torch.inf)},
}
BOUNDS = [0, 41, 68, LENGTH]  # The last document is shorter than the convolution.


def models(family="qwen3_5", device="cpu"):
    return patch_transformers(small_model(family, device)), small_model(family, device)


def to(device, batch):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def alone(stock, ids):
    return torch.cat([stock(x).logits for x in ids.split(LENGTHS, dim=1)], dim=1)


def with_cache(model, cache):
    names = inspect.signature(model.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": cache}


def layers(family="qwen3_5", device="cpu", **options):
    """A patched layer, the same one unpatched, and a maker of empty caches."""
    model = small_model(family, device)
    stock = linear_layers(model)[-1]  # OLMo in transformers 5.17 asks for the last layer's state.
    patched = patch_transformers(copy.deepcopy(stock), **options)
    return patched, stock, lambda: transformers.DynamicCache(config=model.config)


def packing(name, bounds, device, batch=1):
    offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
    if name.startswith("cu_seq"):
        return {name: offsets}
    if name == "position_ids":
        return {name: torch.cat([torch.arange(n) for n in offsets.diff()]).view(batch, -1)}
    return {name: torch.repeat_interleave(offsets.diff()).view(batch, -1)}


def separately(layer, x, bounds):
    pieces = x.flatten(0, 1)[None].tensor_split(bounds[1:-1], dim=1)
    return torch.cat([layer(piece) for piece in pieces], dim=1).view(x.shape)
