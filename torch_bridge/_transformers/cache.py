"""One layer's part of a transformers cache, which nothing else in this package touches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge._snapshot import snapshot
from torch_bridge._transformers.layout import TokenLayout


class LayerCache:
    """Serves one call of a layer.

    transformers keeps the convolution's last W inputs as `[B, C, W]`, and overwrites its states in
    place. While it records the past, to take tokens back later, it keeps any number of inputs.
    """

    def __init__(self, cache: Any, index: int, taps: int, packed: bool, resumable: bool) -> None:
        self._cache, self._index, self._taps = cache, index, taps
        self.is_continued = cache.has_previous_state(index, state_idx=0)
        self._layer = cache.layers[index]
        if packed and (self.is_continued or self._layer.record_past):
            raise ValueError(
                "packed sequences (cu_seq_lens_q or seq_idx) need no cache or an empty one, got "
                f"one that {'holds earlier tokens' if self.is_continued else 'records its past'}"
            )
        if self.is_continued and (self._layer.recurrent_states[0].ndim == 3) != resumable:
            raise ValueError(
                f"the model has batch_invariant={resumable}, and the cache is from one of the "
                "other kind, whose states differ. Read the prompt again with this model."
            )

    def past_tokens(self) -> Tensor | None:
        """The convolution's last inputs, as `[B, W − 1, C]`."""
        if not self.is_continued:
            return None
        past = self._layer.conv_states[0][..., 1 - self._taps :]
        if missing := self._taps - 1 - past.shape[2]:
            past = functional.pad(past, (missing, 0))
        return _safe_to_save(past.transpose(1, 2))

    def add_tokens(self, tokens: Tensor, layout: TokenLayout, past: Tensor | None) -> None:
        """Appends the real ones of `[B, T, C]` inputs of the convolution to the `past` ones."""
        if past is not None and layout.conv_offsets is not None:
            past = past.clone()  # transformers overwrites it in place.
        self._cache.update_conv_state(tokens.mT, self._index, conv_kernel_size=self._taps)
        if layout.conv_offsets is not None:
            kept = self._layer.conv_states[0]
            size = min(kept.shape[2], tokens.shape[1] + self._taps - 1)
            kept[..., -size:] = layout.history(past, tokens, size).transpose(1, 2)

    def set_past_tokens(self, tokens: Tensor) -> None:
        """Adds one token, by overwriting what `past_tokens` will read."""
        kept = self._layer.conv_states[0]
        kept[..., 0] = kept[..., 1]
        kept[..., 1:] = tokens.transpose(1, 2)
        self.count_token()

    def count_token(self) -> None:
        """Counts one that was written in place. transformers 5.17 keeps no such count."""
        if hasattr(self._cache, "increase_count"):
            self._cache.increase_count(self._index, state_idx=0)

    def state(self) -> Tensor | None:
        """The rule's state."""
        return _safe_to_save(self._layer.recurrent_states[0]) if self.is_continued else None

    def pools(self) -> tuple[Tensor, Tensor]:
        """The convolution's and the rule's states themselves, with a slot for each row."""
        return self._layer.conv_states[0], self._layer.recurrent_states[0]

    def allows_writing_in_place(self) -> bool:
        """Whether writing over the states can stand for `add_tokens` and `set_states`."""
        return self.is_continued and not (torch.is_grad_enabled() or self._layer.record_past)

    def states_to_keep(self) -> int:
        """How many of the last tokens may be taken back. transformers 5.17 takes back none."""
        ask = getattr(self._cache, "get_recurrent_states_to_keep", None)
        return 0 if ask is None else ask(self._index)

    def set_states(self, states: list[Tensor]) -> None:
        """Stores the last state. Those before it are the ones to go back to."""
        self._cache.update_recurrent_state(states[0] if len(states) == 1 else states, self._index)


def _safe_to_save(state: Tensor) -> Tensor:
    return snapshot(state) if torch.is_grad_enabled() else state
