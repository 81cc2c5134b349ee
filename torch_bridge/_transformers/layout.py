"""Where the documents and the padding lie in the tokens of one call of a patched layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from q7x2_jax._core.checks import check_mask_without_cache
from q7x2_jax._core.refusals import refused_by_offsets
from torch_bridge._masks import Padding, can_read
from torch_bridge._transformers import flaws, packing, trees


class TokenLayout(NamedTuple):
    """The documents and padding of a call. Offsets refer to the tokens after `padding.remove`.

    Offsets have a shape that depends on the number of documents. Where that is not known, the rule
    runs over whole rows and forgets its state at `starts`.

    Attributes:
        padding: Of the call's mask.
        offsets: For the rule.
        conv_offsets: For the convolution.
        starts: `[B, T]`: the tokens at which the rule must forget.
        parents: Of a prefix tree.
    """

    padding: Padding
    offsets: Tensor | None
    conv_offsets: Tensor | None
    starts: Tensor | None = None
    parents: Tensor | None = None

    @classmethod
    def of(
        cls, layer: Any, x: Tensor, mask: Tensor | None, has_cache: bool, given: dict[str, Any]
    ) -> "TokenLayout":
        """Finds the layout from the mask and from `given`, the call's other keywords."""
        batch, length = x.shape[:2]
        padding, positions = given.get("q7x2_padding"), None
        tree = trees.read_tree(given) if padding is None else given.get("q7x2_tree")
        if tree is not None:
            if batch != 1 or has_cache or (padding is None and mask is not None):
                raise ValueError("a prefix tree must be one row, with no cache and no mask")
            offsets, parents = (each.to(x.device)[None] for each in tree)
            return cls(Padding.of_offsets(offsets, x), offsets, offsets, parents=parents)
        if padding is None:  # No model has read the batch for this layer.
            padding = _padding_alone(layer, x, mask, has_cache, given)
            positions = given.get("position_ids") if length > 1 else None
        offsets = given.get("cu_seq_lens_q")
        offsets = given.get("cu_seqlens") if offsets is None else offsets

        if offsets is not None:
            by_row = packing.offsets_by_row(offsets.to(x.device), batch, length)
            if padding.real is None and not has_cache:
                return cls(padding, by_row, by_row)
            padding = padding.refuse(refused_by_offsets(by_row, length))
            starts = packing.starts_of_offsets(offsets.to(x.device), batch, length)
        elif given.get("seq_idx") is not None:
            starts = packing.starts_of_numbers(given["seq_idx"].to(x.device), batch, length)
        elif positions is not None:
            real = None if padding.real is None else padding.real[..., 0]
            starts, unclear = packing.read_positions(positions.to(x.device), batch, real)
            padding = flaws.refuse(padding, unclear, can_read(starts))
        else:
            return cls(padding, padding.offsets, padding.offsets)

        numbers = starts.cumsum(1)[..., None] + 1
        numbers = padding.move(numbers if padding.real is None else numbers * padding.real)[..., 0]
        # As many offsets as there can be documents. Empty sequences cost the convolution little.
        wanted = torch.arange(1, length + 2, device=x.device).repeat(batch, 1)
        conv_offsets = torch.searchsorted(numbers.contiguous(), wanted, out_int32=True)
        return cls(
            padding, padding.offsets, conv_offsets, numbers.diff(prepend=numbers[:, :1]) != 0
        )

    def history(self, past: Tensor | None, tokens: Tensor, size: int) -> Tensor:
        """The last `size` of `[B, T, C]` tokens, with the `past` ones right before the real ones.

        In a packed row only the last document counts. Zeros fill what is left.
        """
        length = tokens.shape[1]
        index = torch.arange(length - size, length, device=tokens.device)[None]
        if self.starts is None:
            assert self.offsets is not None
            first = self.offsets[:, :1]
        else:
            first = (self.starts * torch.arange(length, device=tokens.device)).amax(1, keepdim=True)
        if past is not None:
            tokens = torch.cat([past.to(tokens.dtype), tokens], dim=1)
        known = tokens.shape[1] - length
        source = known + torch.where(index < first, index - first, index)
        found = tokens.gather(1, source.clamp(min=0)[..., None].expand(-1, -1, tokens.shape[2]))
        return torch.where(source[..., None] < 0, 0, found)


def _padding_alone(
    layer: Any, x: Tensor, mask: Tensor | None, has_cache: bool, given: dict[str, Any]
) -> Padding:
    padding = Padding()
    if mask is not None:
        padding = Padding.of_mask(mask.to(x.device), x)
        if not has_cache:
            check_mask_without_cache(mask.shape[-1], x.shape[1])
    if any(given.get(name) is not None for name in packing.KEYWORDS):
        return padding
    return flaws.refuse(padding, flaws.dropped_documents(layer, x.device), flaws.may_wait(x))
