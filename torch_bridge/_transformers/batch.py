"""Reads a model's batch once, so that all its layers agree on the documents and the padding.

transformers' attention keeps documents apart only if their positions restart, and there is neither
a mask nor a cache. So a packed batch, however it came, is rewritten into that form, with offsets
for the layers that read those. Runs of padding become documents of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from q7x2_jax._core.checks import check_mask_shape, check_mask_without_cache
from q7x2_jax._core.refusals import refused_by_mask, refused_by_offsets
from torch_bridge._masks import Padding
from torch_bridge._transformers import packing
from torch_bridge._transformers.flaws import Flaws, dropped_documents, may_wait, refuse
from torch_bridge._transformers.square_mask import SquareMask

_OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens", "max_length_q", "max_length_k"
_MASK_VALUES = (
    "attention_mask must hold 1 for a real token and 0 for padding, or whole document numbers "
    "that rise along the row. Pass `mask != 0` for another scale, or `mask == 0` for an additive "
    "mask, even one of only zeros."
)


class Documents(NamedTuple):
    starts: Tensor
    source: str  # The argument that tells them.
    is_certain: bool  # Whether it is given only for packed batches.


class Batch:
    """The arguments of one call of a model.

    Attributes:
        real: `[B, T]`: the tokens that are not padding, if there is a mask.
        has_numbers: Whether the mask is known to hold document numbers.
        documents: None if the batch is known to have one in each row.
        is_packed: Whether the batch is run as packed.
    """

    def __init__(self, model: Any, call: dict[str, Any], tokens: Tensor) -> None:
        self.model, self.call, self.tokens = model, call, tokens
        self.config = model.config.get_text_config()
        self.rows, self.length = tokens.shape[:2]
        self.cache = self._first("cache", "past_key_values")
        self.offsets = self._here(self._first("cu_seq_lens_q", "cu_seqlens"))
        self.positions = self._here(call.get("position_ids"))
        self.may_wait = self.length > 1 and may_wait(tokens)
        self.flaws: Flaws = {}

        mask: Any = call.get("attention_mask")
        square = mask
        if isinstance(mask, dict):
            mask, square = mask.get("linear_attention"), mask.get("full_attention")
        self.square = square if len(getattr(square, "shape", ())) == 4 else None
        self.mask: Any = None
        self.real: Any = None
        if isinstance(mask, Tensor) and mask.ndim == 2:
            self.mask = self._ending_with_own_columns(self._here(mask))
            self.real = self.mask[:, -self.length :] != 0

        self.has_numbers = self.length > 1 and self._read_mask_values()
        found = self._documents() if self.length > 1 else None
        if found is not None and self.may_wait and self.offsets is None and not found.starts.any():
            found = None
        self.documents = found
        self.is_packed = found is not None and (
            self.may_wait or found.is_certain or (self._is_plain() and not self._needs_offsets())
        )

    def packed_rows(self) -> Tensor | None:
        """`[B]`: the rows with several documents."""
        return None if self.documents is None else self.documents.starts.any(1)

    def unpredictable(self) -> Tensor:
        """`[B, T]` of a packed batch: padding, and the first token of each document."""
        return self._starts() if self.real is None else self._starts() | ~self.real

    def for_layers(self) -> dict[str, Any]:
        """The text model's arguments to add or replace. `q7x2_padding` reaches patched layers."""
        rows = self.packed_rows()
        self.flaws |= dropped_documents(self.model, self.tokens.device, known=rows)
        if self.is_packed:
            return self._packed()
        if rows is not None:  # Only the values tell, and a pack could not be served.
            self.flaws["documents must not be packed"] = rows
        mask = self.real if self.mask is None or self.may_wait else self.mask
        is_full = mask is None or (self.may_wait and mask.all())
        padding = Padding() if is_full else Padding.of_mask(mask, self.tokens)
        padding = refuse(padding, self.flaws, self.may_wait)
        return self.without_numbers() | {"q7x2_padding": padding, "seq_idx": None}

    def without_numbers(self) -> dict[str, Any]:
        """The arguments that say with a mask of 0 and 1 what one of document numbers says."""
        mask: Any = self.call.get("attention_mask")
        is_told = self._first(*packing.KEYWORDS) is not None
        if not (self.has_numbers or is_told) or getattr(mask, "ndim", None) != 2:
            return {}
        refuse(Padding(), self.flaws, self.may_wait)  # Nothing could tell afterwards.
        changes = {} if mask.dtype == torch.bool else {"attention_mask": mask.clamp(max=1)}
        if self.documents is not None and not is_told:
            changes["seq_idx"] = self.documents.starts.cumsum(1)
        return changes

    def _ending_with_own_columns(self, mask: Tensor) -> Tensor:
        """Attention reads the columns after the cache's, even if the mask has room for more."""
        check_mask_shape(mask.shape, self.rows, self.length)
        spare = mask.shape[1] - self.length
        if self.cache is None:
            check_mask_without_cache(mask.shape[1], self.length)
        past = self._past() if spare else 0
        if not isinstance(past, Tensor) and past >= spare:
            return mask
        index = torch.arange(self.length, device=mask.device)
        own = mask[:, torch.minimum(index + past, index + spare)]
        if self.length == 1:
            return torch.cat([mask, own], dim=1)
        # transformers hands its other recurrent layers the last columns.
        message = "attention_mask must end with the columns of this call's tokens"
        self.flaws[message] = (own != mask[:, spare:]).any(1)
        return mask

    def _read_mask_values(self) -> bool:
        """Notes those without a meaning. Returns whether they are document numbers."""
        mask = self.mask
        if mask is None or mask.dtype == torch.bool:
            return False
        has_numbers = self.may_wait and bool(mask.amax() > 1)
        is_told = self._first(*packing.KEYWORDS) is not None
        unclear = refused_by_mask(mask.clamp(max=1) if has_numbers or is_told else mask)
        if has_numbers and not is_told:
            unclear = unclear | packing.holds_no_numbers(mask)
        self.flaws[_MASK_VALUES] = unclear
        return has_numbers

    def _documents(self) -> Documents | None:
        shape, found, square = (self.rows, self.length), None, None
        if self.square is not None:
            square = SquareMask(self.square, *shape, self._past(), self.tokens.device)
            real, starts = square.real_and_starts()
            self.real = real if self.real is None else self.real
            found = Documents(starts, "attention_mask", False)
        if self.offsets is not None:
            starts = packing.starts_of_offsets(self.offsets, *shape)
            found = Documents(starts, "cu_seq_lens_q", True)
        elif (numbers := self._here(self.call.get("seq_idx"))) is not None:
            found = Documents(packing.starts_of_numbers(numbers, *shape), "seq_idx", True)
        elif self.has_numbers:
            steps = packing.steps(self.mask[:, -self.length :], self.real)
            found = Documents(steps != 0, "attention_mask", True)
        elif found is None and self.positions is not None:
            starts, flaws = packing.read_positions(
                self.positions, self.rows, self.real, attention_cuts_at_gaps=self._is_plain()
            )
            found, self.flaws = Documents(starts, "position_ids", False), self.flaws | flaws
        if square is None or found is None:
            return found
        if not self.may_wait or (found.starts | ~self.real).any():
            self.flaws |= square.flaws(found.starts.cumsum(1), self.real)
        return found

    def _is_plain(self) -> bool:
        """Whether there is no mask and no use for a cache, so that a pack would lose nothing."""
        use_cache = self.call.get("use_cache")
        use_cache = self.config.use_cache if use_cache is None else use_cache
        return self.real is None and self.cache is None and (self.model.training or not use_cache)

    def _needs_offsets(self) -> bool:
        is_flash = "flash" in (self.config._attn_implementation or "")
        is_indexed = hasattr(self.config, "indexer_budget") or hasattr(self.config, "index_topk")
        return is_indexed or (is_flash and self.rows > 1)

    def _starts(self) -> Tensor:
        """The first tokens of the documents, and of the runs of padding."""
        assert self.documents is not None
        starts, real = self.documents.starts, self.real
        return starts if real is None else starts | packing.starts_of_numbers(real, *real.shape)

    def _packed(self) -> dict[str, Any]:
        starts = self._starts()
        padding = refuse(Padding(), self.flaws | self._flaws_of_pack(starts), self.may_wait)
        self._check_attention()
        index = torch.arange(self.length, device=starts.device)
        positions = index - torch.where(starts, index, 0).cummax(1).values
        changes = dict.fromkeys(x for x in _OFFSETS if x in self.call) | self._offsets(starts)
        return changes | {
            "attention_mask": None if self.square is None else self.call["attention_mask"],
            "position_ids": self._with_text_positions(positions),
            "seq_idx": starts.cumsum(1).int(),
            "use_cache": False,
            "q7x2_padding": padding,
        }

    def _check_attention(self) -> None:
        """Raises if the model's attention would not keep the documents apart."""
        assert self.documents is not None
        config, is_causal = self.config, self.call.get("is_causal")
        is_causal = getattr(config, "is_causal", True) if is_causal is None else is_causal
        is_bool = getattr(self.square, "dtype", None) == torch.bool
        if self.cache is not None:
            fault = "must come without a cache, whose attention cannot keep the documents apart"
        elif "deepseek_sparse_attention" in config.layer_types:
            fault = (
                "needs a newer transformers, such as 5.27: in this one, the model's sparse "
                "attention cannot keep the documents apart"
            )
        elif self.rows > 1 and "indexed_attention" in config.layer_types:
            fault = f"is taken by this model's attention only as one row, got {self.rows}"
        elif not is_causal and self.square is None:
            fault = "needs causal attention or a 4-D attention_mask, got is_causal=False"
        elif is_bool and config._attn_implementation == "eager":
            fault = "needs an additive 4-D attention_mask, since eager attention adds a bool one"
        else:
            return
        raise ValueError(f"a packed batch (by its {self.documents.source}) {fault}")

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

    def _flaws_of_pack(self, starts: Tensor) -> Flaws:
        assert self.documents is not None
        real = torch.ones_like(starts) if self.real is None else self.real
        numbers = self.documents.starts.cumsum(1)
        cuts = starts & (packing.previous_real(real) >= 0) & (packing.steps(numbers, real) == 0)
        flaws = {"attention_mask must hide no token inside a packed document": cuts.any(1)}
        if self.offsets is not None:
            total = self.rows * self.length
            message = f"cu_seq_lens_q must rise, from at least 0 to at most B·T={total}"
            flaws[message] = refused_by_offsets(self.offsets[None], total).expand(self.rows)
        text = None if self.positions is None else packing.text_positions(self.positions, self.rows)
        if text is not None:
            jumps = (text.diff() != 1) & (real & ~starts)[:, 1:]
            flaws["position_ids must go up in steps of 1 inside a packed document"] = jumps.any(1)
        return flaws

    def _past(self) -> Any:
        """How many tokens the cache holds. A static one answers with a tensor."""
        return 0 if self.cache is None else self.cache.get_seq_length()

    def _first(self, *names: str) -> Any:
        given = [self.call[name] for name in names if self.call.get(name) is not None]
        return given[0] if given else None

    def _here(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.tokens.device)
