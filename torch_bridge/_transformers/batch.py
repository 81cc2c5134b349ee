"""Reads a model's batch once, so that all its layers agree on the documents and the padding.

transformers' attention keeps documents apart only if their positions restart, and there is neither
a mask nor a cache. So a packed batch, however it came, is rewritten into that form, with offsets
for the layers that read those. Runs of padding become documents of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.refusals import refused_by_offsets
from torch_bridge._masks import Padding, can_read
from torch_bridge._transformers import packing

_OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "max_length_q", "max_length_k"


def read_batch(names: tuple[str, ...], model: Any, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook of the text model, whose positional parameters have these `names`."""
    call = dict(zip(names, args, strict=False)) | kwargs
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if tokens is None or tokens.shape[1] == 0:
        return None
    return (), call | _Batch(model, call, tokens).changes()


class _Documents(NamedTuple):
    starts: Tensor
    source: str  # The argument that tells them.
    is_certain: bool  # Whether it is given only for packed batches.


class _Batch:
    def __init__(self, model: Any, call: dict[str, Any], tokens: Tensor) -> None:
        self.model, self.call, self.tokens = model, call, tokens
        self.rows, self.length = tokens.shape[:2]
        self.cache = call.get("cache", call.get("past_key_values"))
        self.past = 0 if self.cache is None or self.length == 1 else self.cache.get_seq_length()
        offsets = call.get("cu_seq_lens_q")
        self.offsets = self._here(call.get("cu_seqlens") if offsets is None else offsets)
        self.positions = self._here(call.get("position_ids"))
        # transformers' own masks wait for the GPU at this point, unless they are being recorded.
        self.may_wait = not (
            torch.compiler.is_compiling()
            or tokens.is_meta
            or (tokens.is_cuda and torch.cuda.is_current_stream_capturing())
        )

        mask: Any = call.get("attention_mask")
        square = mask
        if isinstance(mask, dict):
            mask, square = mask.get("linear_attention"), mask.get("full_attention")
        self.mask = self._here(mask) if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.square = square if len(getattr(square, "shape", ())) == 4 else None
        self.real: Any = None if self.mask is None else self.mask[:, -self.length :] != 0

    def changes(self) -> dict[str, Any]:
        """The arguments to add or replace. `q7x2_padding` reaches the patched layers."""
        documents = self._documents() if self.length > 1 else None
        if documents is not None and self.may_wait and self.offsets is None:
            documents = documents if documents.starts.any() else None
        if documents is None:
            return {"q7x2_padding": self._padding(), "seq_idx": None}
        if self.may_wait or documents.is_certain or self._can_pack_unseen():
            return self._packed(documents)
        # Only the values tell whether it is packed, and then it could not be served.
        return {"q7x2_padding": self._padding().refuse(documents.starts.any(1))}

    def _documents(self) -> _Documents | None:
        shape, found = (self.rows, self.length), None
        if self.square is not None:
            real, starts = packing.read_square_mask(
                self.square, *shape, self.past, self.tokens.device
            )
            self.real = real if self.real is None else self.real
            found = _Documents(starts, "attention_mask", False)
        if self.offsets is not None:
            found = _Documents(
                packing.starts_of_offsets(self.offsets, *shape), "cu_seq_lens_q", True
            )
        elif (numbers := self._here(self.call.get("seq_idx"))) is not None:
            found = _Documents(packing.starts_of_numbers(numbers, *shape), "seq_idx", True)
        elif self.mask is not None and self._mask_holds_numbers():
            numbers, before = self.mask[:, -self.length :], packing.previous_real(self.real)
            starts = (before >= 0) & (numbers != numbers.gather(1, before.clamp(min=0)))
            found, self.mask = _Documents(starts, "attention_mask", True), self.real
        elif found is None and self.positions is not None:
            starts = packing.starts_of_positions(self.positions, self.rows, self.real)
            found = _Documents(starts, "position_ids", False)
        return found

    def _mask_holds_numbers(self) -> bool:
        """Whether the mask holds document numbers from 1 up, as some trainers' masks do."""
        mask: Any = self.mask
        if not self.may_wait or mask.dtype == torch.bool:
            return False
        return bool((mask.amax() > 1) & (mask.amin() >= 0))

    def _padding(self) -> Padding:
        mask = self.real if self.mask is None else self.mask
        if mask is None or (self.may_wait and self.length > 1 and (mask == 1).all()):
            return Padding()
        return Padding.of_mask(mask, self.tokens)

    def _can_pack_unseen(self) -> bool:
        """Whether the batch can be treated as packed without looking, at no loss if it is not."""
        use_cache = self.call.get("use_cache")
        use_cache = self.model.config.use_cache if use_cache is None else use_cache
        is_plain = self.real is None and self.cache is None and not self._needs_offsets()
        return is_plain and (self.model.training or not use_cache)

    def _needs_offsets(self) -> bool:
        config = self.model.config
        is_flash = "flash" in (config._attn_implementation or "")
        is_indexed = hasattr(config, "indexer_budget") or hasattr(config, "index_topk")
        return is_indexed or (is_flash and self.rows > 1)

    def _packed(self, documents: _Documents) -> dict[str, Any]:
        if self.cache is not None:
            raise ValueError(
                f"a packed batch (by its {documents.source}) must come without a cache, whose "
                "attention layers cannot keep the documents apart"
            )
        if "deepseek_sparse_attention" in self.model.config.layer_types:
            raise ValueError(
                f"a packed batch (by its {documents.source}) needs a newer transformers, such as "
                "5.27: in this one, the model's sparse attention cannot keep the documents apart"
            )
        if self.rows > 1 and "indexed_attention" in self.model.config.layer_types:
            raise ValueError(
                f"this model's attention takes a packed batch only as one row, got {self.rows}"
            )
        starts, real = documents.starts, self.real
        if real is not None:
            starts = starts | (real != torch.cat([real[:, :1], real[:, :-1]], dim=1))
        numbers = starts.cumsum(1)
        index = torch.arange(self.length, device=starts.device)
        positions = index - torch.where(starts, index, 0).cummax(1).values
        changes = dict.fromkeys(x for x in _OFFSETS if x in self.call) | self._offsets(starts)
        return changes | {
            "attention_mask": None if self.square is None else self.call["attention_mask"],
            "position_ids": self._with_text_positions(positions),
            "seq_idx": numbers.int(),
            "use_cache": False,
            "q7x2_padding": self._check(documents, starts, numbers),
        }

    def _with_text_positions(self, positions: Tensor) -> Tensor:
        """Restarts the text positions in each document. Rotary embeddings see only distances."""
        if self.positions is None or self.positions.ndim == 2 or len(self.positions) == 1:
            return positions
        return torch.cat([positions[None], self.positions[-3:].expand(3, self.rows, -1)])

    def _offsets(self, starts: Tensor) -> dict[str, Any]:
        """Flash attention's arguments, where the number of documents can be known."""
        longest: Any = self.call.get("max_length_q") or self.length
        if self.offsets is not None and self.real is None and self.rows == 1:
            offsets = self.offsets
        elif self.may_wait:
            firsts = functional.pad(starts[:, 1:], (1, 0), value=True).flatten()
            offsets = functional.pad(firsts, (0, 1), value=True).nonzero()[:, 0].int()
            longest = self.length
        elif self._needs_offsets():
            raise ValueError(
                "when this model is compiled or captured, a packed batch must be one row, with "
                "cu_seq_lens_q and no attention_mask"
            )
        else:
            return {}
        both = {"cu_seq_lens": offsets, "max_length": longest}
        return {f"{name}_{side}": value for name, value in both.items() for side in "qk"}

    def _check(self, documents: _Documents, starts: Tensor, numbers: Tensor) -> Padding:
        """Raises for a batch that cannot be served. If values are on a GPU, its rows become NaN."""
        real = torch.ones_like(starts) if self.real is None else self.real
        cuts = starts & ~documents.starts & (packing.previous_real(real) >= 0)
        flaws = {"attention_mask must hide no token inside a packed document": cuts.any(1)}
        if self.offsets is not None:
            total = self.rows * self.length
            message = f"cu_seq_lens_q must rise, from at least 0 to at most B·T={total}"
            flaws[message] = refused_by_offsets(self.offsets[None], total).expand(self.rows)
        if isinstance(self.square, Tensor):
            message = "a 4-D attention_mask must let no token see another document"
            flaws[message] = packing.looks_across(self.square.to(real.device), numbers, real)
        text = None if self.positions is None else packing.text_positions(self.positions, self.rows)
        if text is not None:
            jumps = (text.diff() != 1) & (real & ~starts)[:, 1:]
            flaws["position_ids must go up in steps of 1 inside a packed document"] = jumps.any(1)
        if not can_read(starts):
            refused = torch.stack(list(flaws.values())).any(0)
            return Padding().refuse(refused)
        for message, rows in flaws.items():
            if rows.any():
                raise ValueError(f"{message}, which fails in row {int(rows.nonzero()[0])}")
        return Padding()

    def _here(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.tokens.device)
