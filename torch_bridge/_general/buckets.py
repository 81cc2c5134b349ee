"""Pads calls to a few sizes, since XLA compiles for exact shapes.

Each tensor of an op has a `Role`, and a gradient or cotangent has the role of its tensor. So one
padding serves the forward and the backward pass.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from q7x2_jax._core.declaration import Declaration, Role
from q7x2_jax._core.refusals import (
    PAST_ANY_POOL,
    refused_by_lengths,
    refused_by_mask,
    refused_by_offsets,
    refused_by_parents,
)

_TOKENS = Role.TOKENS, Role.ACTIVATION
_SHORT_LENGTHS = 32, 256


def padding_for(
    declaration: Declaration, tensors: Sequence[Tensor | None]
) -> "_Stacked | _Ragged | _Packed":
    """The padding of one call. It can `pad` an argument and `crop` a result, given its role."""
    roles = [x.role for x in declaration.operands.values()]
    first, by_role = tensors[0], dict(zip(roles, tensors, strict=False))
    assert first is not None
    leading, short = first.shape[: declaration.token_axes], short_length(declaration, first)
    if Role.OFFSETS in by_role:
        pool = None if by_role.get(Role.SLOTS) is None else by_role[Role.STATE]
        return _Packed(first, short, by_role[Role.OFFSETS], by_role.get(Role.PARENTS), pool)
    if Role.LENGTHS in by_role:
        return _Ragged(first, by_role[Role.LENGTHS])
    if Role.TABLE in by_role:
        return _Positioned(leading, short, by_role[Role.TABLE])
    return _Stacked(leading, short)


def result_roles(declaration: Declaration) -> list[Role]:
    """A result has a row for each sequence, or else for each token."""
    return [
        Role.STATE if x[0] in ("sequences", "N") else Role.TOKENS for x in declaration.result_axes
    ]


def short_length(declaration: Declaration, first: Tensor) -> int | None:
    """What rows of a few tokens are padded to. None for longer ones, and for single tokens.

    Such a call takes far less time to run than to compile, so it always shares a program.
    """
    leading = first.shape[: declaration.token_axes]
    if len(leading) < 2 or leading[1] < 2:
        return None
    return next((x for x in _SHORT_LENGTHS if leading[1] <= x), None)


def _round_up(size: int, *, smallest: int, factor: int) -> int:
    while smallest < size:
        smallest *= factor
    return smallest


def _extend(tensor: Tensor, size: int, fill: int = 0) -> Tensor:
    padded = tensor.new_empty((size, *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    padded[len(tensor) :] = fill
    return padded


def _nan_if_refused(tensor: Tensor, refused: Tensor | None) -> Tensor:
    """`refused` has a flag for each of so many equal shares of the tensor's first axis."""
    if refused is None:
        return tensor
    by_row = tensor.reshape(len(refused), -1)
    return by_row.masked_fill(refused[:, None], torch.nan).view(tensor.shape)


