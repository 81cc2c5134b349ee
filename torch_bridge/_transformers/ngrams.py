"""Qwen4's n-gram layer, which looks back in time by its n-grams and by a convolution.

To both, an end-of-text token that the mask hides is like the start of a row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge._masks import Padding
from torch_bridge._transformers import flaws

_CONV, _TOKENS = 1, 2  # Its states in the cache.


class LayerBatch(NamedTuple):
    """What a decoder layer with n-grams gets in place of its mask."""

    mask: Tensor | None  # transformers' own.
    padding: Padding
    numbers: Tensor | None
    offsets: Tensor | None


def hand_on_batch(layer: Any, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook of the decoder layer, which in transformers 5.17 passes only a mask."""
    if "q7x2_padding" not in kwargs:
        return None
    batch = LayerBatch(*map(kwargs.get, ("conv_mask", "q7x2_padding", "seq_idx", "cu_seq_lens_q")))
    return args, kwargs | {"conv_mask": batch}


class NGrams:
    """A mixin that wraps the `forward` of one of transformers' `PLELayer` classes."""

    def forward(
        self: Any, x: Tensor, ids: Tensor, cache: Any, conv_mask: Any = None, **others: Any
    ) -> Tensor:
        run, batch = super().forward, conv_mask  # type: ignore[misc]
        if not isinstance(batch, LayerBatch):
            dropped = flaws.dropped_documents(self, x.device)
            x = flaws.refuse(Padding(), dropped, flaws.may_wait(x)).remove(x)
            return run(x, ids, cache, conv_mask=conv_mask, **others)
        if batch.numbers is not None:
            return self._on_documents(run, x, ids, batch.numbers, batch.offsets)
        if batch.padding.real is None:
            return run(x, ids, cache, conv_mask=batch.mask)
        if cache is not None and cache.layers[self.layer_idx].record_past:
            return self._on_left_padding(run, x, ids, cache, batch)
        return self._on_real_tokens(run, x, ids, cache, batch.padding)

    def _on_documents(
        self: Any, run: Any, x: Tensor, ids: Tensor, numbers: Tensor, offsets: Tensor
    ) -> Tensor:
        """Spreads the documents out, with a gap between them that is too wide to see across."""
        (batch, length), gap = ids.shape, max(self.short_conv_state_len, 1)
        places = torch.arange(length, device=x.device) + gap * numbers.long()
        shape = batch, length + gap * len(offsets)
        ids = ids.new_full(shape, self.ple_embedding.eos_token_id).scatter(1, places, ids)
        mask = x.new_zeros(shape).scatter(1, places, 1)
        places = places[..., None].expand_as(x)
        x = x.new_zeros((*shape, x.shape[2])).scatter(1, places, x)
        return run(x, ids, None, conv_mask=mask).gather(1, places)

    def _on_left_padding(
        self: Any, run: Any, x: Tensor, ids: Tensor, cache: Any, batch: Any
    ) -> Any:
        """Runs with the padding moved to the left, since a cache that records keeps every token."""
        real = batch.padding.real[..., 0]
        is_late = (real[:, :-1] & ~real[:, 1:]).any(1)
        if cache.has_previous_state(self.layer_idx, state_idx=_CONV):
            is_late = ~real.all(1)
        return run(x, ids, cache, conv_mask=batch.mask).masked_fill(
            is_late[:, None, None], torch.nan
        )

    def _on_real_tokens(
        self: Any, run: Any, x: Tensor, ids: Tensor, cache: Any, padding: Any
    ) -> Tensor:
        """Moves the padding behind the real tokens, and takes it out of the cache again."""
        flipped = Padding.of_mask(padding.real[..., 0].flip(1), x)
        x, ids = (flipped.remove(each.flip(1)).flip(1) for each in (x, ids[..., None]))
        if cache is not None:
            counts = padding.real.sum(1)
            cache = _WithoutPadding(cache, counts, self.ple_embedding.eos_token_id, ids[..., 0])
        return flipped.restore(run(x, ids[..., 0], cache).flip(1)).flip(1)


class _WithoutPadding:
    """A cache that keeps only each row's first `counts` of the tokens that it is given."""

    def __init__(self, cache: Any, counts: Tensor, end_of_text: int, ids: Tensor) -> None:
        self._cache, self._counts, self._end_of_text, self._ids = cache, counts, end_of_text, ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update_conv_state(
        self, new: Tensor, index: int, *, state_idx: int, conv_kernel_size: int
    ) -> Tensor:
        cache, size = self._cache, conv_kernel_size
        own, blank = (self._ids, self._end_of_text) if state_idx == _TOKENS else (new, 0)
        history = functional.pad(own, (size, 0), value=blank)
        if cache.has_previous_state(index, state_idx=state_idx):
            history[..., :size] = cache.layers[index].conv_states[state_idx]
        result = cache.update_conv_state(new, index, state_idx=state_idx, conv_kernel_size=size)
        kept = self._counts + torch.arange(size, device=new.device)
        kept = kept if own.ndim == 2 else kept[:, None].expand(-1, own.shape[1], -1)
        cache.layers[index].conv_states[state_idx].copy_(history.gather(-1, kept))
        return result