class _Stacked:
    """For ops whose rows are independent: the leading axes become one, of a power of two."""

    def __init__(self, leading: Sequence[int], short: int | None) -> None:
        self.leading, self.rows = tuple(leading), math.prod(leading)
        rows = self.rows if short is None else self.rows // leading[1] * short
        self.size = _round_up(rows, smallest=1 if len(leading) == 1 else 16, factor=2)
        self.ones = (1,) * (len(leading) - 1)
        self.refused: Tensor | None = None

    def pad(self, role: Role, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or role is Role.PARAMETER:
            return tensor
        if role is Role.MASK:
            mask = tensor.flatten(1)  # The rows become one, so the op cannot refuse just one.
            self.refused, tensor = refused_by_mask(mask), mask[:, -self.leading[1] :] != 0
        if role is Role.IDS:
            tensor = _extend(tensor.T, _round_up(tensor.shape[1], smallest=256, factor=4)).T
        rest = tensor.shape[len(self.leading) :]
        padded = _extend(tensor.reshape(self.rows, *rest), self.size, role is Role.NORMALIZED)
        return padded.view(*self.ones, self.size, *rest)

    def crop(self, role: Role, tensor: Tensor) -> Tensor:
        if role is Role.PARAMETER:
            return tensor
        rows = tensor.flatten(0, len(self.ones))[: self.rows]
        rows = rows.reshape((*self.leading, *rows.shape[1:]))
        return _nan_if_refused(rows, self.refused)


class _Positioned(_Stacked):
    """For tokens that look up rows of a table. A table with a row for each token is padded too."""

    def __init__(self, leading: Sequence[int], short: int | None, table: Tensor | None) -> None:
        assert table is not None
        super().__init__(leading, short)
        self.table_rows = len(table)
        self.table_size = max(self.table_rows, self.size)

    def pad(self, role: Role, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and role is Role.TABLE:
            return tensor if len(tensor) == self.table_size else _extend(tensor, self.table_size)
        if tensor is not None and role is Role.POSITIONS:
            tensor = tensor.long()  # One that is past the table must not find its padding.
            tensor = tensor.where(tensor < self.table_rows, -1).expand(self.leading)
        return super().pad(role, tensor)

    def crop(self, role: Role, tensor: Tensor) -> Tensor:
        return tensor[: self.table_rows] if role is Role.TABLE else super().crop(role, tensor)


class _Ragged:
    """For sequences given by their lengths: more rows of padding, and more empty sequences."""

    def __init__(self, first: Tensor, lengths: Tensor | None) -> None:
        assert lengths is not None
        self.rows, self.count = len(first), len(lengths)

    def pad(self, role: Role, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or role is Role.PARAMETER:
            return tensor
        if role in _TOKENS:
            return _extend(tensor, _round_up(self.rows, smallest=256, factor=2))
        if role is Role.LENGTHS:  # Lengths that are too long must not reach into the padding.
            tensor = tensor.long()
            tensor = torch.where(refused_by_lengths(tensor[None], self.rows), -1, tensor)
        return _extend(tensor, _round_up(self.count, smallest=16, factor=4))

    def crop(self, role: Role, tensor: Tensor) -> Tensor:
        if role is Role.PARAMETER:
            return tensor
        return tensor[: self.rows if role in _TOKENS else self.count]


class _Packed:
    """For ops over sequences: all rows become one packed row, with padding after it.

    Offsets cannot say that there is padding between two rows. It becomes a sequence of its own,
    whose tokens are cleared on the way in and out and whose state is dropped. A row with refused
    offsets gets empty sequences, so that the others stay right, and its results become NaN here.
    """

    def __init__(
        self,
        first: Tensor,
        short: int | None,
        cu_seqlens: Tensor | None,
        parents: Tensor | None,
        pool: Tensor | None,
    ) -> None:
        self.batch, self.length = batch, length = first.shape[:2]
        row_starts = torch.arange(batch + 1, device=first.device) * length
        self.offsets, self.places = row_starts, torch.arange(batch, device=first.device)
        self.outside: Tensor | None = None
        self.refused: Tensor | None = None
        self.slots = None if pool is None else len(pool)
        if cu_seqlens is not None:
            offsets = cu_seqlens.reshape(batch, -1).long()
            self.refused = refused_by_offsets(offsets, length)
            if parents is not None:
                self.refused |= refused_by_parents(parents.reshape(batch, -1).long())
            offsets = offsets.masked_fill(self.refused[:, None], 0)
            self.offsets = (offsets + row_starts[:-1, None]).flatten()
            places = torch.arange(offsets.numel(), device=first.device)
            self.places = places.view(batch, -1)[:, :-1].flatten()
            if batch > 1:
                tokens = torch.arange(length, device=first.device)
                self.outside = (tokens < offsets[:, :1]) | (tokens >= offsets[:, -1:])
        # Coarser steps where two sizes vary, so that their pairs stay few.
        self.count = _round_up(len(self.offsets) - 1, smallest=1, factor=4)
        smallest, factor = (32, 2) if self.count == 1 else (256, 4)
        self.size = _round_up(batch * (short or length), smallest=smallest, factor=factor)

    def pad(self, role: Role, tensor: Tensor | None) -> Tensor | None:
        if role is Role.OFFSETS:
            repeats = self.offsets[-1:].expand(self.count + 1 - len(self.offsets))
            return torch.cat([self.offsets, repeats])
        if tensor is None or role is Role.PARAMETER:
            return tensor
        if role in _TOKENS:
            return _extend(self._cleared(tensor).flatten(0, 1), self.size)[None]
        if role is Role.STATE and self.slots is not None:
            return _extend(tensor, self.slots // len(self.places) * self.count)
        if role is Role.STARTS and self.refused is not None:  # Or its sequences would copy states.
            by_row = tensor.view(self.batch, -1)
            tensor = by_row.masked_fill(self.refused[:, None], PAST_ANY_POOL).flatten()
        if role is Role.PARENTS and self.refused is not None:
            parents = tensor.reshape(self.batch, -1).long()
            firsts = self.places.view(self.batch, -1)
            is_root = (parents < 0) | self.refused[:, None]
            tensor = (parents + firsts[:, :1]).masked_fill(is_root, -1).flatten()
        if role.is_index:
            tensor = tensor.long()
        padded = tensor.new_full((self.count, *tensor.shape[1:]), -role.is_index)
        return padded.index_copy_(0, self.places, tensor)

    def crop(self, role: Role, tensor: Tensor) -> Tensor:
        if role is Role.PARAMETER:  # The gradient of a weight, which all rows share.
            return tensor if self.refused is None else tensor.where(~self.refused.any(), torch.nan)
        if role in _TOKENS:
            tokens = tensor[0, : self.batch * self.length].unflatten(0, (self.batch, self.length))
            return _nan_if_refused(self._cleared(tokens), self.refused)
        if self.slots is not None:
            return tensor[: self.slots]
        return _nan_if_refused(tensor[self.places], self.refused)

    def _cleared(self, tokens: Tensor) -> Tensor:
        if self.outside is None:
            return tokens
        return tokens.masked_fill(self.outside[(..., *[None] * (tokens.ndim - 2))], 0)
